"""The product of low-bit weights and activations that were rounded to int8.

Each run of the depth gives an exact integer, which is scaled and added to a float32 sum, always in the same order. So a
row's result does not depend on the tile that it falls in.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

import attrs

from clika_core.loops import Shape, Store, View
from clika_cpu.jit.codegen import operations
from clika_cpu.jit.codegen.step_function import Step, StepFunction, ceildiv, finish
from clika_cpu.jit.codegen.values import F32, U8, U32, Index, Pointer, Value
from clika_cpu.jit.low_bit.byte_dots import choose_dot
from clika_cpu.jit.low_bit.byte_rows import LONGEST_RUN, RecordFormat
from clika_cpu.jit.low_bit.weights import BlockPanels, PanelReader
from clika_cpu.jit.steps.lookahead import CACHE_LINE
from clika_cpu.jit.steps.microkernel import panel_columns, panel_vectors
from clika_cpu.jit.steps.routing import Segments
from clika_cpu.jit.target import Target

TILE_ROWS = 4
#: The rows of one task. Their sums stay in the first-level cache.
BLOCK_ROWS = 64
#: The panels that a task reads side by side. One core gets more from memory in a few streams than in one.
STREAMS = 4
#: How far ahead of its use each stream is fetched, in bytes.
DISTANCE = 1024
#: A task of few rows reads at least this many bytes of weights, since each starts its streams anew.
TASK_BYTES = 256 << 10

#: For each vector of a panel, its codes at one step of four along the depth.
Codes = Callable[[int], Sequence[Value]]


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
        self.sums = k.scratch(F32, STREAMS * BLOCK_ROWS * self.width)
        self.unpacked = k.scratch(U32, self.steps * self.width)
        #: The serial of the first block of the matrix that this task uses.
        self.origin: Index = 0

    def emit(self) -> None:
        k, panels, segments = self.k, self.panels, self.step.segments
        rows, columns = k.dims(self.step.shape)
        panel_count, size = ceildiv(columns, self.width), columns * panels.depth * panels.bits // 8
        cycles = (rows + 3) * columns * panels.depth // (6 * self.lanes)
        pieces, threads = ceildiv(rows, BLOCK_ROWS) if segments is None else segments.count(k), k.threads_for(cycles)
        each = k.min(ceildiv(size * k.min(rows, BLOCK_ROWS), threads * TASK_BYTES), 16)
        piece, part = k.task([pieces, parts := k.min(threads * each, panel_count)], cycles)
        first = piece * BLOCK_ROWS
        count = k.min(rows - first, BLOCK_ROWS)
        if segments is not None:
            expert, first, count = segments.claim(k, piece)
            self.origin = expert * panel_count * panels.blocks
        begin, end = (panel_count * n // k.max(parts, 1) for n in (part, part + 1))
        rounds = ceildiv(end - begin, STREAMS)
        for turn in k.loop(0, rounds):
            self._round(first, count, begin + turn, end, rounds)

    def _round(self, first: Index, count: Index, begin: Index, end: Index, spacing: Index) -> None:
        """Multiply `count` rows by the panels from `begin` to `end` that lie `spacing` apart."""
        k, panels, run = self.k, self.panels, self.format.run
        streams = ceildiv(end - begin, spacing)

        def each_panel() -> Iterator[tuple[Index, Pointer]]:
            return ((begin + i * spacing, self.sums + i * count * self.width) for i in k.loop(0, streams))

        for start in k.loop(0, streams * count * self.width, self.width):
            (self.sums + start).store(k.constant(0, F32, self.width))
        for is_single in k.cases(k.value(count).equals(1)):
            for block in k.loop(0, panels.blocks):
                for part in k.loop(0, panels.block // run):
                    records = k.at(self.step.records, block * (panels.block // run) + part, first)
                    for panel, sums in each_panel():
                        serial = self.origin + panel * panels.blocks + block
                        words = self.reader.word_place(serial, part * (run // panels.per_word))
                        self._fetch_ahead(words, serial)
                        self._add_run(serial, words, records, sums, 1 if is_single else count)
        for panel, sums in each_panel():
            self._finish(panel, sums, first, count)

    def _fetch_ahead(self, words: Pointer, serial: Index) -> None:
        size = 4 * self.width * self.steps // self.fields
        for line in range(0, size, CACHE_LINE):
            (words.to(U8) + (DISTANCE + line)).prefetch()
        (self.reader.scale_place(serial).to(U8) + DISTANCE // 4).prefetch()

    def _add_run(self, serial: Index, words: Pointer, records: Pointer, sums: Pointer, count: Index) -> None:
        k, reader = self.k, self.reader
        scales, zeros = reader.scales(serial), reader.zeros(serial)

        def from_words(step: int) -> list[Value]:
            vectors = reader.vectors(words + step // self.fields * self.width)
            return [self.dot.codes(word, step % self.fields, self.panels.bits) for word in vectors]

        def from_scratch(step: int) -> list[Value]:
            return reader.vectors(self.unpacked + step * self.width)

        def add_tile(row: Index, height: int, codes: Codes) -> None:
            rows = [records + row * self.format.size + i * self.format.size for i in range(height)]
            self._add_tile(rows, codes, scales, zeros, sums + row * self.width)

        whole = count - count % TILE_ROWS
        for has_tiles in k.cases(whole > 0):
            if has_tiles:
                for step in range(self.steps):
                    for j, codes in enumerate(from_words(step)):
                        (self.unpacked + (step * self.width + j * self.lanes)).store(codes)
                for row in k.loop(0, whole, TILE_ROWS):
                    add_tile(row, TILE_ROWS, from_scratch)
        for row in k.loop(whole, count):
            add_tile(row, 1, from_words)

    def _add_tile(
        self,
        records: Sequence[Pointer],
        codes: Codes,
        scales: Sequence[Value],
        zeros: Sequence[Value] | None,
        sums: Pointer,
    ) -> None:
        k, dot, lanes = self.k, self.dot, self.lanes

        def offsets(record: Pointer) -> list[Value]:
            total = self.format.sum(record).load().spread(lanes)
            return [total] * len(scales) if zeros is None else [(zero - dot.shift) * total for zero in zeros]

        totals: list[list] = [[dot.begin(offset) for offset in offsets(record)] for record in records]
        for step in range(self.steps):
            vectors = codes(step)
            for line, record in zip(totals, records, strict=True):
                activations = dot.activations(record, step, lanes)
                line[:] = (dot.add(total, vector, activations) for total, vector in zip(line, vectors, strict=True))
        for i, (line, record) in enumerate(zip(totals, records, strict=True)):
            factor = self.format.scale(record).load()
            for j, (total, offset, scale) in enumerate(zip(line, offsets(record), scales, strict=True)):
                place = sums + (i * self.width + j * lanes)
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
