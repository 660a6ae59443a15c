"""The geometry that convolutions and pooling share."""

from collections.abc import Sequence
from typing import Any

import attrs

from clika_core._ir import dims
from clika_core._ir.assumptions import Undecided
from clika_core._ir.dims import Dim, Shape
from clika_core._ir.windows import Window
from clika_core.ops._context import Context, Fact, check

LARGEST_STEP = 1 << 20
Ints = Sequence[int] | None
Windows = tuple[Window, ...]


def declared_windows(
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


def with_padding(window: Window, total: Dim, more_after: bool) -> Window:
    before = total // 2 if more_after else total - total // 2
    return attrs.evolve(window, before=before, after=total - before)


def slide(
    c: Context, x: Fact, kernel: Sequence[int], *, auto_pad: str = "NOTSET", ceil_mode: int = 0, **geometry: Any
) -> tuple[tuple[Window, ...], Shape]:
    """The window and the output size along each spatial axis."""
    windows, sizes = [], []
    for window, size in zip(declared_windows(x, kernel, auto_pad=auto_pad, **geometry), x.shape[2:], strict=True):
        if auto_pad.startswith("SAME"):
            count = dims.ceildiv(size, window.stride)
            total = dims.maximum((count - 1) * window.stride + window.span - size, 0)
            window = with_padding(window, total, auto_pad == "SAME_UPPER")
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
