"""Operators on images from the TensorFlow converter and from optimizers of vision models."""

import math
from typing import Any

import numpy as np

from clika_core.backend import Array, invalid
from clika_cpu.kernels.arguments import checked_shape, integers, require_choice, require_shape
from clika_cpu.kernels.convolution import conv_transpose
from clika_cpu.kernels.microsoft import microsoft_kernel
from clika_cpu.kernels.numerics import rounds_once
from clika_cpu.kernels.refusals import only_attributes, require_within
from clika_cpu.kernels.sliding import Sizes, patches, pooling_sweeps, stated_sweeps


@microsoft_kernel(
    "ConvTransposeWithDynamicPads",
    declines=only_attributes("auto_pad", "dilations", "group", "kernel_shape", "output_padding", "strides"),
)
def conv_transpose_with_pads(
    x: Array, w: Array, pads: Array | None = None, bias: Array | None = None, **geometry: Any
) -> Array:
    return conv_transpose(x, w, bias, pads=None if pads is None else integers("Pads", pads), **geometry)


@microsoft_kernel("CropAndResize")
@rounds_once
def crop_and_resize(
    x: Array, boxes: Array, images: Array, size: Array, *, mode: str = "bilinear", extrapolation_value: float = 0.0
) -> Array:
    """A box is [top, left, bottom, right], from 0 at the centre of the first pixel to 1 at that of the last."""
    require_choice("mode", mode.lower(), ("bilinear", "nearest"))
    if x.ndim != 4 or size.shape != (2,):
        raise invalid(f"X must have 4 axes and crop_size 2 elements, found {list(x.shape)} and {list(size.shape)}")
    require_shape("rois", boxes, [images.size, 4])
    require_within("batch_indices", images, len(x) - 1)
    y = np.empty(checked_shape([len(boxes), x.shape[1], *integers("crop_size", size)], x.dtype), x.dtype)
    for crop, box, image in zip(y, boxes, images.ravel(), strict=True):
        rows, columns = (_spaced(box[axis], box[axis + 2], x.shape[2 + axis] - 1, y.shape[2 + axis]) for axis in (0, 1))
        sampled = _resampled(_resampled(x[image].mT, rows, mode.lower()).mT, columns, mode.lower())
        is_inside = ((rows >= 0) & (rows <= x.shape[2] - 1))[:, None] & (columns >= 0) & (columns <= x.shape[3] - 1)
        crop[...] = np.where(is_inside, sampled, extrapolation_value)
    return y


def _spaced(start: Array, stop: Array, last_pixel: int, count: int) -> Array:
    if count == 1:
        return np.array([(start + stop) / 2 * last_pixel])
    step = (stop - start) * last_pixel / (count - 1)
    positions = start * last_pixel + np.arange(count, dtype=start.dtype) * step
    positions[-1:] = stop * last_pixel  # rounding must not push it out of the image
    return positions


def _resampled(x: Array, positions: Array, mode: str) -> Array:
    """Along the last axis."""
    positions = np.nan_to_num(positions).clip(0, x.shape[-1] - 1)
    if mode == "nearest":
        return x[..., (positions + 0.5).astype(np.intp)]
    before, after = (x[..., edge.astype(np.intp)] for edge in (np.floor(positions), np.ceil(positions)))
    return before + (after - before) * (positions % 1)


@microsoft_kernel("MaxpoolWithMask")
@rounds_once
def masked_max_pool(
    x: Array,
    mask: Array,
    *,
    kernel_shape: tuple[int, ...],
    auto_pad: str = "NOTSET",
    pads: Sizes = None,
    strides: Sizes = None,
    storage_order: int = 0,  # there are no indices for it to order
) -> Array:
    """Each row of a window ends at the first zero of the mask. The first pixel of an image always counts."""
    sweeps = pooling_sweeps(stated_sweeps(x, kernel_shape, strides, None, pads), auto_pad, 0)
    require_shape("the mask", mask, [*mask.shape[:2], *x.shape[2:]])
    is_open = np.resize(mask != 0, x.shape)
    if x.ndim > 3:
        is_open.reshape(*x.shape[:2], math.prod(x.shape[2:]))[..., :1] = True
    counts = np.logical_and.accumulate(patches(is_open, sweeps, True), axis=-1)
    lowest = np.finfo(x.dtype).min
    return patches(x, sweeps, lowest).max(tuple(range(-len(sweeps), 0)), where=counts, initial=lowest)
