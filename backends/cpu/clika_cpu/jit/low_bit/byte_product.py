"""The product of low-bit weights and activations that were rounded to int8.

Each run of the depth gives an exact integer, which is scaled and added to a float32 sum, always in the same order. So a
row's result does not depend on the tile that it falls in.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import attrs

from clika_core.loops import Shape, Store, View
from clika_cpu.jit.codegen import operations
from clika_cpu.jit.codegen.step_function import Step, StepFunction, ceildiv, finish
from clika_cpu.jit.codegen.values import F32, U32, Index, Pointer, Value
from clika_cpu.jit.low_bit.byte_dots import choose_dot
from clika_cpu.jit.low_bit.byte_rows import LONGEST_RUN, RecordFormat
from clika_cpu.jit.low_bit.weights import BlockPanels, PanelReader
from clika_cpu.jit.steps.microkernel import panel_columns, panel_vectors, row_tiles
from clika_cpu.jit.steps.routing import SEGMENT_ROWS, Segments
from clika_cpu.jit.steps.streams import Round, count_parts, fetch_ahead, rounds
from clika_cpu.jit.target import Target

TILE_ROWS = 4
#: The rows of one task. Their sums stay in the first-level cache.
BLOCK_ROWS = 64
#: The panels that a task reads side by side. Their scales are as many streams again.
STREAMS = 2


class _Weights(NamedTuple):
    """One run of one panel, with an item for each vector. `codes` takes a step of four along the depth."""

    codes: Callable[[int], Sequence[Value]]
    scales: Sequence[Value]
    zeros: Sequence[Value] | None


def record_format(panels: BlockPanels, target: Target) -> RecordFormat:
    """A record's sum takes the zero points out: as it is, or times each column's own."""
    zero_point = panels.middle - choose_dot(target, panels.bits).shift if panels.zeros is None else 1
    return RecordFormat(math.gcd(panels.block, LONGEST_RUN), panels.bits, -zero_point)


@attrs.frozen
class ByteProductStep(Step):
    """The shape is [rows, columns]. `records` has what a `ByteRowsStep` made of `a`."""

    shape: Shape
    stores: tuple[Store, ...]
    a: View
    records: View
    panels: BlockPanels
    segments: Segments | None

    @property
    def name(self) -> str:
        return f"matmul.{self.panels.bits}bit.int8"

    def emit(self, k: StepFunction) -> None:
        _Emitter(self, k).emit()


class _Emitter:
    def __init__(self, step: ByteProductStep, k: StepFunction) -> None:
        self.step, self.k, self.panels, self.lanes = step, k, step.panels, k.target.lanes
        self.reader, self.dot = PanelReader(k, step.panels), choose_dot(k.target, step.panels.bits)
        self.format, self.width = record_format(step.panels, k.target), self.reader.width
        self.steps, self.fields = self.format.run // 4, 8 // step.panels.bits
        self.sums = k.scratch(F32, STREAMS * max(BLOCK_ROWS, SEGMENT_ROWS) * self.width)
        self.unpacked = k.scratch(U32, self.steps * self.width)
        #: The serial of the first block of the matrix that this task uses.
        self.origin: Index = 0

    def emit(self) -> None:
        k, panels, segments = self.k, self.panels, self.step.segments
        rows, columns = k.dims(self.step.shape)
        panel_count, size = ceildiv(columns, self.width), columns * panels.depth * panels.bits // 8
        cycles = (rows + 3) * columns * panels.depth // (6 * self.lanes)
        pieces = ceildiv(rows, BLOCK_ROWS) if segments is None else segments.count(k)
        parts = count_parts(k, panel_count, size * k.min(rows, BLOCK_ROWS), cycles)
        piece, part = k.task([pieces, parts], cycles)
        first = piece * BLOCK_ROWS
        count = k.min(rows - first, BLOCK_ROWS)
        if segments is not None:
            expert, first, count = segments.claim(k, piece)
            self.origin = expert * panel_count * panels.blocks
        for turn in rounds(k, panel_count, part, parts, STREAMS):
            for is_single in k.cases(count < 2):
                if is_single:
                    self._single_row(first, turn.padded(STREAMS))
                else:
                    self._several_rows(first, count, turn)
            for stream in k.loop(0, turn.count):
                self._finish(turn.panel(stream), self.sums + stream * count * self.width, first, count)

    def _runs(self, first: Index) -> Iterator[tuple[Index, Index, Pointer]]:
        """Loop over the depth. Each run has a block, its first word in that block, and the first row's record."""
        k, panels, run = self.k, self.panels, self.format.run
        for block in k.loop(0, panels.blocks):
            for part in k.loop(0, panels.block // run):
                records = k.at(self.step.records, block * (panels.block // run) + part, first)
                yield block, part * (run // panels.per_word), records

    def _single_row(self, row: Index, panels: Sequence[Index]) -> None:
        """One tile spans all the panels, and its sums stay in registers."""
        k, count = self.k, len(panels) * self.width
        sums, starts = k.local(F32, count), range(0, count, self.lanes)
        for start in starts:
            (sums + start).store(k.constant(0, F32, self.lanes))
        origins = [self.origin + panel * self.panels.blocks for panel in panels]
        for block, word, record in self._runs(row):
            for origin in origins:
                self._fetch_ahead(origin + block, word)
            self._add_tile([record], [self._weights(origin + block, word) for origin in origins], sums)
        for start in starts:
            (self.sums + start).store((sums + start).load(self.lanes))

    def _several_rows(self, first: Index, count: Index, turn: Round) -> None:
        k = self.k
        for start in k.loop(0, turn.count * count * self.width, self.width):
            (self.sums + start).store(k.constant(0, F32, self.width))
        for block, word, records in self._runs(first):
            for stream in k.loop(0, turn.count):
                serial = self.origin + turn.panel(stream) * self.panels.blocks + block
                self._fetch_ahead(serial, word)
                self._add_run(records, count, serial, word, self.sums + stream * (count * self.width))

    def _add_run(self, records: Pointer, count: Index, serial: Index, word: Index, sums: Pointer) -> None:
        """Full tiles share the unpacked codes. The rows that are left unpack them in registers."""
        k, size, whole = self.k, self.format.size, count - count % TILE_ROWS

        def add_tile(row: Index, height: int, weights: _Weights) -> None:
            top = records + row * size
            self._add_tile([top + i * size for i in range(height)], [weights], sums + row * self.width)

        with k.when(whole > 0):
            unpacked = self._unpacked(self._weights(serial, word))
            for row in k.loop(0, whole, TILE_ROWS):
                add_tile(row, TILE_ROWS, unpacked)
        for row, height in row_tiles(k, count - whole, 2):
            add_tile(whole + row, height, self._weights(serial, word))

    def _fetch_ahead(self, serial: Index, word: Index) -> None:
        fetch_ahead(self.reader.word_place(serial, word), 4 * self.width * self.steps // self.fields)
        fetch_ahead(self.reader.scale_place(serial), self.width * self.panels.scales.dtype.itemsize, slower=4)

    def _weights(self, serial: Index, word: Index) -> _Weights:
        """A run of one panel, from that word of that block on."""
        reader, place = self.reader, self.reader.word_place(serial, word)
        words = functools.cache(lambda number: reader.vectors(place + number * self.width))

        def codes(step: int) -> list[Value]:
            return [self.dot.codes(word, step % self.fields, self.panels.bits) for word in words(step // self.fields)]

        return _Weights(codes, reader.scales(serial), reader.zeros(serial))

    def _unpacked(self, weights: _Weights) -> _Weights:
        """With a byte for each code, in scratch memory."""
        for step in range(self.steps):
            for j, codes in enumerate(weights.codes(step)):
                (self.unpacked + (step * self.width + j * self.lanes)).store(codes)
        return weights._replace(codes=lambda step: self.reader.vectors(self.unpacked + step * self.width))

    def _add_tile(self, records: Sequence[Pointer], panels: Sequence[_Weights], sums: Pointer) -> None:
        """Add one run to the sums of these rows and panels."""
        k, dot, lanes = self.k, self.dot, self.lanes
        scales = [scale for weights in panels for scale in weights.scales]
        zeros = [zero - dot.shift for weights in panels for zero in weights.zeros or ()]

        def offsets(record: Pointer) -> list[Value]:
            total = self.format.sum(record).load().spread(lanes)
            return [zero * total for zero in zeros] or [total] * len(scales)

        totals: list[list] = [[dot.begin(offset) for offset in offsets(record)] for record in records]
        for step in range(self.steps):
            vectors = [vector for weights in panels for vector in weights.codes(step)]
            for line, record in zip(totals, records, strict=True):
                activations = dot.activations(record, step, lanes)
                line[:] = (dot.add(total, vector, activations) for total, vector in zip(line, vectors, strict=True))
        for i, (line, record) in enumerate(zip(totals, records, strict=True)):
            factor = self.format.scale(record).load()
            for j, (total, offset, scale) in enumerate(zip(line, offsets(record), scales, strict=True)):
                place = sums + (i * len(scales) + j) * lanes
                place.store(k.fma(dot.end(total, offset).cast(F32), scale * factor, place.load(lanes)))

    def _finish(self, panel: Index, sums: Pointer, first: Index, count: Index) -> None:
        k, lanes = self.k, self.lanes
        poison = k.variable(k.constant(0, F32, self.width))
        for row in k.loop(0, count):
            poison.set(poison.get() + (sums + row * self.width).load(self.width) * 0.0)
        with k.when(operations.across("add", poison.get()).differs(0.0)):
            for row in k.loop(0, count):
                self._redo_in_floats(panel, first + row, sums + row * self.width)
        for valid in panel_columns(k, panel, k.dim(self.step.shape[1]), self.width):
            for row in k.loop(0, count):
                for start, mask in panel_vectors(k, valid, lanes):
                    result = (sums + (row * self.width + start)).load(lanes)
                    finish(self.step.stores, [first + row, panel * self.width + start], result, mask)

    def _redo_in_floats(self, panel: Index, row: Index, sums: Pointer) -> None:
        """Replace the sums that are not finite: int8 cannot tell an infinity's sign, nor where float32 has room."""
        k, reader, panels = self.k, self.reader, self.panels
        rounded = reader.vectors(sums)
        with k.when(operations.across("add", sums.load(self.width) * 0.0).differs(0.0)):
            totals = [k.variable(k.constant(0, F32, self.lanes)) for _ in rounded]
            for depth in k.loop(0, panels.depth):
                serial = self.origin + panel * panels.blocks + depth // panels.block
                x = k.at(self.step.a, row, depth).load()
                words = reader.vectors(reader.word_place(serial, depth % panels.block // panels.per_word))
                levels = reader.levels(words, reader.zeros(serial), depth % panels.per_word)
                for total, level, scale in zip(totals, levels, reader.scales(serial), strict=True):
                    total.set(k.fma(level * scale, x, total.get()))
            for j, (old, new) in enumerate(zip(rounded, totals, strict=True)):
                (sums + j * self.lanes).store(k.select(k.intrinsic("fabs", old) < math.inf, old, new.get()))
