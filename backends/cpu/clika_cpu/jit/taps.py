"""Lengthens the taps of a convolution over a few channels, since each tap costs a reload of the tile's pointers."""

from __future__ import annotations

import attrs
import numpy as np

from clika_core.backend import Array
from clika_core.loops import Strides, View, Window, dims
from clika_cpu.jit.steps.pixels import Pixels


def lengthened(x: View, weights: Array, pixels: Pixels) -> tuple[View, Array, Pixels]:
    """The same convolution, with the last axis of its window in the depth. It has one group and no padding."""
    *outer, last = pixels.windows
    (*sizes, channels), (*strides, step) = x.shape, x.strides.plain()
    single = attrs.evolve(last, size=1, dilation=1)
    if last.size == 1:
        return x, weights, pixels
    if strides[-1] * last.dilation == channels * step:
        surplus = dims.static(channels) - weights.shape[-2]
        whole = np.pad(weights, [*[(0, 0)] * (weights.ndim - 2), (0, surplus), (0, 0)]) if surplus else weights
        runs = Strides.of((*sizes, last.size * channels), (*strides, step), x.strides.offset)
        merged = whole.reshape(*weights.shape[:-3], 1, -1, weights.shape[-1])
        return x.through(runs), merged, attrs.evolve(pixels, windows=(*outer, single))
    if last.size <= dims.static(channels) or x.dtype.itemsize < 4:
        return x, weights, pixels
    # The channels lie apart, so they become an axis of the window instead.
    shape = (sizes[0], channels, *sizes[1:], last.size)
    planes = Strides.of(shape, (strides[0], step, *strides[1:], strides[-1] * last.dilation), x.strides.offset)
    windows, grid = (Window(dims.static(channels)), *outer, single), (pixels.grid[0], 1, *pixels.grid[1:])
    turned = np.moveaxis(weights, -2, 0)[..., None, :, :]
    return x.through(planes), turned, attrs.evolve(pixels, windows=windows, grid=grid)
