"""Attention whose two products are in int16, for `precision="tf32"`.

Each query, key and value is a record with a scale of its own, so a masked key has no effect, whatever it holds. A
value's scale goes into its softmax weight, before that is rounded too.
"""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from clika_core.loops import View
from clika_cpu.jit.arithmetic.integers import SHORTS
from clika_cpu.jit.codegen import functions, operations
from clika_cpu.jit.codegen.function import Variable
from clika_cpu.jit.codegen.step_function import StepFunction, ceildiv
from clika_cpu.jit.codegen.values import F32, I16, I32, U16, Index, Pointer, Value
from clika_cpu.jit.steps.attention import BLOCK_KEYS, AttentionEmitter, AttentionStep
from clika_cpu.jit.steps.microkernel import Tile, row_tiles, streamed
from clika_cpu.jit.steps.short_rows import ROUNDER, ROW_NORM, is_not_finite, scale_of
from clika_cpu.jit.steps.short_tile import ShortTile

#: No element of a value passes its norm, so a block's sums fit int32 if its weights add up to at most `WEIGHT_SUM`.
VALUE_NORM, WEIGHT_SUM = 16000, 130000
LEAST_WEIGHT_SCALE = 2e-38


@attrs.frozen
class ShortAttentionStep(AttentionStep):
    """The records are single runs. A few queries, and whatever is not finite, still read `q`, `k` and `v`."""

    q_records: View
    k_records: View
    v_records: View

    def emit(self, k: StepFunction) -> None:
        _Emitter(self, k).emit()


class _Emitter(AttentionEmitter):
    step: ShortAttentionStep

    def __init__(self, step: ShortAttentionStep, k: StepFunction) -> None:
        super().__init__(step, k, SHORTS)
        self.sources = step.q_records, step.k_records, step.v_records
        self.scale_bits = k.variable(k.constant(0, I32))
        self.weight_scales = k.local(F32, self.vectors * self.lanes)

    def _block(self, first: Index, count: Index, vectors: int) -> None:
        self.scale_bits.set(0)
        super()._block(first, count, vectors)

    def _note(self, scale: Value) -> Value:
        self.scale_bits.set(self.scale_bits.get() | scale.bits_as(I32))
        return scale

    def _turn_queries(self, first: Index, count: Index, vectors: int) -> None:
        """A record is turned word by word, so its scale comes to lie where a `ShortTile` expects a column's."""
        k, lanes, records = self.k, self.lanes, self.step.q_records
        for top in k.loop(0, vectors * lanes, lanes):
            rows = [k.at(records, self.batch, first + k.min(top + i, count - 1)).to(F32) for i in range(lanes)]
            for at, mask in self._along(self.depth // 2):
                for i, words in enumerate(operations.transposed([(row + at).load(lanes, mask) for row in rows])):
                    (self.turned_queries + ((at + i) * (vectors * lanes) + top)).store(words)
            for i, row in enumerate(rows):
                self.turned_queries[self.depth // 2 * vectors * lanes + top + i] = self._note(row[self.depth // 2])

    def _multiply_keys(self, start: Index, keys: Index, vectors: int) -> None:
        k, height, width = self.k, SHORTS.heights(self.k.target)[vectors], vectors * self.lanes
        columns = streamed(SHORTS, self.turned_queries.to(I16), vectors)
        for key in k.loop(0, keys, height):
            rows = [k.at(self.step.k_records, self.batch, start + k.min(key + i, keys - 1)) for i in range(height)]
            tile = ShortTile(k, rows, columns, vectors, self.depth)
            tile.multiply()
            tile.store(self.scores + key * width, width, adds=False)

    def _weigh(self, start: Index, keys: Index, peaks: Sequence[Value], totals: Sequence[Variable]) -> None:
        k, lanes, width = self.k, self.lanes, len(peaks) * self.lanes
        sums, largest = ([k.variable(k.constant(0, F32, lanes)) for _ in peaks] for _ in range(2))
        for key in k.loop(0, keys):
            self._note(scale_of(k.at(self.step.k_records, self.batch, start + key), self.depth))
            value_scale = self._note(scale_of(k.at(self.step.v_records, self.batch, start + key), self.value_depth))
            for j, peak in enumerate(peaks):
                place = self.scores + (key * width + j * lanes)
                weight = functions.exp_of_negative(place.load(lanes) - peak)
                totals[j].set(totals[j].get() + weight)
                place.store(scaled := self._guarded(weight) * value_scale)
                sums[j].set(sums[j].get() + scaled)
                largest[j].set(k.max(scaled, largest[j].get()))
        inverses = []
        for j in range(len(peaks)):
            scale = k.max(
                k.max(sums[j].get() * (1 / WEIGHT_SUM), largest[j].get() * (1 / ROW_NORM)), LEAST_WEIGHT_SCALE
            )
            (self.weight_scales + j * lanes).store(scale)
            (self.scores + (keys * width + j * lanes)).store(k.constant(0, F32, lanes))
            inverses.append(1.0 / scale)
        for key in k.loop(0, keys, 2):
            for j, inverse in enumerate(inverses):
                weights = ((self.scores + ((key + i) * width + j * lanes)).load(lanes) for i in range(2))
                even, odd = (k.fma(weight, inverse, ROUNDER).bits_as(I32) for weight in weights)
                (self.scores + (key // 2 * width + j * lanes)).to(I32).store(even & 0xFFFF | odd << 16)

    def _multiply_values(self, start: Index, keys: Index, fading: Sequence[Value]) -> None:
        k, lanes, vectors = self.k, self.lanes, len(fading)
        (pairs, pitch), columns = self._paired_values(start, keys), streamed(SHORTS, self.scores.to(I16), vectors)
        for row, height in row_tiles(k, self.value_depth, SHORTS.heights(k.target)[vectors]):
            tile = Tile(k, SHORTS, height, vectors)
            tile.accumulate(ceildiv(keys, 2), [pairs + (row + i) for i in range(height)], pitch, columns)
            for i, line in enumerate(tile.values()):
                for j, total in enumerate(line):
                    place = self.results + ((row + i) * vectors * lanes + j * lanes)
                    scale = (self.weight_scales + j * lanes).load(lanes)
                    place.store(k.fma(total.cast(F32), scale, place.load(lanes) * fading[j]))

    def _paired_values(self, start: Index, keys: Index) -> tuple[Pointer, int]:
        """A copy with two keys in each word, and its pitch. After an odd last key comes one with no weight."""
        k, lanes = self.k, self.lanes
        words, pitch = self.rounded.to(I32), self.value_depth + -self.value_depth % lanes
        assert BLOCK_KEYS % 2 == 0
        for key in k.loop(0, keys, 2):
            rows = [k.at(self.step.v_records, self.batch, start + n).to(U16) for n in (key, k.min(key + 1, keys - 1))]
            for at, mask in k.vectors(0, self.value_depth, lanes):
                even, odd = ((row + at).load(lanes, mask).cast(I32) for row in rows)
                (words + (key // 2 * pitch + at)).store(even | odd << 16)
        return words, pitch

    def _finish_block(self, first: Index, count: Index, width: int) -> None:
        for needs_floats in self.k.cases(is_not_finite(self.scale_bits.get())):
            if needs_floats:
                for query in self.k.loop(first, first + count):
                    self._single(query)
            else:
                super()._finish_block(first, count, width)
