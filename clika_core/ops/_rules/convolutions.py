"""Convolutions and pooling."""

from collections.abc import Sequence
from typing import Any

import attrs

from clika_core._ir import dims
from clika_core._ir.assumptions import Undecided
from clika_core._ir.dims import Dim, Shape
from clika_core._ir.windows import Window
from clika_core.ops._context import Context, Fact, Inferred, check, common_type, only_floats, result, rule

LARGEST_STEP = 1 << 20
Ints = Sequence[int] | None


def _declared_windows(
    x: Fact,
    kernel: Sequence[int],
    *,
    auto_pad: str = "NOTSET",
    kernel_shape: Ints = None,
    strides: Ints = None,
    dilations: Ints = None,
    pads: Ints = None,
    **unknown: Any,
) -> list[Window]:
    rank = x.rank - 2
    strides, dilations, pads = strides or [1] * rank, dilations or [1] * rank, pads or [0] * 2 * rank
    check(rank >= 1 and len(kernel) == rank, f"a window of {len(kernel)} axes does not fit an input of rank {x.rank}")
    check(len(strides) == len(dilations) == rank and len(pads) == 2 * rank, "strides, dilations or pads miss an axis")
    check(min(*kernel, *strides, *dilations) > 0, "window sizes, strides and dilations must be positive")
    check(tuple(kernel_shape or kernel) == tuple(kernel), f"kernel_shape is not the weights' shape {list(kernel)}")
    ordinary = min(pads) >= 0 and max(*kernel, *strides, *dilations, *pads) <= LARGEST_STEP
    padding_agrees = auto_pad == "NOTSET" or (auto_pad in ("VALID", "SAME_UPPER", "SAME_LOWER") and not any(pads))
    if unknown or not ordinary or not padding_agrees:
        raise Undecided
    return [Window(*fields) for fields in zip(kernel, strides, dilations, pads[:rank], pads[rank:], strict=True)]


def _padded(window: Window, total: Dim, more_after: bool) -> Window:
    before = total // 2 if more_after else total - total // 2
    return attrs.evolve(window, before=before, after=total - before)


def slide(
    c: Context, x: Fact, kernel: Sequence[int], *, auto_pad: str = "NOTSET", ceil_mode: int = 0, **geometry: Any
) -> tuple[tuple[Window, ...], Shape]:
    """The window and the output size along each spatial axis."""
    windows, sizes = [], []
    for window, size in zip(_declared_windows(x, kernel, auto_pad=auto_pad, **geometry), x.shape[2:], strict=True):
        if auto_pad.startswith("SAME"):
            count = dims.ceildiv(size, window.stride)
            total = dims.maximum((count - 1) * window.stride + window.span - size, 0)
            window = _padded(window, total, auto_pad == "SAME_UPPER")
        else:
            room = size + window.before + window.after - window.span
            fits = c.try_at_most(0, room)
            if not fits and not (c.sound and isinstance(room, dims.Sym)):
                raise Undecided
            # A pooling window may overhang a small input.
            count = room // window.stride + 1 if fits else c.unknown()
            if fits and ceil_mode and auto_pad == "NOTSET":
                # The last window must start before the trailing padding.
                starts = dims.ceildiv(size + window.before, window.stride)
                count = dims.minimum(dims.ceildiv(room, window.stride) + 1, starts)
        if not c.sound and not c.try_at_most(1, size):
            raise Undecided
        windows.append(window)
        sizes.append(count)
    return tuple(windows), tuple(sizes)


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


@rule("Conv")
def conv(c: Context, x: Fact, w: Fact, bias: Fact | None = None, **attributes: Any) -> Inferred:
    shape, resolved = convolved(c, x, w, **attributes)
    c.require_shape(bias, shape[1:2])
    return result(common_type(x, w, bias), shape, **resolved)


@rule("ConvTranspose")
def conv_transpose(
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
    windows = _declared_windows(x, kernel, auto_pad=auto_pad, **geometry)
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
            window = _padded(window, max(surplus, 0), auto_pad == "SAME_UPPER")
            windows[axis] = window = attrs.evolve(window, after=surplus - window.before)
        sizes.append((size - 1) * window.stride + window.span + extra - window.before - window.after)
        if not c.sound and not (c.try_at_most(1, size) and c.try_at_most(1, sizes[-1])):
            raise Undecided
    shape = (x.shape[0], filters * group, *sizes)
    return result(common_type(x, w, bias), shape, windows=tuple(windows), group=group)


@rule("CausalConvWithState")
def causal_conv_with_state(
    c: Context,
    x: Fact,
    w: Fact,
    bias: Fact | None = None,
    state: Fact | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
) -> Inferred:
    only_floats(x, w, bias, state)
    if x.rank != 3 or w.rank != 3 or activation not in ("none", "silu", "swish") or not 0 < dilation <= LARGEST_STEP:
        raise Undecided
    channels, window = c.fix(x.shape[1]), Window(c.fix(w.shape[2]), dilation=dilation)
    if 0 in (channels, window.size) or not (c.sound or c.try_at_most(1, x.shape[2])):
        raise Undecided
    kept = (x.shape[0], channels, window.span - 1)
    c.require_shape(w, (channels, 1, window.size))
    c.require_shape(bias, [channels])
    c.require_shape(state, kept)
    resolved = {"window": window, "channels": channels, "gated": activation != "none"}
    return Inferred([(x.dtype, x.shape), (x.dtype, kept)], resolved)


def pooled(c: Context, x: Fact, kernel: Sequence[int], **geometry: Any) -> tuple[tuple[Window, ...], Shape]:
    windows, sizes = slide(c, x, kernel, **geometry)
    # A window that holds nothing but padding has no agreed result.
    for window, size in zip(windows, x.shape[2:], strict=True):
        reaches = c.try_at_most(window.before + 1, window.span) and c.try_at_most(window.after + 1, window.span)
        if not c.sound and not (reaches and c.try_at_most(window.dilation, size)):
            raise Undecided
    return windows, (*x.shape[:2], *sizes)


@rule("MaxPool")
def max_pool(c: Context, x: Fact, *, kernel_shape: Sequence[int], storage_order: int = 0, **geometry: Any) -> Inferred:
    windows, shape = pooled(c, x, kernel_shape, **geometry)
    return result(x.dtype, shape, windows=windows)


@rule("AveragePool")
def average_pool(
    c: Context, x: Fact, *, kernel_shape: Sequence[int], count_include_pad: int = 0, **geometry: Any
) -> Inferred:
    windows, shape = pooled(c, x, kernel_shape, **geometry)
    return result(x.dtype, shape, windows=windows, count_padding=bool(count_include_pad))


@rule("LpPool")
def lp_pool(c: Context, x: Fact, *, kernel_shape: Sequence[int], p: float = 2, **geometry: Any) -> Inferred:
    check(p > 0, f"p must be positive, found {p}")
    windows, shape = pooled(c, x, kernel_shape, **geometry)
    return result(x.dtype, shape, windows=windows, p=p)
