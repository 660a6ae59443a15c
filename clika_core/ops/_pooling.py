"""Pooling. Windows slide over channels-last views, as the convolutions' do."""

import functools
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from clika_core._ir import dims
from clika_core._ir.assumptions import Undecided
from clika_core._ir.dims import Shape
from clika_core._ir.loops.builder import Builder
from clika_core._ir.loops.kernels import Pool
from clika_core._ir.loops.tensor import Tensor, apply, clamp
from clika_core._ir.windows import Window
from clika_core._plugins.operators import Operator
from clika_core.ops._context import Context, Fact, Inferred, check, result
from clika_core.ops._declining import unless_float, unless_number
from clika_core.ops._elementwise import raised
from clika_core.ops._padding import framed
from clika_core.ops._reductions import Axes, axes_from, lower_reduce_mean, reduced_shape
from clika_core.ops._sliding import Windows, slide

# So few channels would leave most of a vector empty, as when pooling a heat map or a mask.
FEW_CHANNELS = 4
MAX_SHIFTS = 32


def pooled(c: Context, x: Fact, kernel: Sequence[int], **geometry: Any) -> tuple[tuple[Window, ...], Shape]:
    windows, sizes = slide(c, x, kernel, **geometry)
    # A window that holds nothing but padding has no agreed result.
    for window, size in zip(windows, x.shape[2:], strict=True):
        reaches = c.try_at_most(window.before + 1, window.span) and c.try_at_most(window.after + 1, window.span)
        if not c.sound and not (reaches and c.try_at_most(window.dilation, size)):
            raise Undecided
    return windows, (*x.shape[:2], *sizes)


def infer_max_pool(
    c: Context, x: Fact, *, kernel_shape: Sequence[int], storage_order: int = 0, **geometry: Any
) -> Inferred:
    windows, shape = pooled(c, x, kernel_shape, **geometry)
    return result(x.dtype, shape, windows=windows)


def _pool_by_shifts(b: Builder, x: Tensor, windows: Windows, op: str) -> Tensor:
    """Elementwise work on shifted views, one axis at a time."""
    shape = (*x.shape[:2], *(w.before + size + w.after for w, size in zip(windows, x.shape[2:], strict=True)))
    if any((w.before, w.after) != (0, 0) for w in windows):
        neutral = 0 if op == "sum" else -np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min
        x = framed(b, x, (0, 0, *(w.before for w in windows)), shape, b.number(neutral, x.dtype))
    for axis, window in enumerate(windows, 2):
        x = b.store(x) if window.size > 1 else x
        taps = (x.cut(axis, tap * window.dilation, b.shape[axis]) for tap in range(window.size))
        x = functools.reduce(functools.partial(apply, "add" if op == "sum" else op), taps)
    return x


def pool(b: Builder, x: Tensor, windows: Windows, op: str) -> Tensor:
    if dims.at_most(x.shape[1], FEW_CHANNELS) and all(w.stride == 1 and w.size <= MAX_SHIFTS for w in windows):
        return _pool_by_shifts(b, x, windows, op)
    pixels = b.operand(x.move_axis(1, -1), plain=range(x.rank))
    shape = (b.shape[0], *b.shape[2:], b.shape[1])
    return b.accumulate(Pool, shape, x.dtype, x=pixels, windows=windows, op=op).move_axis(-1, 1)


def lower_max_pool(b: Builder, x: Tensor, *, windows: Windows) -> Tensor:
    parts = x.quantized
    if parts and parts.zero.rank == 0 and parts.scale.expr.op == "const" and parts.scale.expr.payload > 0:
        return attrs.evolve(parts, integers=pool(b, parts.integers, windows, "max")).real()
    return pool(b, x, windows, "max")


def infer_average_pool(
    c: Context, x: Fact, *, kernel_shape: Sequence[int], count_include_pad: int = 0, **geometry: Any
) -> Inferred:
    windows, shape = pooled(c, x, kernel_shape, **geometry)
    return result(x.dtype, shape, windows=windows, count_padding=bool(count_include_pad))


def lower_average_pool(b: Builder, x: Tensor, *, windows: Windows, count_padding: bool) -> Tensor:
    count = b.number(1)
    for axis, window in enumerate(windows, 2):
        low, high = (-window.before, x.shape[axis] + window.after) if count_padding else (0, x.shape[axis])
        last_end = (b.shape[axis] - 1) * window.stride - window.before + window.span
        if dims.at_most(low, -window.before) and dims.at_most(last_end, high):
            count = count * window.size
            continue
        start = b.positions(b.shape, axis, -window.before, window.stride)
        first, past = (
            clamp((b.number(edge + window.dilation - 1) - start) / window.dilation, 0, window.size)
            for edge in (low, high)
        )
        count = count * (past - first)
    return pool(b, x, windows, "sum") / count.cast(x.dtype)


def infer_lp_pool(c: Context, x: Fact, *, kernel_shape: Sequence[int], p: float = 2, **geometry: Any) -> Inferred:
    check(p > 0, f"p must be positive, found {p}")
    windows, shape = pooled(c, x, kernel_shape, **geometry)
    return result(x.dtype, shape, windows=windows, p=p)


def lower_lp_pool(b: Builder, x: Tensor, *, windows: Windows, p: float) -> Tensor:
    return raised(pool(b, raised(abs(x), p), windows, "sum"), 1 / p)


def infer_global_pool(c: Context, x: Fact) -> Inferred:
    if x.rank < 3:
        raise Undecided
    return result(x.dtype, reduced_shape(x, axes_from(2, x)), axes=axes_from(2, x))


def lower_global_max_pool(b: Builder, x: Tensor, *, axes: Axes) -> Tensor:
    return x.reduce("max", axes)


def infer_global_lp_pool(c: Context, x: Fact, *, p: float = 2) -> Inferred:
    check(p > 0, f"p must be positive, found {p}")
    inferred = infer_global_pool(c, x)
    return Inferred(inferred.outputs, {**inferred.resolved, "p": p})


def lower_global_lp_pool(b: Builder, x: Tensor, *, axes: Axes, p: float) -> Tensor:
    return raised(raised(abs(x), p).reduce("sum", axes), 1 / p)


OPERATORS = [
    Operator("MaxPool", shape=infer_max_pool, lower=lower_max_pool, declines=unless_number, fuses_as="kernel"),
    Operator(
        "AveragePool", shape=infer_average_pool, lower=lower_average_pool, declines=unless_float, fuses_as="kernel"
    ),
    Operator("LpPool", shape=infer_lp_pool, lower=lower_lp_pool, declines=unless_float, fuses_as="kernel"),
    Operator(
        "GlobalAveragePool", shape=infer_global_pool, lower=lower_reduce_mean, declines=unless_float, fuses_as="reduce"
    ),
    Operator(
        "GlobalMaxPool", shape=infer_global_pool, lower=lower_global_max_pool, declines=unless_number, fuses_as="reduce"
    ),
    Operator(
        "GlobalLpPool", shape=infer_global_lp_pool, lower=lower_global_lp_pool, declines=unless_float, fuses_as="reduce"
    ),
]
