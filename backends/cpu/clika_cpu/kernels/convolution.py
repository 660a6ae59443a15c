"""Convolutions of any rank, as matrix products."""

import math
from collections.abc import Sequence

import numpy as np

from clika_core.backend import Array, invalid
from clika_cpu.kernels.arguments import along, checked_shape, picked, require_choice, require_same_type, require_shape
from clika_cpu.kernels.numerics import rounds_once
from clika_cpu.kernels.padding import framed
from clika_cpu.kernels.registry import kernel
from clika_cpu.kernels.sliding import (
    AUTO_PADS,
    Sizes,
    Sweep,
    convolution_sweeps,
    halves,
    patches,
    per_axis,
    stated_sweeps,
)

# Patches are copied out a band of rows at a time, since all at once they take many times the image's memory.
BAND_ELEMENTS = 1 << 21


@kernel("Conv")
@rounds_once
def conv(
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sizes = None,
    group: int = 1,
    kernel_shape: Sizes = None,
    pads: Sizes = None,
    strides: Sizes = None,
) -> Array:
    require_same_type(x, w, bias)
    sweeps = convolution_sweeps(stated_sweeps(x, _taps(w, kernel_shape), strides, dilations, pads), auto_pad)
    if group < 1 or len(w) % group or x.shape[1] != w.shape[1] * group:
        raise _mismatch(x, w, group)
    batch, rank, depth = len(x), len(sweeps), math.prod(w.shape[1:])
    result = np.empty(checked_shape([batch, len(w), *(sweep.outputs for sweep in sweeps)], x.dtype), x.dtype)
    filters = w.reshape(group, len(w) // group, depth)
    view = patches(x, sweeps, 0)
    rows = max(BAND_ELEMENTS // max(view[:, :, :1].size, 1), 1)
    for top in range(0, result.shape[2], rows):
        band = result[:, :, top : top + rows]
        taps_first = np.moveaxis(view[:, :, top : top + rows], range(-rank, 0), range(2, 2 + rank))
        columns = np.ascontiguousarray(taps_first).reshape(batch, group, depth, math.prod(band.shape[2:]))
        band[...] = (filters @ columns).reshape(band.shape)
    return _biased(result, bias)


@kernel("ConvTranspose")
@rounds_once
def conv_transpose(
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sizes = None,
    group: int = 1,
    kernel_shape: Sizes = None,
    output_padding: Sizes = None,
    output_shape: Sizes = None,
    pads: Sizes = None,
    strides: Sizes = None,
) -> Array:
    require_same_type(x, w, bias)
    require_choice("auto_pad", auto_pad, AUTO_PADS)
    sweeps = stated_sweeps(x, _taps(w, kernel_shape), strides, dilations, pads)
    if group < 1 or len(w) % group or x.shape[1] != len(w):
        raise _mismatch(x, w, group)
    rank = len(sweeps)
    extras = per_axis("output_padding", output_padding, rank, 0)
    targets: Sequence[int | None] = [None] * rank
    if output_shape:
        # Some exporters include the batch and the channels.
        targets = per_axis("output_shape", output_shape[2:] if len(output_shape) == x.ndim else output_shape, rank, 0)
    margins = [_trim(*axis, auto_pad) for axis in zip(sweeps, extras, targets, strict=True)]
    return _biased(framed(_spread(x, w, group, sweeps), [(0, 0), (0, 0), *margins], 0), bias)


def _reach(sweep: Sweep) -> int:
    """The length that a transposed convolution writes to, before any of it is trimmed."""
    return max((sweep.size - 1) * sweep.stride + sweep.span, 0)


def _trim(sweep: Sweep, extra: int, target: int | None, auto_pad: str) -> tuple[int, int]:
    """The margins, mostly negative, that turn the reach into the output."""
    if extra >= max(sweep.stride, sweep.dilation):
        raise invalid(f"output_padding must be less than the stride or the dilation, found {extra}")
    if target is None and auto_pad.startswith("SAME"):
        target = sweep.size * sweep.stride
    if target is None:
        return (0, extra) if auto_pad == "VALID" else (-sweep.before, extra - sweep.after)
    before, _ = halves(max(_reach(sweep) + extra - target, 0), auto_pad)
    return -before, target + before - _reach(sweep)


def _spread(x: Array, w: Array, group: int, sweeps: Sequence[Sweep]) -> Array:
    """Add each input element's copy of the filters into the output, one tap at a time."""
    batch, depth, width = len(x), len(w) // group, w.shape[1]
    result = np.zeros(checked_shape([batch, group * width, *map(_reach, sweeps)], x.dtype), x.dtype)
    columns = np.ascontiguousarray(x).reshape(batch, group, depth, math.prod(x.shape[2:]))
    for tap in np.ndindex(w.shape[2:]) if w.size else ():  # Empty weights may claim any number of taps.
        filters = np.ascontiguousarray(w[..., *tap]).reshape(group, depth, width).mT
        cuts = (
            slice(k * s.dilation, k * s.dilation + s.size * s.stride, s.stride)
            for k, s in zip(tap, sweeps, strict=True)
        )
        reached = picked(result, slice(None), slice(None), *cuts)
        reached += (filters @ columns).reshape(batch, group * width, *x.shape[2:])
    return result


def _taps(w: Array, kernel_shape: Sizes) -> tuple[int, ...]:
    if kernel_shape and tuple(kernel_shape) != w.shape[2:]:
        raise invalid(f"kernel_shape {list(kernel_shape)} disagrees with weights of shape {list(w.shape)}")
    return w.shape[2:]


def _mismatch(x: Array, w: Array, group: int) -> Exception:
    return invalid(f"weights of shape {list(w.shape)} in {group} groups do not fit an input of shape {list(x.shape)}")


def _biased(result: Array, bias: Array | None) -> Array:
    if bias is not None:
        require_shape("the bias", bias, [result.shape[1]])
        result += along(bias, 1, result.ndim)
    return result
