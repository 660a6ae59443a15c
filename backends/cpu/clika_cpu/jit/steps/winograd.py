"""Winograd's convolution along one or two axes, with both transforms and the products inside one task."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence

import attrs
import numpy as np

from clika_core.loops import Convolution, Dim, Shape, Store, View, Window, dims
from clika_cpu.jit.arithmetic.floats import float_arithmetic
from clika_cpu.jit.codegen.step_function import Step, StepFunction, ceildiv, finish, product
from clika_cpu.jit.codegen.values import BF16, BOOL, F32, I64, Index, Pointer, Value
from clika_cpu.jit.cook_toom import CookToom
from clika_cpu.jit.steps.lookahead import CACHE_LINE, Lookahead
from clika_cpu.jit.steps.microkernel import Tile, panel_columns, panel_vectors, row_tiles, streamed
from clika_cpu.jit.steps.winograd_fallback import RangeTest, TiledInput, convolve_directly, flat_position
from clika_cpu.jit.target import Target
from clika_cpu.loader.layout import SCRATCH_BYTES

# A block's transformed inputs and products share the second-level cache with the weights that stream through it.
BLOCK_BYTES = 400 << 10
FEWEST_TILES, USUAL_TILES, MOST_TILES = 24, 48, 96
LEAST_CHANNELS = 16
# Rounding errors multiply across the axes, so two axes get smaller tiles than one.
MOST_PRODUCTS = {1: 10, 2: 6}
# Only the smallest tile keeps the error of products in bfloat16 near that of the direct sum.
MOST_BF16_PRODUCTS = 4
# For the choice of tile: cycles for each transformed vector, bytes of weights that a core reads in a cycle, and the
# extent that stands in for a dynamic one.
TRANSFORM_CYCLES = 3.0
BYTES_PER_CYCLE = 6
USUAL_EXTENT = 320
# The transformed weights are several times larger, which a small gain does not pay for.
WORTHWHILE = 0.8
# Along a single axis the gain is small, and a wide layer mostly gets short inputs, so that its weights bound it. Unless
# the length is known, they may grow by no more than this.
MOST_GROWTH_BYTES = 2 << 20


def choose_tiles(kernel: Convolution, target: Target) -> tuple[CookToom, ...] | None:
    """The quickest tile along each axis, unless the direct form is quicker."""
    windows, (channels, filters) = kernel.windows, map(dims.static, kernel.w.shape[-2:])
    sliding = [axis for axis, window in enumerate(windows) if window.size > 1][-len(MOST_PRODUCTS) :]
    is_plain = kernel.group == 1 and kernel.x.dtype in (F32, BF16) and all(w.stride == 1 for w in windows)
    if not is_plain or not sliding or min(channels, filters) < LEAST_CHANNELS:
        return None
    batch, sizes = dims.nominal(kernel.shape[0], 2), [dims.nominal(n, USUAL_EXTENT) for n in kernel.shape[1:-1]]
    vectors, taps = (-(-channels // target.lanes), -(-filters // target.lanes)), math.prod(w.size for w in windows)

    def cycles(rows: int, points: int, pieces: int, transform: float, dtype: np.dtype) -> float:
        multiplying = channels * vectors[1] * dtype.itemsize / 8
        work = rows * points * (pieces * (multiplying + transform * vectors[0]) + transform * vectors[1])
        traffic = points * pieces * channels * filters * dtype.itemsize / BYTES_PER_CYCLE
        return max(work, traffic) + 0.3 * min(work, traffic)

    def cost(tiles: Sequence[CookToom]) -> float:
        points, pieces = math.prod(tile.products for tile in tiles), math.prod(tile.pieces for tile in tiles)
        count = dims.static(batch * dims.product(map(_tile_count, sizes, tiles, windows)))
        fits = 4 * FEWEST_TILES * points * (pieces * (channels + 16) + 8 * target.lanes) < SCRATCH_BYTES
        dtype = product_type(kernel.x.dtype, tiles)
        growth = (points * pieces - taps) * channels * filters * dtype.itemsize
        fits &= growth <= MOST_GROWTH_BYTES or len(sliding) > 1 or isinstance(kernel.shape[1 + sliding[0]], int)
        return 1.05 * cycles(count, points, pieces, TRANSFORM_CYCLES, dtype) if fits else math.inf

    def choices(axis: int, size: int) -> list[CookToom]:
        """Only a filter of 6 or 7 taps needs the largest and least accurate tile."""
        most = min(MOST_PRODUCTS[len(sliding)], 10 if size in (6, 7) else 8)
        return CookToom.choices(size, most) if axis in sliding else [CookToom.direct(size)]

    options = itertools.product(*(choices(axis, window.size) for axis, window in enumerate(windows)))
    best = min(options, key=cost, default=None)
    direct = cycles(batch * math.prod(sizes), taps, 1, 0, kernel.x.dtype)
    return best if best and cost(best) < WORTHWHILE * direct else None


def product_type(inputs: np.dtype, tiles: Sequence[CookToom]) -> np.dtype:
    """What the transformed inputs and weights are rounded to."""
    return inputs if all(tile.products <= MOST_BF16_PRODUCTS for tile in tiles) else F32


def _tile_count(size: Dim, tile: CookToom, window: Window) -> Dim:
    """With a dilation, the outputs of a tile lie that far apart, and the tiles interleave."""
    return dims.ceildiv(size, tile.outputs * window.dilation) * window.dilation


@attrs.frozen
class WinogradStep(Step):
    """The weights are [panels, points, channels, width], with the channels in pairs for bfloat16."""

    shape: Shape
    stores: tuple[Store, ...]
    input: TiledInput
    weights: View
    #: For the tiles of too wide a range. Ordinary data never reads these.
    direct_weights: View
    #: As `filter_survey.channel_gains` gives them.
    gains: View
    vectors: int

    @property
    def name(self) -> str:
        kind = "winograd." + "x".join(str(tile.outputs) for tile in self.input.tiles)
        return kind if self.weights.dtype == F32 else f"{kind}.{self.weights.dtype}"

    def emit(self, k: StepFunction) -> None:
        _Emitter(self, k).emit()


class _Emitter:
    def __init__(self, step: WinogradStep, k: StepFunction) -> None:
        self.step, self.k, self.lanes = step, k, k.target.lanes
        self.tiles, self.windows = step.input.tiles, step.input.windows
        self.channels, self.filters = dims.static(step.input.x.shape[-1]), dims.static(step.shape[-1])
        self.points = math.prod(tile.products for tile in self.tiles)
        self.dtype = step.weights.dtype
        self.arithmetic = float_arithmetic(self.dtype, self.dtype)
        self.height, self.width = self.arithmetic.heights(k.target)[step.vectors], step.vectors * self.lanes
        self.grid = k.dims([step.shape[0], *map(_tile_count, step.shape[1:], self.tiles, self.windows)])
        self.outputs = [tile.outputs for tile in self.tiles]
        self.pieces = [tile.pieces for tile in self.tiles]
        self.steps = math.prod(self.pieces) * self.channels
        # Each piece's last vector may run over into the next piece, which is written after it.
        self.depth = self.steps + -self.channels % self.lanes
        self.depth += -self.depth % self.lanes
        # One cache line more, so that the rows of a register tile do not all fall into one set.
        self.input_pitch = self.points * self.depth + CACHE_LINE // self.dtype.itemsize
        self.sum_pitch = self.points * self.width + CACHE_LINE // F32.itemsize
        tile_bytes = self.input_pitch * self.dtype.itemsize + self.sum_pitch * F32.itemsize
        in_cache, in_scratch = BLOCK_BYTES // tile_bytes, SCRATCH_BYTES // tile_bytes
        self.block = min(max(in_cache, USUAL_TILES), MOST_TILES, in_scratch) // self.height * self.height
        self.inputs = k.scratch(self.dtype, self.block * self.input_pitch)
        self.sums = k.scratch(F32, self.block * self.sum_pitch)

    def emit(self) -> None:
        k, step, panels = self.k, self.step, -(-self.filters // self.width)
        tiles = product(self.grid)
        strips = ceildiv(tiles, self.height)
        least = ceildiv(tiles, self.block)
        cycles = tiles * (self.points * self.steps * self.filters // self.lanes)
        threads = k.threads_for(cycles)
        # Threads that share a block each transform its inputs, so they do that only when blocks are few.
        sweeps = k.min(k.max(threads // k.max(least, 1), 1), panels)
        blocks = k.min(ceildiv(least * sweeps, threads) * threads // sweeps, strips)
        block, sweep = k.task([blocks, sweeps], cycles)
        first, end = (k.min(strips * n // k.max(blocks, 1) * self.height, tiles) for n in (block, block + 1))
        is_direct = k.local(BOOL, self.block)
        for tile in k.loop(0, end - first):
            corner, test = self._corner(first + tile), RangeTest(k, step.input, step.gains)
            for piece in k.loop(0, math.prod(self.pieces)):
                self._transform_input(tile, piece, corner, test)
            is_direct[tile] = test.is_too_wide(corner, step.shape)
        results = k.local(F32, math.prod(self.outputs) * self.width)
        for panel in k.loop(panels * sweep // sweeps, panels * (sweep + 1) // sweeps):
            self._multiply(panel, end - first, tiles)
            valid = k.min(self.filters - panel * self.width, self.width) if self.filters % self.width else self.width
            for tile in k.loop(0, end - first):
                corner = self._corner(first + tile)
                for directly in k.cases(is_direct[tile]):
                    if directly:
                        convolve_directly(k, step.input, corner, step.direct_weights, panel, step.vectors, results)
                    else:
                        self._transform_output(tile, valid, results)
                self._finish(results, corner, panel)

    def _corner(self, tile: Index) -> list[Index]:
        """The coordinates of a tile's first output."""
        image, *places = self.k.unravel(tile, self.grid)
        axes = zip(places, self.tiles, self.windows, strict=True)
        return [image, *(at // w.dilation * (w.dilation * (t.outputs - 1)) + at for at, t, w in axes)]

    def _transform_input(self, tile: Index, piece: Index, corner: Sequence[Index], test: RangeTest) -> None:
        k, step = self.k, self.step
        starts = [part * t.taps for part, t in zip(k.unravel(piece, self.pieces), self.tiles, strict=True)]
        table = k.local(I64, self.points)
        for point, digits in enumerate(itertools.product(*(range(t.products) for t in self.tiles))):
            distances = [start + digit for start, digit in zip(starts, digits, strict=True)]
            table[point] = step.input.pixel(k, corner, distances).address
        for channel in k.loop(0, self.channels, self.lanes):
            mask = None if self.channels % self.lanes == 0 else k.first_lanes(self.channels - channel, self.lanes)
            sources = (k.pointer(table[point], step.input.x.dtype) + channel for point in range(self.points))
            pixels = [source.load(self.lanes, mask).cast(F32) for source in sources]
            test.observe(pixels, channel, mask)
            place = self.inputs + (tile * self.input_pitch + piece * self.channels + channel)
            for point, value in enumerate(self._along_each_axis(pixels, lambda t: t.transform_inputs)):
                (place + point * self.depth).store(value.cast(self.dtype))
        test.end_piece()

    def _multiply(self, panel: Index, count: Index, tiles: Index) -> None:
        k, arithmetic, vectors = self.k, self.arithmetic, self.step.vectors
        steps = -(-self.steps // arithmetic.group)
        size = steps * arithmetic.group * self.width
        for point in k.loop(0, self.points):
            weights = k.start(self.step.weights) + (panel * self.points + point) * size
            ahead = Lookahead(weights, weights + size, 4 * self.width, ceildiv(count, self.height))
            for row, height in row_tiles(k, count, self.height, tiles):
                tile = Tile(k, arithmetic, height, vectors)
                top = self.inputs + (row * self.input_pitch + point * self.depth)
                rows = [top + i * self.input_pitch for i in range(height)]
                tile.accumulate(steps, rows, arithmetic.group, streamed(arithmetic, weights, vectors), ahead)
                tile.store(self.sums + (row * self.sum_pitch + point * self.width), self.sum_pitch)

    def _transform_output(self, tile: Index, valid: Index, results: Pointer) -> None:
        k = self.k
        for column in k.loop(0, valid, self.lanes):
            place = self.sums + (tile * self.sum_pitch + column)
            sums = [(place + point * self.width).load(self.lanes) for point in range(self.points)]
            values = self._along_each_axis(sums, lambda t: t.transform_outputs)
            for position, value in enumerate(values):
                (results + (position * self.width + column)).store(value)

    def _finish(self, results: Pointer, corner: Sequence[Index], panel: Index) -> None:
        k, step = self.k, self.step
        for valid in panel_columns(k, panel, self.filters, self.width):
            for output in step.input.outputs(k, corner, step.shape):
                row = results + flat_position(output, self.outputs) * self.width
                place = [at + i * w.dilation for at, i, w in zip(corner[1:], output, self.windows, strict=True)]
                for start, mask in panel_vectors(k, valid, self.lanes):
                    value = (row + start).load(self.lanes)
                    finish(step.stores, [corner[0], *place, panel * self.width + start], value, mask)

    def _along_each_axis(
        self, values: Sequence[Value], transform: Callable[[CookToom], Callable[[Sequence[Value]], list[Value]]]
    ) -> Sequence[Value]:
        """Each round transforms the last axis and moves it to the front, so that they end in their old order."""
        for tile in reversed(self.tiles):
            lines = [transform(tile)(values[i : i + tile.products]) for i in range(0, len(values), tile.products)]
            values = [value for column in zip(*lines, strict=True) for value in column]
        return values
