"""The product of low-bit weights and float32 activations.

Each block is summed by itself, then scaled and added to the total, however many rows there are.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator, Sequence

import attrs
import numpy as np

from clika_core.loops import Shape, Store, View
from clika_cpu.jit.arithmetic.floats import FLOATS, as_words, float_arithmetic
from clika_cpu.jit.codegen.step_function import Step, StepFunction, ceildiv, finish
from clika_cpu.jit.codegen.values import BF16, F32, Index, Pointer, Value
from clika_cpu.jit.low_bit.weights import BlockPanels, PanelReader
from clika_cpu.jit.steps.microkernel import Tile, panel_columns, panel_vectors, row_tiles, streamed
from clika_cpu.jit.steps.routing import Segments
from clika_cpu.jit.steps.streams import fetch_ahead

# Up to this many rows decode the weights as they multiply. More rows share a decoded piece in scratch memory.
FEW_ROWS = 4
PIECE_DEPTH = 512
BLOCK_ROWS = 240


@attrs.frozen
class FloatProductStep(Step):
    """The shape is [rows, columns]."""

    shape: Shape
    stores: tuple[Store, ...]
    a: View
    panels: BlockPanels
    segments: Segments | None
    #: What the operands are rounded to, where many rows share the decoded weights.
    products: np.dtype

    @property
    def name(self) -> str:
        return f"matmul.{self.panels.bits}bit"

    def emit(self, k: StepFunction) -> None:
        _Emitter(self, k).emit()


class _Emitter:
    def __init__(self, step: FloatProductStep, k: StepFunction) -> None:
        self.step, self.k, self.panels, self.lanes = step, k, step.panels, k.target.lanes
        self.reader = PanelReader(k, step.panels)
        self.width = self.reader.width
        self.sums = k.scratch(F32, BLOCK_ROWS * self.width)

    def emit(self) -> None:
        k, step = self.k, self.step
        rows, columns = k.dims(step.shape)
        panels = ceildiv(columns, self.width)
        cycles = (rows + 1) * columns * (self.panels.depth // self.lanes)
        if step.segments is None:
            pieces = k.max(ceildiv(rows, BLOCK_ROWS), k.min(ceildiv(k.threads_for(cycles), panels), rows // 16))
            piece, panel = k.task([pieces, panels], cycles)
            first, end = (rows * n // k.max(pieces, 1) for n in (piece, piece + 1))
            serial, count = panel * self.panels.blocks, end - first
        else:
            segment, panel = k.task([step.segments.count(k), panels], cycles)
            expert, first, count = step.segments.claim(k, segment)
            serial = (expert * panels + panel) * self.panels.blocks
        for start in k.loop(0, count * self.width, self.width):
            (self.sums + start).store(k.constant(0, F32, self.width))
        for are_few in k.cases(count <= FEW_ROWS):
            (self._decode_in_place if are_few else self._decode_ahead)(serial, first, count)
        for valid in panel_columns(k, panel, columns, self.width):
            for row in k.loop(0, count):
                for start, mask in panel_vectors(k, valid, self.lanes):
                    sums = (self.sums + (row * self.width + start)).load(self.lanes)
                    finish(step.stores, [first + row, panel * self.width + start], sums, mask)

    def _decode_in_place(self, serial: Index, first: Index, count: Index) -> None:
        k, panels = self.k, self.panels
        for row, height in row_tiles(k, count, 2):
            for block in k.loop(0, panels.blocks):
                tile = Tile(k, FLOATS, height, panels.vectors)
                for depth, levels in self._levels(serial + block):
                    rows = [k.at(self.step.a, first + row + i, block * panels.block + depth) for i in range(height)]
                    tile.add(0, len(levels), rows, 1, functools.partial(operator.getitem, levels))
                tile.add_scaled_to(self.sums + row * self.width, self.width, self.reader.scales(serial + block))

    def _decode_ahead(self, serial: Index, first: Index, count: Index) -> None:
        k, panels, products = self.k, self.panels, self.step.products
        arithmetic, together = float_arithmetic(products, products), max(PIECE_DEPTH // panels.block, 1)
        group, tall = arithmetic.group, arithmetic.heights(k.target)[panels.vectors]
        block_words = panels.block // group * self.width
        decoded, rounded = k.scratch(F32, together * block_words), k.scratch(BF16, tall * panels.block)
        for begin in k.loop(0, panels.blocks, together):
            end = k.min(begin + together, panels.blocks)
            for block in k.loop(begin, end):
                self._decode(serial + block, decoded + (block - begin) * block_words, group)
            for row, height in row_tiles(k, count, tall):
                for block in k.loop(begin, end):
                    rows = [k.at(self.step.a, first + row + i, block * panels.block) for i in range(height)]
                    if group > 1:
                        rows = self._rounded(rows, rounded)
                    tile, levels = Tile(k, arithmetic, height, panels.vectors), decoded + (block - begin) * block_words
                    columns = streamed(arithmetic, levels.to(products), panels.vectors)
                    tile.accumulate(panels.block // group, rows, group, columns)
                    tile.add_scaled_to(self.sums + row * self.width, self.width, self.reader.scales(serial + block))

    def _rounded(self, rows: Sequence[Pointer], room: Pointer) -> list[Pointer]:
        """Copies of one block of each row, in bfloat16."""
        copies = [room + i * self.panels.block for i in range(len(rows))]
        for at in self.k.loop(0, self.panels.block, self.lanes):
            for source, copy in zip(rows, copies, strict=True):
                (copy + at).store((source + at).load(self.lanes).cast(BF16))
        return copies

    def _decode(self, serial: Index, room: Pointer, group: int) -> None:
        for depth, levels in self._levels(serial):
            for i in range(0, len(levels), group):
                place = room + (depth + i) // group * self.width
                for j, neighbours in enumerate(zip(*levels[i : i + group], strict=True)):
                    (place + j * self.lanes).store(as_words(neighbours))

    def _levels(self, serial: Index) -> Iterator[tuple[Index, Sequence[Sequence[Value]]]]:
        """Loop over a block's words, giving the depth of each in the block, and its weights less their zero points."""
        k, reader, per_word = self.k, self.reader, self.panels.per_word
        zeros = reader.zeros(serial)
        for word in k.loop(0, reader.words_per_block):
            place = reader.word_place(serial, word)
            fetch_ahead(place, 4 * self.width)
            words = reader.vectors(place)
            yield word * per_word, [reader.levels(words, zeros, position) for position in range(per_word)]
