"""Convolutions and pooling. Their kernels work on channels-last views, and so keep a whole network in that layout."""

import math
from collections.abc import Sequence

import attrs
import numpy as np

from clika_core._nodes import Node
from clika_core._shapes import dims
from clika_core._shapes.windows import Window
from clika_core.loops._builder import Builder
from clika_core.loops._kernels import Pool
from clika_core.loops._operators.indexing import padded
from clika_core.loops._operators.registry import lowering, unless_float, unless_number
from clika_core.loops._products import convolve
from clika_core.loops._quantization import as_operands, centred_convolution, weights_of
from clika_core.loops._tensor import Tensor, clamp

Windows = tuple[Window, ...]


def _with_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    return y if bias is None else y + weights_of(bias).along(1, y.rank)


@lowering("Conv", family="kernel", declines=unless_float)
def conv(b: Builder, x: Tensor, w: Tensor, bias: Tensor | None = None, *, windows: Windows, group: int) -> Tensor:
    if operands := as_operands(x, w, filter_axis=0):
        left, right = operands
        sums = centred_convolution(left.integers, right.integers, left.zero, right.zero, windows, group)
        return _with_bias(sums.cast(x.dtype) * (left.scale * right.scale.along(1, x.rank)), bias)
    return _with_bias(convolve(x, weights_of(w), windows, group, b.shape[2:]), bias)


def _dilated_and_strided(node: Node) -> str | None:
    both = any(window.stride > 1 and window.dilation > 1 for window in node.attributes["windows"])
    return "no generated kernel for strides with dilations" if both else unless_float(node)


@lowering("ConvTranspose", family="kernel", declines=_dilated_and_strided)
def conv_transpose(
    b: Builder, x: Tensor, w: Tensor, bias: Tensor | None = None, *, windows: Windows, group: int
) -> Tensor:
    """A plain convolution that computes all the positions between two strides as extra filters."""
    rank, strides, filters = len(windows), [window.stride for window in windows], b.shape[1] // group
    taps = [math.ceil(window.size / window.stride) for window in windows]
    # Whole strides that are cropped from the start need not be computed.
    skipped = [window.before // window.stride for window in windows]
    starts = [window.before - skip * window.stride for window, skip in zip(windows, skipped, strict=True)]
    sizes = [dims.ceildiv(n + start, step) for n, start, step in zip(b.shape[2:], starts, strides, strict=True)]
    plain = []
    for window, count, skip, size, given in zip(windows, taps, skipped, sizes, x.shape[2:], strict=True):
        reach = (count - 1) * window.dilation
        plain.append(Window(count, 1, window.dilation, reach - skip, size + skip - given))
    y = convolve(x, _phase_filters(b, weights_of(w), taps, strides, group), tuple(plain), group, sizes)
    y = y.reshape((x.shape[0], group, *strides, filters, *sizes))
    interleaved = [axis for i in range(rank) for axis in (3 + rank + i, 2 + i)]
    y = y.transpose((0, 1, 2 + rank, *interleaved))
    y = y.reshape((*b.shape[:2], *(size * stride for size, stride in zip(sizes, strides, strict=True))))
    y = _with_bias(y, bias)
    if any(stride > 1 for stride in strides):
        y = b.copy(y, (0, *range(2, y.rank), 1))
    for axis, start in enumerate(starts, 2):
        y = y.cut(axis, start, b.shape[axis])
    return y


def _phase_filters(b: Builder, w: Tensor, taps: Sequence[int], strides: Sequence[int], group: int) -> Tensor:
    """[channels, filters, *window] as [group * phases * filters, channels / group, *taps], with the taps reversed."""
    rank, (channels, filters), dtype = len(taps), w.shape[:2], w.dtype
    whole = (channels, filters, *(count * stride for count, stride in zip(taps, strides, strict=True)))
    if (array := w.constant()) is not None:
        w = b.constant(np.pad(array, [(0, dims.static(n - m)) for n, m in zip(whole, w.shape, strict=True)])).cast(
            dtype
        )
    else:
        w = padded(b, w, [0] * w.rank, whole, b.number(0, w.dtype))
    w = w.reshape((group, channels // group, filters, *(n for pair in zip(taps, strides, strict=True) for n in pair)))
    w = w.transpose((0, *range(4, 3 + 2 * rank, 2), 2, 1, *range(3, 3 + 2 * rank, 2)))
    for axis, count in enumerate(taps, 3 + rank):
        w = w.cut(axis, count - 1, count, -1)
    w = w.reshape((group * math.prod(strides) * filters, channels // group, *taps))
    return w if (array := w.constant()) is None else b.constant(array).cast(dtype)


def pool(b: Builder, x: Tensor, windows: Windows, op: str) -> Tensor:
    pixels = b.operand(x.move_axis(1, -1), plain=range(x.rank))
    shape = (b.shape[0], *b.shape[2:], b.shape[1])
    return b.accumulate(Pool, shape, x.dtype, x=pixels, windows=windows, op=op).move_axis(-1, 1)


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
