"""Finds the tiles whose inputs span too wide a range for Winograd's convolution, and computes those directly.

Every output of a tile gets a rounding error in proportion to the tile's largest input, even from outside its window.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence

import attrs

from clika_core.loops import Shape, View, Window, dims
from clika_cpu.jit.arithmetic.floats import float_arithmetic
from clika_cpu.jit.codegen import operations
from clika_cpu.jit.codegen.step_function import StepFunction, ceildiv
from clika_cpu.jit.codegen.values import F32, I32, I64, U64, Index, Pointer, Value
from clika_cpu.jit.cook_toom import CookToom
from clika_cpu.jit.steps.microkernel import Tile, streamed

#: How many times a tile's loudest pixel may exceed the second loudest of any of its windows. Not the loudest, since
#: a lone spike may meet a weight near zero.
WIDEST_RANGE = 16
#: Below this, an input times its channel's gain overflows in neither transform.
LARGEST_LEVEL = 2.0**100
_MAGNITUDE_BITS = 0x7FFFFFFF


@attrs.frozen
class TiledInput:
    """A convolution's input, cut into tiles of outputs. A tile's `corner` is the coordinates of its first output."""

    #: Contiguous along the channels.
    x: View
    #: A pixel of padding.
    zeros: View
    windows: tuple[Window, ...]
    tiles: tuple[CookToom, ...]

    def pixel(self, k: StepFunction, corner: Sequence[Index], distances: Sequence[Index]) -> Pointer:
        """The channels of the pixel so many taps from the start of a tile's first window, along each axis."""
        origin = [at - k.dim(window.before) for at, window in zip(corner[1:], self.windows, strict=True)]
        shifts = [distance * window.dilation for distance, window in zip(distances, self.windows, strict=True)]
        places = zip(origin, shifts, k.dims(self.x.shape[1:]), strict=False)
        inside = functools.reduce(Value.__and__, (k.value(at + by).bits_as(U64) < size for at, by, size in places))
        pixel = k.at(self.x, corner[0], *origin) + k.offset(self.x.strides.axes[1:], shifts)
        return k.pointer(k.select(inside, pixel.address, k.start(self.zeros).address), self.x.dtype)

    def outputs(self, k: StepFunction, corner: Sequence[Index], shape: Shape) -> Iterator[list[Index]]:
        """Loop over the outputs of a tile that lie within `shape`, giving each one's place in the tile."""
        axes = zip(corner[1:], k.dims(shape[1:-1]), self.windows, self.tiles, strict=True)
        return _nested(k, [k.min(ceildiv(k.max(size - at, 0), w.dilation), t.outputs) for at, size, w, t in axes])


