"""Pooling, over sliding windows and over whole images."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from clika_core.backend import Array, invalid
from clika_cpu.kernels.arguments import (
    along,
    checked_indices,
    checked_shape,
    integers,
    require_choice,
    require_rank,
    require_shape,
)
from clika_cpu.kernels.numerics import extremes, rounds_once, total, widened
from clika_cpu.kernels.reductions import average, greatest
from clika_cpu.kernels.registry import kernel
from clika_cpu.kernels.sliding import Sizes, Sweep, padded_image, patches, pooling_sweeps, stated_sweeps

# numpy reduces a short axis slowly: up to this many taps, it is faster to combine one whole image per tap.
FEW_TAPS = 32


def _pooled(ufunc: np.ufunc, x: Array, sweeps: Sequence[Sweep], fill: float) -> Array:
    """Reduce every window. Sums and maxima separate, so this takes one axis at a time."""
    x = padded_image(x, sweeps, fill)
    for axis, sweep in enumerate(sweeps, 2):
        taps = np.moveaxis(sweep.windows(x, axis), -1, 0)
        x = functools.reduce(ufunc, taps) if sweep.taps <= FEW_TAPS else ufunc.reduce(taps)
    return x


@kernel("MaxPool")
def max_pool(
    x: Array,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sizes = None,
    pads: Sizes = None,
    storage_order: int = 0,
    strides: Sizes = None,
    num_outputs: int = 1,
) -> Array | tuple[Array, Array]:
    require_choice("storage_order", storage_order, (0, 1))
    sweeps = pooling_sweeps(stated_sweeps(x, kernel_shape, strides, dilations, pads), auto_pad, ceil_mode)
    wide = widened(x)
    peaks = _pooled(np.maximum, wide, sweeps, extremes(x.dtype)[0])
    values = peaks.astype(x.dtype, copy=False)
    return values if num_outputs == 1 else (values, _peak_positions(wide, peaks, sweeps, storage_order))


def _peak_positions(x: Array, peaks: Array, sweeps: Sequence[Sweep], column_major: int) -> Array:
    """Where in the flattened input each window first has its peak; padding never wins a tie."""
    positions = np.arange(x.size, dtype=np.int64).reshape(x.shape)
    if column_major:
        positions = positions.reshape(*x.shape[:2], *x.shape[:1:-1]).transpose(0, 1, *range(x.ndim - 1, 1, -1))
    shape = (*peaks.shape, math.prod(sweep.taps for sweep in sweeps))
    values, places = patches(x, sweeps, 0).reshape(shape), patches(positions, sweeps, -1).reshape(shape)
    wins = ((values == peaks[..., None]) | np.isnan(values)) & (places >= 0)
    return np.take_along_axis(places, wins.argmax(-1, keepdims=True), -1)[..., 0]


@kernel("AveragePool")
@rounds_once
def average_pool(
    x: Array,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sizes = None,
    pads: Sizes = None,
    strides: Sizes = None,
) -> Array:
    sweeps = pooling_sweeps(stated_sweeps(x, kernel_shape, strides, dilations, pads), auto_pad, ceil_mode)
    sums = _pooled(np.add, x, sweeps, 0)
    counts = (along(_counted_taps(sweep, count_include_pad), axis, x.ndim) for axis, sweep in enumerate(sweeps, 2))
    # A window that holds nothing but padding averages to zero.
    return sums / np.maximum(functools.reduce(np.multiply, counts), 1).astype(x.dtype)


def _counted_taps(sweep: Sweep, include_pad: int) -> Array:
    """The divisor of each window. What ceil_mode adds beyond the stated padding never counts."""
    low, high = (-sweep.before, sweep.size + sweep.after) if include_pad else (0, sweep.size)
    starts = np.arange(sweep.outputs) * sweep.stride - sweep.before
    taps_below_low, taps_below_high = (
        np.clip(-((starts - edge) // sweep.dilation), 0, sweep.taps) for edge in (low, high)
    )
    return taps_below_high - taps_below_low


@kernel("LpPool")
@rounds_once
def lp_pool(
    x: Array,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sizes = None,
    p: float = 2,
    pads: Sizes = None,
    strides: Sizes = None,
) -> Array:
    sweeps = pooling_sweeps(stated_sweeps(x, kernel_shape, strides, dilations, pads), auto_pad, ceil_mode)
    return _pooled(np.add, _powers(x, p), sweeps, 0) ** (1 / p)


def _powers(x: Array, p: float) -> Array:
    if p <= 0:
        raise invalid(f"p must be positive, found {p}")
    return np.abs(x) ** p


def _spatial_axes(x: Array) -> tuple[int, ...]:
    require_rank("the input", x, 2)
    return tuple(range(2, x.ndim))


@kernel("GlobalAveragePool")
@rounds_once
def global_average_pool(x: Array) -> Array:
    return average(x, _spatial_axes(x))


@kernel("GlobalMaxPool")
@rounds_once
def global_max_pool(x: Array) -> Array:
    return greatest(x, _spatial_axes(x))


@kernel("GlobalLpPool")
@rounds_once
def global_lp_pool(x: Array, *, p: float = 2) -> Array:
    return total(_powers(x, p), _spatial_axes(x)) ** (1 / p)


@kernel("MaxUnpool")
def max_unpool(
    x: Array,
    indices: Array,
    output_shape: Array | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Sizes = None,
    strides: Sizes = None,
) -> Array:
    require_shape("the indices", indices, x.shape)
    sweeps = stated_sweeps(x, kernel_shape, strides, None, pads)
    least = [*x.shape[:2], *((s.size - 1) * s.stride + s.span - s.before - s.after for s in sweeps)]
    shape = least if output_shape is None else integers("output_shape", output_shape)
    if len(shape) != x.ndim or shape[:2] != least[:2]:
        raise invalid(f"output_shape {shape} does not fit an input of shape {list(x.shape)}")
    result = np.zeros(checked_shape(shape, x.dtype), x.dtype)
    result.put(checked_indices(indices, result.size), x)
    return result
