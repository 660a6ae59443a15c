"""Operators that read images at computed, fractional positions."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from clika_core.backend import Array, invalid
from clika_cpu.kernels.arguments import checked_shape, integers, require_choice, require_shape
from clika_cpu.kernels.numerics import widened
from clika_cpu.kernels.registry import kernel
from clika_cpu.kernels.sliding import Sizes, Sweep, convolution_sweeps, stated_sweeps

#: The pixels that a position along one axis reads, as (index, weight).
Taps = list[tuple[Array, Array]]

CUBIC_SHARPNESS = -0.75
BATCH_AND_CHANNELS = (slice(None), slice(None))


def _taps(position: Array, mode: str) -> Taps:
    if mode == "nearest":
        return [(np.rint(position), np.ones_like(position))]
    low = np.floor(position)
    t = position - low
    if mode == "linear":
        return [(low, 1 - t), (low + 1, t)]
    a, u = CUBIC_SHARPNESS, 1 - t
    weights = a * t * u * u, u + t * u * (1 - (a + 2) * t), t + t * u * (1 - (a + 2) * u), a * u * t * t
    return [(low + step, weight) for step, weight in enumerate(weights, start=-1)]


def _padded(index: Array, size: int, padding: str, align_corners: int) -> Array:
    """The pixel that a whole position stands for, or `size` where it reads zero."""
    if padding == "border":
        index = index.clip(0, size - 1)
    elif padding == "reflection":
        period = max(1, 2 * size - 2) if align_corners else 2 * size
        index = index % period
        index = np.where(index < size, index, period - index - (not align_corners))
    return np.where((index >= 0) & (index < size), index, size).astype(np.intp)


def _sample(x: Array, positions: Sequence[Array], mode: str, padding: str = "zeros", align_corners: int = 0) -> Array:
    """Reads [batch, channels, *sizes] at one array [batch, points] per axis, giving [batch, points, channels]."""
    sizes = x.shape[2:]
    # Channels come last so that a tap copies a row, and each axis ends in the zero that outside taps read.
    pixels = np.zeros((len(x), *(size + 1 for size in sizes), x.shape[1]), np.result_type(widened(x), *positions))
    pixels[(slice(None), *map(slice, sizes))] = np.moveaxis(x, 1, -1)
    axes = []
    for position, size in zip(positions, sizes, strict=True):
        # Far outside, all positions read alike; an infinite one would give NaN weights.
        taps = _taps(position if padding == "reflection" else position.clip(-3, size + 2), mode)
        axes.append([(_padded(index, size, padding, align_corners), weight) for index, weight in taps])
    total = np.zeros((*positions[0].shape, x.shape[1]), pixels.dtype)
    entries = np.arange(len(x))[:, None]
    for corner in itertools.product(*axes):
        indices, weights = zip(*corner, strict=True)
        total += pixels[(entries, *indices)] * np.asarray(math.prod(weights))[..., None]
    return total


@kernel("GridSample")
def grid_sample(
    x: Array, grid: Array, *, mode: str = "linear", padding_mode: str = "zeros", align_corners: int = 0
) -> Array:
    require_choice("mode", mode, ("linear", "nearest", "cubic"))
    require_choice("padding_mode", padding_mode, ("zeros", "border", "reflection"))
    if x.ndim < 3 or grid.ndim != x.ndim or (len(grid), grid.shape[-1]) != (len(x), x.ndim - 2):
        raise invalid(f"a grid of shape {list(grid.shape)} does not fit an input of shape {list(x.shape)}")
    points = widened(grid).reshape(len(grid), math.prod(grid.shape[1:-1]), grid.shape[-1]) + 1
    positions = [
        point / 2 * (size - 1) if align_corners else (point * size - 1) / 2
        for point, size in zip(np.moveaxis(points, 2, 0)[::-1], x.shape[2:], strict=True)
    ]
    y = _sample(x, positions, mode, padding_mode, align_corners)
    return y.swapaxes(1, 2).reshape(*x.shape[:2], *grid.shape[1:-1]).astype(x.dtype, copy=False)


@kernel("AffineGrid")
def affine_grid(theta: Array, size: Array, *, align_corners: int = 0) -> Array:
    if size.shape not in ((4,), (5,)) or (size < 0).any():
        raise invalid(f"size must be [N, C, H, W] or [N, C, D, H, W], found {size}")
    batch, _, *extents = size.tolist()
    require_shape("theta", theta, [batch, len(extents), len(extents) + 1])
    centres = [np.linspace(-1, 1, n) if align_corners else (2 * np.arange(n) + 1) / n - 1 for n in extents]
    coordinates = np.meshgrid(*centres, indexing="ij")[::-1]
    points = np.stack([*coordinates, np.ones(extents)], axis=-1).reshape(-1, len(extents) + 1)
    return (points @ widened(theta).swapaxes(1, 2)).reshape(batch, *extents, len(extents)).astype(theta.dtype)


def _sweeps(sizes: Sequence[int], window: Sequence[int], strides: Sizes, dilations: Sizes, pads: Sizes) -> list[Sweep]:
    no_images = np.empty((0, 0, *sizes))
    return convolution_sweeps(stated_sweeps(no_images, window, strides, dilations, pads), "NOTSET")


@kernel("DeformConv")
def deform_conv(
    x: Array,
    w: Array,
    offset: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    *,
    kernel_shape: tuple[int, ...] = (),
    strides: tuple[int, ...] = (),
    dilations: tuple[int, ...] = (),
    pads: tuple[int, ...] = (),
    group: int = 1,
    offset_group: int = 1,
) -> Array:
    batch, channels, *sizes = x.shape
    if min(group, offset_group) < 1 or channels % group or len(w) % group or channels % offset_group:
        raise invalid(
            f"{channels} input and {len(w)} output channels do not divide into {group} and {offset_group} groups"
        )
    window = kernel_shape or w.shape[2:]
    require_shape("W", w, [len(w), channels // group, *window])
    sweeps = _sweeps(sizes, window, strides, dilations, pads)
    counts = [sweep.outputs for sweep in sweeps]
    rank, taps, points, images = len(sizes), math.prod(window), math.prod(counts), batch * offset_group
    require_shape("offset", offset, [batch, offset_group * taps * rank, *counts])

    shifts = np.moveaxis(widened(offset).reshape(images, taps, rank, points), 2, 0)
    positions = []
    for sweep, shift, tap, point in zip(sweeps, shifts, np.indices(window), np.indices(counts), strict=True):
        regular = np.add.outer(tap.ravel() * sweep.dilation, point.ravel() * sweep.stride - sweep.before)
        positions.append((shift + regular.astype(shift.dtype)).reshape(images, taps * points))
    columns = _sample(x.reshape(images, channels // offset_group, *sizes), positions, "linear")
    if mask is not None:
        require_shape("mask", mask, [batch, offset_group * taps, *counts])
        columns *= widened(mask).reshape(images, taps * points, 1)

    depth = channels // group * taps
    y = widened(w).reshape(group, len(w) // group, depth) @ columns.swapaxes(1, 2).reshape(batch, group, depth, points)
    if bias is not None:
        require_shape("B", bias, [len(w)])
        y += widened(bias).reshape(group, len(w) // group, 1)
    return y.reshape(batch, len(w), *counts).astype(x.dtype, copy=False)


@kernel("Col2Im")
def col2im(
    x: Array,
    image_shape: Array,
    block_shape: Array,
    *,
    strides: tuple[int, ...] = (),
    dilations: tuple[int, ...] = (),
    pads: tuple[int, ...] = (),
) -> Array:
    window = integers("block_shape", block_shape)
    sweeps = _sweeps(integers("image_shape", image_shape), window, strides, dilations, pads)
    taps, counts = math.prod(window), [sweep.outputs for sweep in sweeps]
    if x.ndim != 3 or x.shape[1] % taps or x.shape[2] != math.prod(counts):
        raise invalid(f"the input must have the shape [N, C * {taps}, {math.prod(counts)}], found {list(x.shape)}")
    blocks = widened(x).reshape(len(x), x.shape[1] // taps, taps, *counts)
    padded_sizes = [sweep.before + sweep.size + sweep.after for sweep in sweeps]
    image = np.zeros(checked_shape([*blocks.shape[:2], *padded_sizes], blocks.dtype), blocks.dtype)
    for tap, position in enumerate(np.ndindex(*window) if x.size else ()):
        firsts = [index * sweep.dilation for index, sweep in zip(position, sweeps, strict=True)]
        reach = [slice(first, first + s.outputs * s.stride, s.stride) for first, s in zip(firsts, sweeps, strict=True)]
        image[(*BATCH_AND_CHANNELS, *reach)] += blocks[:, :, tap]
    unpadded = [slice(sweep.before, sweep.before + sweep.size) for sweep in sweeps]
    return image[(*BATCH_AND_CHANNELS, *unpadded)].astype(x.dtype)
