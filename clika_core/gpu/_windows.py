"""Generates kernels that walk the window of each output: pooling, and convolutions with few filters in a group."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from clika_core.gpu._scalars import c_type, cast, identity, literal, multiply_add, operation, sum_type
from clika_core.gpu._source import Point, Source, each_point
from clika_core.gpu._steps import Launch
from clika_core.gpu._target import Target
from clika_core.gpu._weights import Panels
from clika_core.loops import Convolution, Dim, Pool, Strides, View, Window, accumulator, dims


def origin(s: Source, window: Window, position: str, outputs: Dim) -> str:
    """Where in the input the window of an output position starts."""
    s.must_hold(outputs * window.stride + window.span)
    return s.let(f"{position} * {window.stride} - {s.size(window.before)}")


def inside(s: Source, kernel: Convolution | Pool, places: Sequence[str]) -> str:
    """The condition that spatial coordinates are not in the padding. It is "1" where none can be."""
    tests = []
    for window, place, size, outputs in zip(kernel.windows, places, kernel.x.shape[1:], kernel.shape[1:], strict=False):
        if not dims.at_most(window.before, 0):
            tests.append(f"{place} >= 0")
        if not dims.at_most((outputs - 1) * window.stride - window.before + window.span, size):
            tests.append(f"{place} < {s.size(size)}")
    return " && ".join(tests) or "1"


@contextlib.contextmanager
def _each_tap(s: Source, kernel: Convolution | Pool, at: Sequence[str]) -> Iterator[tuple[list[str], list[str]]]:
    """Gives the coordinates in the window, and those in the input."""
    starts = [origin(s, *parts) for parts in zip(kernel.windows, at[1:], kernel.shape[1:], strict=False)]
    with contextlib.ExitStack() as loops:
        taps = [loops.enter_context(s.loop(window.size)) for window in kernel.windows]
        steps = zip(starts, taps, kernel.windows, strict=True)
        yield taps, [s.let(f"{start} + {tap} * {window.dilation}") for start, tap, window in steps]


def generate_pool(pool: Pool, target: Target) -> Launch:
    s, dtype, op = Source(target, "pool"), pool.x.dtype, "add" if pool.op == "sum" else pool.op
    with each_point(s, pool.shape) as at:
        total = s.let(identity(op, dtype), c_type(dtype))
        with _each_tap(s, pool, at) as (_, places), s.block(f"if ({inside(s, pool, places)})"):
            x = s.let(s.element(pool.x, [at[0], *places, at[-1]]), c_type(dtype))
            s.line(f"{total} = {operation(op, dtype, [total, x])};")
        Point(s, at, {accumulator(dtype): total}).store(pool.stores)
    return s.finish()


def generate_depthwise(conv: Convolution, target: Target) -> Launch:
    s, w, dtype = Source(target, "depthwise"), _filters_last(conv.w), sum_type(conv.x.dtype)
    kind, channels = c_type(dtype), w.shape[-2]
    with each_point(s, conv.shape) as at:
        total = s.let("0", kind)
        first = s.let(f"{at[-1]} / {s.size(conv.shape[-1] // conv.group)} * {s.size(channels)}")
        with _each_tap(s, conv, at) as (taps, places), s.loop(s.size(channels)) as channel:
            x = s.element(conv.x, [at[0], *places, f"({first} + {channel})"])
            x = s.let(f"{inside(s, conv, places)} ? {x} : {literal(conv.padding, conv.x.dtype)}", kind)
            weight = s.let(cast(s.element(w, [*taps, channel, at[-1]]), w.dtype, dtype), kind)
            s.line(f"{total} = {multiply_add(dtype, x, weight, total)};")
        Point(s, at, {accumulator(dtype): total}).store(conv.stores)
    return s.finish()


def _filters_last(w: View) -> View:
    """Neighbouring threads take neighbouring filters, so those should be adjacent in memory."""
    array = w.array()
    if array is None or not array.size:
        return w
    return View(Panels.of(array, 1, array.shape[-1], w.dtype).buffer, Strides.dense(array.shape))
