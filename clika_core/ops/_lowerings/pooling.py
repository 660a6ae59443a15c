"""Pooling over windows, on channels-last views like the convolutions."""

import functools

import attrs
import numpy as np

from clika_core._ir import dims
from clika_core._ir.loops.builder import Builder
from clika_core._ir.loops.kernels import Pool
from clika_core._ir.loops.tensor import Tensor, apply, clamp
from clika_core.ops._lowerings.arithmetic import raised
from clika_core.ops._lowerings.convolutions import Windows
from clika_core.ops._lowerings.padding import framed
from clika_core.ops._lowerings.registry import lowering, unless_float, unless_number

# So few channels would leave most of a vector empty, as when pooling a heat map or a mask.
FEW_CHANNELS = 4
MAX_SHIFTS = 32


def pool(b: Builder, x: Tensor, windows: Windows, op: str) -> Tensor:
    if dims.at_most(x.shape[1], FEW_CHANNELS) and all(w.stride == 1 and w.size <= MAX_SHIFTS for w in windows):
        return _pool_by_shifts(b, x, windows, op)
    pixels = b.operand(x.move_axis(1, -1), plain=range(x.rank))
    shape = (b.shape[0], *b.shape[2:], b.shape[1])
    return b.accumulate(Pool, shape, x.dtype, x=pixels, windows=windows, op=op).move_axis(-1, 1)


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


@lowering("MaxPool", family="kernel", declines=unless_number)
def max_pool(b: Builder, x: Tensor, *, windows: Windows) -> Tensor:
    parts = x.quantized
    if parts and parts.zero.rank == 0 and parts.scale.expr.op == "const" and parts.scale.expr.payload > 0:
        return attrs.evolve(parts, integers=pool(b, parts.integers, windows, "max")).real()
    return pool(b, x, windows, "max")


@lowering("AveragePool", family="kernel", declines=unless_float)
def average_pool(b: Builder, x: Tensor, *, windows: Windows, count_padding: bool) -> Tensor:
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


@lowering("LpPool", family="kernel", declines=unless_float)
def lp_pool(b: Builder, x: Tensor, *, windows: Windows, p: float) -> Tensor:
    return raised(pool(b, raised(abs(x), p), windows, "sum"), 1 / p)
