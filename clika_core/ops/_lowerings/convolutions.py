"""Convolutions. Their kernels work on channels-last views, and so keep a whole network in that layout."""

import itertools
import math
from collections.abc import Sequence

import attrs
import numpy as np

from clika_core._ir import dims
from clika_core._ir.dims import Dim
from clika_core._ir.loops.builder import Builder
from clika_core._ir.loops.products import convolve
from clika_core._ir.loops.tensor import Tensor
from clika_core._ir.loops.views import View
from clika_core._ir.nodes import Node
from clika_core._ir.windows import Window
from clika_core.ops._lowerings.padding import padded
from clika_core.ops._lowerings.registry import lowering, unless_float
from clika_core.ops._quantization import as_operands, centred_convolution, weights_of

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
    """Plain convolutions, with the positions between two strides, its phases, as extra filters.

    Where a window is no multiple of its stride, the last phases have one tap less, and a convolution of their own.
    """
    strides, filters = [window.stride for window in windows], b.shape[1] // group
    # Whole strides that are cropped from the start need not be computed.
    starts = [window.before % window.stride for window in windows]
    sizes = [dims.ceildiv(n + start, step) for n, start, step in zip(b.shape[2:], starts, strides, strict=True)]
    spaced = (n for pair in zip(sizes, strides, strict=True) for n in pair)
    whole = View.new(x.dtype, shape := (x.shape[0], *spaced, b.shape[1]))
    w = _by_phase(b, weights_of(w), windows, group)
    for phases in itertools.product(*map(_phases, windows)):
        place = whole
        for axis, phase in enumerate(phases, 1):
            place = place.through(place.strides.cut(2 * axis, phase.first, phase.count))
        y = _convolve_phases(x, w, phases, windows, sizes).reshape(
            (x.shape[0], group, *(phase.count for phase in phases), filters, *sizes)
        )
        rank = len(phases)
        y = y.transpose((0, *(axis for i in range(rank) for axis in (3 + rank + i, 2 + i)), 1, 2 + rank))
        y = y.reshape((*y.shape[:-2], b.shape[1]))
        b.write([place], [y if bias is None else y + weights_of(bias)])
    merged = (x.shape[0], *(size * stride for size, stride in zip(sizes, strides, strict=True)), b.shape[1])
    y = b.read(whole, shape).reshape(merged).move_axis(-1, 1)
    for axis, start in enumerate(starts, 2):
        y = y.cut(axis, start, b.shape[axis])
    return y


@attrs.frozen
class _Phases:
    """Neighbouring phases along one axis that have the same number of taps."""

    first: int
    count: int
    taps: int


def _phases(window: Window) -> list[_Phases]:
    taps, longer = divmod(window.size, window.stride)
    return [p for p in (_Phases(0, longer, taps + 1), _Phases(longer, window.stride - longer, taps)) if p.count]


def _by_phase(b: Builder, w: Tensor, windows: Windows, group: int) -> Tensor:
    """[channels, filters, *window] as [group, *phases, filters, channels / group, *taps]."""
    rank, (channels, filters) = len(windows), w.shape[:2]
    pairs = [(math.ceil(window.size / window.stride), window.stride) for window in windows]
    whole = (channels, filters, *map(math.prod, pairs))
    if (array := w.constant()) is None:
        w = b.store(padded(b, w, [0] * w.rank, whole, b.number(0, w.dtype)))
    elif whole != w.shape:
        missing = [(0, dims.static(full - size)) for full, size in zip(whole, w.shape, strict=True)]
        w = b.constant(np.pad(array, missing)).cast(w.dtype)
    w = w.reshape((group, channels // group, filters, *itertools.chain(*pairs)))
    return w.transpose((0, *range(4, 3 + 2 * rank, 2), 2, 1, *range(3, 3 + 2 * rank, 2)))


def _convolve_phases(x: Tensor, w: Tensor, phases: Sequence[_Phases], windows: Windows, sizes: Sequence[Dim]) -> Tensor:
    b, rank, plain = x.builder, len(phases), []
    for axis, (phase, window, size, given) in enumerate(zip(phases, windows, sizes, x.shape[2:], strict=True)):
        w = w.cut(1 + axis, phase.first, phase.count).cut(3 + rank + axis, phase.taps - 1, phase.taps, -1)
        reach, skipped = (phase.taps - 1) * window.dilation, window.before // window.stride
        plain.append(Window(phase.taps, 1, window.dilation, reach - skipped, size + skipped - given))
    group, filters = dims.static(w.shape[0]), dims.product(w.shape[: 2 + rank])
    if not all(phase.taps for phase in phases):
        return b.number(0, x.dtype).broadcast((x.shape[0], filters, *sizes))
    w = w.reshape((filters, *w.shape[2 + rank :]))
    return convolve(
        x, w if (array := w.constant()) is None else b.constant(array).cast(w.dtype), tuple(plain), group, sizes
    )