class RangeTest:
    """Tells whether one tile needs the direct form.

    A pixel's level is the largest magnitude among its channels times their gains. Levels are compared as integers,
    among which NaN is the highest. A few probe pixels, seen while the input is transformed, clear most tiles.
    """

    def __init__(self, k: StepFunction, tiled: TiledInput, gains: View) -> None:
        self._k, self._tiled, self._gains = k, tiled, gains
        zero = k.constant(0, I32, k.target.lanes)
        self._loudest, self._quietest_probe = k.variable(zero), k.variable(k.constant(_MAGNITUDE_BITS, I32))
        self._probes = {point: k.variable(zero) for point in _probes(tiled.tiles)}

    def observe(self, pixels: Sequence[Value], channel: Index, mask: Value | None) -> None:
        """One vector of channels of all the pixels of a piece."""
        k, gains = self._k, (self._k.start(self._gains) + channel).load(self._k.target.lanes, mask)
        sizes = [_magnitude(pixel) for pixel in pixels]
        peak = functools.reduce(k.max, sizes)
        for level, size in (self._loudest, peak), *((level, sizes[point]) for point, level in self._probes.items()):
            level.set(k.max(level.get(), (size.bits_as(F32) * gains).bits_as(I32)))

    def end_piece(self) -> None:
        for level in self._probes.values():
            self._quietest_probe.set(self._k.min(self._quietest_probe.get(), operations.across("max", level.get())))
            level.set(0)

    def is_too_wide(self, corner: Sequence[Index], shape: Shape) -> Value:
        """Whether some window is far quieter than the tile, or an input is huge or not finite."""
        k, loudest = self._k, operations.across("max", self._loudest.get()).bits_as(F32)

        def drowns(level: Value) -> Value:
            return ~(loudest <= k.min(level.bits_as(F32) * WIDEST_RANGE, LARGEST_LEVEL))

        verdict = k.variable(drowns(self._quietest_probe.get()))
        with k.when(verdict.get()):
            verdict.set(drowns(self._quietest_window(corner, shape)))
        return verdict.get()

    def _quietest_window(self, corner: Sequence[Index], shape: Shape) -> Value:
        """The least, over the windows, of the second highest level in each."""
        k, tiled = self._k, self._tiled
        extents = [tile.pieces * tile.taps + tile.outputs - 1 for tile in tiled.tiles]
        levels, quietest = k.local(I32, math.prod(extents)), k.variable(k.constant(_MAGNITUDE_BITS, I32))
        for place in _nested(k, extents):
            levels[flat_position(place, extents)] = self._level(tiled.pixel(k, corner, place))
        for output in tiled.outputs(k, corner, shape):
            window = levels + flat_position(output, extents)
            first, second = (k.variable(k.constant(0, I32)) for _ in range(2))
            for tap in _nested(k, [each.size for each in tiled.windows]):
                level = window[flat_position(tap, extents)]
                second.set(k.max(second.get(), k.min(first.get(), level)))
                first.set(k.max(first.get(), level))
            quietest.set(k.min(quietest.get(), second.get()))
        return quietest.get()

    def _level(self, pixel: Pointer) -> Value:
        k, lanes = self._k, self._k.target.lanes
        level = k.variable(k.constant(0, I32, lanes))
        for channel, mask in k.vectors(0, dims.static(self._gains.shape[0]), lanes):
            values, gains = ((start + channel).load(lanes, mask) for start in (pixel, k.start(self._gains)))
            level.set(k.max(level.get(), _magnitude(values.cast(F32) * gains)))
        return operations.across("max", level.get())


def _magnitude(x: Value) -> Value:
    return x.bits_as(I32) & _MAGNITUDE_BITS


def _probes(tiles: Sequence[CookToom]) -> list[int]:
    """Points of a tile, of which every window holds two: one place along each axis, but two along the longest."""
    longest = max(range(len(tiles)), key=lambda axis: tiles[axis].taps)
    places = [
        [at for at in range(tile.products) if at % tile.taps >= tile.taps - 1 - (axis == longest)]
        for axis, tile in enumerate(tiles)
    ]
    points = itertools.product(*(range(tile.products) for tile in tiles))
    return [point for point, place in enumerate(points) if all(map(operator.contains, places, place))]


def convolve_directly(
    k: StepFunction,
    tiled: TiledInput,
    corner: Sequence[Index],
    weights: View,
    panel: Index,
    vectors: int,
    results: Pointer,
) -> None:
    """A tile's outputs for one panel of `weights`, which `packing.panels` laid out, one after another in `results`."""
    arithmetic = float_arithmetic(F32, weights.dtype)
    channels, width = dims.static(tiled.x.shape[-1]), vectors * k.target.lanes
    outputs, sizes = [tile.outputs for tile in tiled.tiles], [window.size for window in tiled.windows]
    count, taps = math.prod(outputs), math.prod(sizes)
    height = max(rows for rows in range(1, arithmetic.heights(k.target)[vectors] + 1) if count % rows == 0)
    table = k.local(I64, height)
    for first in k.loop(0, count, height):
        sums = Tile(k, arithmetic, height, vectors)
        for tap in k.loop(0, taps):
            for row in k.loop(0, height):
                places = zip(k.unravel(first + row, outputs), k.unravel(tap, sizes), strict=True)
                table[row] = tiled.pixel(k, corner, [output + shift for output, shift in places]).address
            rows = [k.pointer(table[row], tiled.x.dtype) for row in range(height)]
            columns = streamed(arithmetic, k.start(weights) + (panel * taps + tap) * (channels * width), vectors)
            for channel in k.loop(0, channels):
                sums.add(channel, 1, rows, 1, columns)
        sums.store(results + first * width, width)


def flat_position(place: Sequence[Index], extents: Sequence[int]) -> Index:
    position: Index = 0
    for at, extent in zip(place, extents, strict=True):
        position = position * extent + at
    return position


def _nested(k: StepFunction, counts: Sequence[Index]) -> Iterator[list[Index]]:
    """A loop for each count, one inside another."""
    if not counts:
        yield []
        return
    for first in k.loop(0, counts[0]):
        yield from ([first, *others] for others in _nested(k, counts[1:]))
