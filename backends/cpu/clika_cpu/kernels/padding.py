"""Operators that grow or crop a tensor at its edges."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from clika_core.backend import Array, invalid
from clika_cpu.kernels.arguments import (
    checked_axes,
    checked_shape,
    integers,
    picked,
    require_choice,
    require_same_type,
    single,
)
from clika_cpu.kernels.numerics import blank
from clika_cpu.kernels.registry import kernel

Margins = Sequence[tuple[int, int]]  # for each axis, what to add before and after; a negative amount crops


@kernel("Pad")
def pad(
    x: Array,
    pads: Array,
    value: Array | None = None,
    axes: Array | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> Array:
    require_choice("mode", mode, ("constant", "reflect", "edge", "wrap"))
    chosen = range(x.ndim) if axes is None else checked_axes(integers("axes", axes), x.ndim)
    amounts = integers("pads", pads.reshape(-1))
    if len(amounts) != 2 * len(chosen):
        raise invalid(f"pads must have {2 * len(chosen)} elements, found {amounts}")
    margins = [(0, 0)] * x.ndim
    for position, axis in enumerate(chosen):
        margins[axis] = amounts[position], amounts[position + len(chosen)]
    if mode != "constant":
        return _extended(x, margins, mode)
    if value is None or value.size == 0:
        return framed(x, margins, blank(x.dtype))
    require_same_type(x, value)
    return framed(x, margins, single("constant_value", value))


@kernel("CenterCropPad")
def center_crop_pad(x: Array, shape: Array, *, axes: Sequence[int] | None = None) -> Array:
    chosen = range(x.ndim) if axes is None else checked_axes(axes, x.ndim)
    sizes = integers("shape", shape)
    if len(sizes) != len(chosen):
        raise invalid(f"shape must have {len(chosen)} elements, found {sizes}")
    margins = [(0, 0)] * x.ndim
    for axis, size in zip(chosen, sizes, strict=True):
        growth = size - x.shape[axis]
        before = int(growth / 2)  # an odd element is added or removed at the end
        margins[axis] = before, growth - before
    return framed(x, margins, blank(x.dtype))


def framed(x: Array, margins: Margins, fill: Array | float) -> Array:
    """`x` with margins that hold `fill`."""
    shape, kept = _padded_shape(x, margins), _cropped(x, margins)
    if kept.shape == shape:
        return kept
    result = np.full(shape, fill, x.dtype)
    starts = [max(before, 0) for before, _ in margins]
    if kept.size:
        result[tuple(slice(start, start + size) for start, size in zip(starts, kept.shape, strict=True))] = kept
    return result


def _extended(x: Array, margins: Margins, mode: Literal["reflect", "edge", "wrap"]) -> Array:
    """`x` with margins that repeat what cropping leaves of it."""
    shape, kept = _padded_shape(x, margins), _cropped(x, margins)
    if 0 in shape:
        return np.empty(shape, x.dtype)
    if kept.size == 0:
        raise invalid(f"{mode} padding by {list(margins)} has no element of shape {list(x.shape)} to repeat")
    return np.pad(kept, np.maximum(margins, 0), mode) if x.ndim else x


def _padded_shape(x: Array, margins: Margins) -> tuple[int, ...]:
    return checked_shape([size + sum(margin) for size, margin in zip(x.shape, margins, strict=True)], x.dtype)


def _cropped(x: Array, margins: Margins) -> Array:
    return picked(x, *(slice(max(-before, 0), after if after < 0 else None) for before, after in margins))
