"""Convolutions. Their kernels work on channels-last views, and so keep a whole network in that layout."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from clika_core._ir import dims
from clika_core._ir.assumptions import Undecided
from clika_core._ir.dims import Dim, Shape
from clika_core._ir.loops.builder import Builder
from clika_core._ir.loops.products import convolve
from clika_core._ir.loops.tensor import Tensor, apply, clamp, minimum, where
from clika_core._ir.loops.views import View
from clika_core._ir.nodes import Node
from clika_core._ir.windows import Window
from clika_core._plugins.operators import Operator
from clika_core._types import Array
from clika_core.ops._context import Context, Fact, Inferred, check, common_type, result
from clika_core.ops._declining import unless_float
from clika_core.ops._sliding import Ints, Windows, declared_windows, slide, with_padding
from clika_core.ops._zero_points import as_operands, centred_convolution, weights_of


def convolved(c: Context, x: Fact, w: Fact, *, group: int = 1, **geometry: Any) -> tuple[Shape, dict[str, Any]]:
    """The output shape, and the keywords of the lowering."""
    check(x.rank == w.rank >= 3, f"the input and the weights must have one rank, found {x.rank} and {w.rank}")
    filters, depth, *kernel = map(c.fix, w.shape)
    check(group > 0 and filters % group == 0, f"{filters} filters do not split into {group} groups")
    c.require_equal(x.shape[1], depth * group, "the input's channels and the weights'")
    if "ceil_mode" in geometry or 0 in (filters, depth):
        raise Undecided
    windows, sizes = slide(c, x, kernel, **geometry)
    return (x.shape[0], filters, *sizes), {"windows": windows, "group": group}


def infer_conv(c: Context, x: Fact, w: Fact, bias: Fact | None = None, **attributes: Any) -> Inferred:
    shape, resolved = convolved(c, x, w, **attributes)
    c.require_shape(bias, shape[1:2])
    return result(common_type(x, w, bias), shape, **resolved)


def _with_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    return y if bias is None else y + weights_of(bias).along(1, y.rank)


def lower_conv(b: Builder, x: Tensor, w: Tensor, bias: Tensor | None = None, *, windows: Windows, group: int) -> Tensor:
    if operands := as_operands(x, w, filter_axis=0):
        left, right = operands
        sums = centred_convolution(left.integers, right.integers, left.zero, right.zero, windows, group)
        return _with_bias(sums.cast(x.dtype) * (left.scale * right.scale.along(1, x.rank)), bias)
    return _with_bias(convolve(x, weights_of(w), windows, group, b.shape[2:]), bias)


def infer_conv_transpose(
    c: Context,
    x: Fact,
    w: Fact,
    bias: Fact | None = None,
    *,
    group: int = 1,
    auto_pad: str = "NOTSET",
    output_padding: Ints = None,
    output_shape: Ints = None,
    **geometry: Any,
) -> Inferred:
    check(x.rank == w.rank >= 3, f"the input and the weights must have one rank, found {x.rank} and {w.rank}")
    channels, filters, *kernel = map(c.fix, w.shape)
    check(group > 0 and channels % group == 0, f"{channels} channels do not split into {group} groups")
    c.require_equal(x.shape[1], channels, "the input's channels and the weights'")
    c.require_shape(bias, [filters * group])
    windows = declared_windows(x, kernel, auto_pad=auto_pad, **geometry)
    extras = output_padding or [0] * len(windows)
    # Some exporters include the batch and the channels.
    targets = output_shape and (output_shape[2:] if len(output_shape) == x.rank else output_shape)
    if not len(targets or windows) == len(extras) == len(windows) or 0 in (channels, filters):
        raise Undecided
    sizes = []
    for axis, (window, size, extra) in enumerate(zip(windows, x.shape[2:], extras, strict=True)):
        if not 0 <= extra < max(window.stride, window.dilation):
            raise Undecided
        if targets or auto_pad.startswith("SAME"):
            surplus = window.span + extra - window.stride
            surplus += c.fix(size) * window.stride - targets[axis] if targets else 0
            window = with_padding(window, max(surplus, 0), auto_pad == "SAME_UPPER")
            windows[axis] = window = attrs.evolve(window, after=surplus - window.before)
        sizes.append((size - 1) * window.stride + window.span + extra - window.before - window.after)
        if not c.sound and not (c.try_at_most(1, size) and c.try_at_most(1, sizes[-1])):
            raise Undecided
    shape = (x.shape[0], filters * group, *sizes)
    return result(common_type(x, w, bias), shape, windows=tuple(windows), group=group)


def _dilated_and_strided(node: Node) -> str | None:
    both = any(window.stride > 1 and window.dilation > 1 for window in node.attributes["windows"])
    return "no generated kernel for strides with dilations" if both else unless_float(node)


def _by_phase(b: Builder, array: Array, dtype: np.dtype, windows: Windows, group: int) -> Tensor:
    """[channels, filters, *window] as [group, *phases, filters, channels / group, *taps]."""
    rank, (channels, filters) = len(windows), array.shape[:2]
    pairs = [(math.ceil(window.size / window.stride), window.stride) for window in windows]
    whole = (channels, filters, *map(math.prod, pairs))
    if whole != array.shape:
        array = np.pad(array, [(0, full - size) for full, size in zip(whole, array.shape, strict=True)])
    w = b.constant(array).cast(dtype)
    w = w.reshape((group, channels // group, filters, *itertools.chain(*pairs)))
    return w.transpose((0, *range(4, 3 + 2 * rank, 2), 2, 1, *range(3, 3 + 2 * rank, 2)))


@attrs.frozen
class _Phases:
    """Neighbouring phases along one axis that have the same number of taps."""

    first: int
    count: int
    taps: int


def _phases(window: Window) -> list[_Phases]:
    taps, longer = divmod(window.size, window.stride)
    return [p for p in (_Phases(0, longer, taps + 1), _Phases(longer, window.stride - longer, taps)) if p.count]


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


def _summed_copies(x: Tensor, w: Tensor, windows: Windows, group: int) -> Tensor:
    """Each input's products with the whole filter, and then each output's sum of those that reach it.

    Slower than a convolution for each phase, but no weight meets a padding of zeros, which would turn infinity to NaN.
    """
    b, rank = x.builder, len(windows)
    (batch, channels, *given), (_, filters, *kernel) = x.shape, w.shape
    w = w.reshape((group, channels // group, filters, *kernel)).transpose((0, *range(3, 3 + rank), 2, 1))
    w = w.reshape((dims.product(w.shape[:-1]), channels // group, *[1] * rank))
    copies = convolve(x, w, (Window(1),) * rank, group, given).move_axis(1, -1)
    copies = copies.reshape((batch, *given, group, *kernel, filters))
    shape = (batch, *b.shape[2:], group, *(math.ceil(window.size / window.stride) for window in windows), filters)
    indices: dict[int, Tensor] = {}
    reaches = b.number(True, bool)
    for axis, window in enumerate(windows, 1):
        tap_axis = axis + rank + 1
        output, earlier = b.positions(shape, axis, window.before), b.positions(shape, tap_axis)
        source = output / window.stride - earlier * window.dilation
        tap = apply("rem", output, window.stride) + earlier * window.stride
        indices |= {axis: clamp(source, 0, copies.shape[axis] - 1), tap_axis: minimum(tap, window.size - 1)}
        reaches = reaches & (source >= 0) & (source < copies.shape[axis]) & (tap < window.size)
    sums = where(reaches, b.take(copies, indices, shape), 0).reduce("sum", range(rank + 2, 2 * rank + 2))
    return sums.reshape((batch, *b.shape[2:], b.shape[1])).move_axis(-1, 1)


def lower_conv_transpose(
    b: Builder, x: Tensor, w: Tensor, bias: Tensor | None = None, *, windows: Windows, group: int
) -> Tensor:
    """Plain convolutions, with the positions between two strides, its phases, as extra filters.

    Where a window is no multiple of its stride, the last phases have one tap less, and a convolution of their own.
    """
    w = weights_of(w)
    if (array := w.constant()) is None or not np.isfinite(array).all():
        return _with_bias(_summed_copies(x, w, windows, group), bias)
    strides, filters = [window.stride for window in windows], b.shape[1] // group
    # Whole strides that are cropped from the start need not be computed.
    starts = [window.before % window.stride for window in windows]
    sizes = [dims.ceildiv(n + start, step) for n, start, step in zip(b.shape[2:], starts, strides, strict=True)]
    spaced = (n for pair in zip(sizes, strides, strict=True) for n in pair)
    whole = View.new(x.dtype, shape := (x.shape[0], *spaced, b.shape[1]))
    w = _by_phase(b, array, w.dtype, windows, group)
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


OPERATORS = [
    Operator("Conv", shape=infer_conv, lower=lower_conv, declines=unless_float, fuses_as="kernel"),
    Operator(
        "ConvTranspose",
        shape=infer_conv_transpose,
        lower=lower_conv_transpose,
        declines=_dilated_and_strided,
        fuses_as="kernel",
    ),
]
