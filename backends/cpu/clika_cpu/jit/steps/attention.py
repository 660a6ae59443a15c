"""Attention in tiles, so that the scores never leave the cache.

Vectors run across the queries. Keys and values are then read in place, one number at a time, and the softmax
needs no step across lanes. A few queries, as in decoding, get dot products along the depth instead.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import attrs
import numpy as np

from clika_core.loops import Expr, Shape, Store, View, accumulator, dims
from clika_cpu.jit.arithmetic.family import Arithmetic
from clika_cpu.jit.arithmetic.floats import as_words, float_arithmetic
from clika_cpu.jit.codegen import functions, operations
from clika_cpu.jit.codegen.function import Variable
from clika_cpu.jit.codegen.step_function import Point, Step, StepFunction, ceildiv, finish
from clika_cpu.jit.codegen.values import BF16, F32, Index, Pointer, Value
from clika_cpu.jit.steps.lookahead import fetch_for_epilogue, fetch_row
from clika_cpu.jit.steps.microkernel import Tile, row_tiles, streamed

# A block of scores shares the first-level cache with the queries and the running results.
BLOCK_KEYS = 96
FEW_QUERIES = 3
FEW_BLOCK_KEYS = 256
_LOWEST = float(np.finfo(np.float32).min)


@attrs.frozen
class AttentionStep(Step):
    """`q`, `k` and `v` are contiguous along the depth, and the masks in `turned_score` along the queries."""

    shape: Shape
    stores: tuple[Store, ...]
    q: View
    k: View
    v: View
    score: Expr
    turned_score: Expr
    nan_to_zero: bool
    #: What the operands of both products are rounded to. The scores and the softmax stay in float32.
    products: np.dtype

    @property
    def name(self) -> str:
        return "attention" if self.products == F32 else f"attention.{self.products}"

    def emit(self, k: StepFunction) -> None:
        AttentionEmitter(self, k, float_arithmetic(self.products, self.products)).emit()


class AttentionEmitter:
    def __init__(self, step: AttentionStep, k: StepFunction, arithmetic: Arithmetic) -> None:
        self.step, self.k, self.lanes, self.arithmetic = step, k, k.target.lanes, arithmetic
        self.group, heights = self.arithmetic.group, self.arithmetic.heights(k.target)
        self.vectors = next(iter(heights))
        #: The queries, keys and values that the products read.
        self.sources = step.q, step.k, step.v
        self.queries, self.keys = k.dim(step.shape[1]), k.dim(step.k.shape[1])
        depth, value_depth = dims.static(step.k.shape[2]), dims.static(step.v.shape[2])
        self.depth, self.value_depth = depth, value_depth
        width = self.vectors * self.lanes
        self.turned_queries = k.scratch(F32, (depth + self.lanes) * width)
        # The last tile of a block is stored whole.
        overhang = max(heights.values())
        self.scores = k.scratch(F32, max((BLOCK_KEYS + overhang) * width, FEW_BLOCK_KEYS))
        self.results = k.scratch(F32, (value_depth + self.lanes) * width)
        # A block's keys, and then its values, for products in 16 bits.
        self.rounded = k.scratch(BF16, BLOCK_KEYS * _whole(max(depth, value_depth), self.lanes))

    def emit(self) -> None:
        k, lanes, width, batches = self.k, self.lanes, self.vectors * self.lanes, self.k.dim(self.step.shape[0])
        cycles = batches * (self.queries + 3) * (self.keys + 8) * (self.depth + self.value_depth) // (2 * lanes)
        self.batch, block = k.task([batches, ceildiv(self.queries, width)], cycles)
        first = block * width
        count = k.min(self.queries - first, width)
        static = self.queries if isinstance(self.queries, int) else None
        wide = width - lanes
        always_wide = static is not None and (static % width == 0 or static % width > wide)
        for is_wide in k.cases(always_wide or ((static is None or static > wide) and count > wide)):
            if is_wide:
                self._block(first, count, self.vectors)
                continue
            for start in k.loop(0, count, lanes):
                left = k.min(count - start, lanes)
                for is_few in k.cases((static is None or 0 < static % lanes <= FEW_QUERIES) and left <= FEW_QUERIES):
                    if not is_few:
                        self._block(first + start, left, 1)
                        continue
                    for query in k.loop(0, left):
                        self._single(first + start + query)

    def _block(self, first: Index, count: Index, vectors: int) -> None:
        k, lanes, width = self.k, self.lanes, vectors * self.lanes
        masks = [k.first_lanes(count - j * lanes, lanes) if j == vectors - 1 else None for j in range(vectors)]
        self._turn_queries(first, count, vectors)
        for at in k.loop(0, _whole(self.value_depth, lanes) * width, lanes):
            (self.results + at).store(k.constant(0, F32, lanes))
        peaks, totals = ([k.variable(k.constant(n, F32, lanes)) for _ in masks] for n in (_LOWEST, 0))
        for start in k.loop(0, self.keys, BLOCK_KEYS):
            keys = k.min(self.keys - start, BLOCK_KEYS)
            self._multiply_keys(start, keys, vectors)
            before = [peak.get() for peak in peaks]
            for key in k.loop(0, keys):
                self._fetch_ahead(first, start + key, width)
                for j, (peak, mask) in enumerate(zip(peaks, masks, strict=True)):
                    place = self.scores + (key * width + j * lanes)
                    known = {accumulator(F32): place.load(lanes)}
                    point = Point(k, [self.batch, first + j * lanes, start + key], 1, lanes, mask, known)
                    place.store(score := point.value(self.step.turned_score).spread(lanes))
                    peak.set(k.max(peak.get(), score))
            fading = [functions.exp_of_negative(old - peak.get()) for old, peak in zip(before, peaks, strict=True)]
            for total, factor in zip(totals, fading, strict=True):
                total.set(total.get() * factor)
            self._weigh(start, keys, [peak.get() for peak in peaks], totals)
            self._multiply_values(start, keys, [self._guarded(factor) for factor in fading])
        for j, total in enumerate(totals):
            (self.scores + j * lanes).store(total.get())
        self._finish_block(first, count, width)

    def _fetch_ahead(self, first: Index, key: Index, width: int) -> None:
        """A head's rows are short and lie far apart, so the processor does not foresee them."""
        k, (queries, *keys_and_values) = self.k, self.sources
        later = key + k.min(self.keys, BLOCK_KEYS)
        is_past = later >= self.keys
        for view in keys_and_values:
            place = k.select(is_past, self.batch + 1, self.batch), k.select(is_past, later - self.keys, later)
            fetch_row(k, view, place, dims.static(view.shape[2]))
        with k.when(key < width):
            fetch_row(k, queries, [self.batch + 1, first + key], dims.static(queries.shape[2]))
            fetch_for_epilogue(k, self.step.stores, [self.batch, first + key, 0], self.value_depth)

    def _turn_queries(self, first: Index, count: Index, vectors: int) -> None:
        k, lanes, group = self.k, self.lanes, self.group
        for top in k.loop(0, vectors * lanes, lanes):
            rows = [k.at(self.step.q, self.batch, first + k.min(top + i, count - 1)) for i in range(lanes)]
            for at, mask in self._along(self.depth):
                columns = operations.transposed([(row + at).load(lanes, mask) for row in rows])
                for i in range(0, lanes, group):
                    place = self.turned_queries + ((at + i) // group * (vectors * lanes) + top)
                    place.store(as_words(columns[i : i + group]))

    def _multiply_keys(self, start: Index, keys: Index, vectors: int) -> None:
        k, height, width = self.k, self.arithmetic.heights(self.k.target)[vectors], vectors * self.lanes

        def line(key: Index) -> Pointer:
            return k.at(self.step.k, self.batch, start + key)

        def rounded_line(key: Index) -> Pointer:
            return self.rounded + key * _whole(self.depth, self.lanes)

        for key in k.loop(0, keys) if self.group > 1 else ():
            for at, mask in self._along(self.depth):
                (rounded_line(key) + at).store((line(key) + at).load(self.lanes, mask).cast(BF16))
        for key in k.loop(0, keys, height):
            tile = Tile(k, self.arithmetic, height, vectors)
            rows = [(rounded_line if self.group > 1 else line)(k.min(key + i, keys - 1)) for i in range(height)]
            columns = streamed(self.arithmetic, self.turned_queries.to(self.arithmetic.right), vectors)
            tile.accumulate(ceildiv(self.depth, self.group), rows, self.group, columns)
            tile.store(self.scores + key * width, width)

    def _weigh(self, start: Index, keys: Index, peaks: Sequence[Value], totals: Sequence[Variable]) -> None:
        """Turn the scores into weights, in place."""
        k, lanes, width = self.k, self.lanes, len(peaks) * self.lanes
        for j in range(len(peaks)) if self.group > 1 else ():
            (self.scores + (keys * width + j * lanes)).store(k.constant(-np.inf, F32, lanes))
        for key in k.loop(0, keys, self.group):
            for j, (peak, total) in enumerate(zip(peaks, totals, strict=True)):
                scores = ((self.scores + ((key + i) * width + j * lanes)).load(lanes) for i in range(self.group))
                weights = [functions.exp_of_negative(score - peak) for score in scores]
                (self.scores + (key // self.group * width + j * lanes)).store(as_words([*map(self._guarded, weights)]))
                total.set(sum(weights, total.get()))

    def _multiply_values(self, start: Index, keys: Index, fading: Sequence[Value]) -> None:
        k, v, vectors = self.k, self.step.v, len(fading)
        values, stride = k.at(v, self.batch, start), k.dim(v.strides.axes[1][0].stride if v.strides.axes[1] else 0)
        if self.group > 1:
            values, stride = self._pair_values(values, stride, keys)
        columns = streamed(self.arithmetic, self.scores.to(self.arithmetic.right), vectors)
        for row, height in row_tiles(k, self.value_depth, self.arithmetic.heights(k.target)[vectors]):
            tile, results = Tile(k, self.arithmetic, height, vectors), self.results + row * (vectors * self.lanes)
            tile.load(results, vectors * self.lanes, fading)
            tile.accumulate(ceildiv(keys, self.group), [values + (row + i) for i in range(height)], stride, columns)
            tile.store(results, vectors * self.lanes)

    def _pair_values(self, values: Pointer, stride: Index, keys: Index) -> tuple[Pointer, Index]:
        """A copy with two keys in each word, and its stride."""
        k, words, pitch = self.k, self.rounded.to(F32), _whole(self.value_depth, self.lanes)
        for key in k.loop(0, keys, 2):
            for at, mask in self._along(self.value_depth):
                even, odd = (
                    (values + (n * stride + at)).load(self.lanes, mask) for n in (key, k.min(key + 1, keys - 1))
                )
                (words + (key // 2 * pitch + at)).store(as_words([even, k.select(key + 1 < keys, odd, 0.0)]))
        return words, pitch

    def _along(self, depth: int) -> Iterator[tuple[Index, Value | None]]:
        for at in self.k.loop(0, depth, self.lanes):
            yield at, None if depth % self.lanes == 0 else self.k.first_lanes(depth - at, self.lanes)

    def _finish_block(self, first: Index, count: Index, width: int) -> None:
        k, lanes = self.k, self.lanes
        square = k.local(F32, lanes * lanes)
        for top in k.loop(0, count, lanes):
            total = (self.scores + top).load(lanes)
            for at, mask in self._along(self.value_depth):
                columns = [(self.results + ((at + i) * width + top)).load(lanes) for i in range(lanes)]
                for i, vector in enumerate(operations.transposed([self._normalized(c, total) for c in columns])):
                    (square + i * lanes).store(vector)
                for row in k.loop(0, k.min(count - top, lanes)):
                    finish(
                        self.step.stores, [self.batch, first + top + row, at], (square + row * lanes).load(lanes), mask
                    )

    def _guarded(self, weight: Value) -> Value:
        """A row that is to be zeroed keeps its NaN in the total alone, since 0 * NaN among the values is still NaN."""
        return self.k.select(weight > 0.0, weight, 0.0) if self.step.nan_to_zero else weight

    def _normalized(self, result: Value, total: Value) -> Value:
        """The total is 0 if every score is minus infinity, and NaN if any is NaN or plus infinity."""
        return result * self.k.select(total > 0.0 if self.step.nan_to_zero else self.keys > 0, 1.0 / total, 0.0)

    def _single(self, query: Index) -> None:
        k, step, lanes = self.k, self.step, self.lanes
        depths = [(at, k.first_lanes(self.depth - at, lanes)) for at in range(0, self.depth, lanes)]
        outputs = [(at, k.first_lanes(self.value_depth - at, lanes)) for at in range(0, self.value_depth, lanes)]
        parts = [(k.at(step.q, self.batch, query) + at).load(lanes, mask) for at, mask in depths]
        zero = k.constant(0, F32, lanes)
        results, total, peak = (
            [k.variable(zero) for _ in outputs],
            k.variable(zero),
            k.variable(k.constant(_LOWEST, F32)),
        )
        for start in k.loop(0, self.keys, FEW_BLOCK_KEYS):
            keys = k.min(self.keys - start, FEW_BLOCK_KEYS)
            for key in k.loop(0, keys):
                row, dot = k.at(step.k, self.batch, start + key), zero
                for part, (at, mask) in zip(parts, depths, strict=True):
                    dot = k.fma(part, (row + at).load(lanes, mask), dot)
                self.scores[key] = operations.across("add", dot)
            before = peak.get()
            peaks = k.variable(before.spread(lanes))
            for key in k.loop(0, keys, lanes):
                mask = k.first_lanes(k.value(keys - key), lanes)
                known = {accumulator(F32): (self.scores + key).load(lanes, mask)}
                score = Point(k, [self.batch, query, start + key], 2, lanes, mask, known).value(step.score)
                assert mask is not None
                (self.scores + key).store(score := k.select(mask, score, -np.inf))
                peaks.set(k.max(peaks.get(), score))
            peak.set(operations.across("max", peaks.get()))
            fading = functions.exp_of_negative(before - peak.get())
            total.set(total.get() * fading)
            for result in results:
                result.set(result.get() * self._guarded(fading))
            for key in k.loop(0, keys, lanes):
                weight = functions.exp_of_negative((self.scores + key).load(lanes) - peak.get())
                (self.scores + key).store(self._guarded(weight))
                total.set(total.get() + weight)
            for key in k.loop(0, keys):
                row = k.at(step.v, self.batch, start + key)
                for result, (at, mask) in zip(results, outputs, strict=True):
                    result.set(k.fma(self.scores[key], (row + at).load(lanes, mask), result.get()))
        whole = operations.across("add", total.get())
        for result, (at, mask) in zip(results, outputs, strict=True):
            finish(step.stores, [self.batch, query, at], self._normalized(result.get(), whole), mask)


def _whole(count: int, lanes: int) -> int:
    return count + -count % lanes
