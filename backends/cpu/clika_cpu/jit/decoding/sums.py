"""The running sums of one query, and the order in which they are added up.

Keys fall into pieces by their position. Each piece is summed by itself, and the pieces are merged from first to last.
So a query's result is the same, bit for bit, whichever other queries or threads work beside it.
"""

from __future__ import annotations

from collections.abc import Sequence

import attrs
import numpy as np

from clika_core.loops import Expr, Store
from clika_cpu.jit.codegen import functions, operations
from clika_cpu.jit.codegen.step_function import Point, StepFunction, finish
from clika_cpu.jit.codegen.values import F32, Index, Pointer, Value

PIECE_KEYS = 128
LOWEST = float(np.finfo(np.float32).min)


@attrs.frozen
class Sums:
    """A record has the weighted sum of the values, then a vector whose lanes add up to the weights, then their peak."""

    depth: int
    lanes: int
    nan_to_zero: bool
    #: The score of one more key, whose value is zero.
    sink: Expr | None

    @property
    def total_at(self) -> int:
        return self.depth + -self.depth % self.lanes

    @property
    def peak_at(self) -> int:
        return self.total_at + self.lanes

    @property
    def size(self) -> int:
        return self.peak_at + self.lanes

    def clear(self, k: StepFunction, record: Pointer) -> None:
        for at in k.loop(0, self.peak_at, self.lanes):
            (record + at).store(k.constant(0, F32, self.lanes))
        record[self.peak_at] = LOWEST

    def merge_weights(self, k: StepFunction, record: Pointer, peak: Value, total: Value) -> tuple[Value, Value]:
        """Take in a piece's weights. Gives the factors that `merge_values` needs for the record's sums and its own."""
        old = record[self.peak_at]
        record[self.peak_at] = new = k.max(old, peak)
        factors = functions.exp_of_negative(old - new), functions.exp_of_negative(peak - new)
        self.merge_values(k, record + self.total_at, total, factors)
        return self.guarded(k, factors[0]), self.guarded(k, factors[1])

    def merge_values(self, k: StepFunction, place: Pointer, sums: Value, factors: Sequence[Value]) -> None:
        place.store(k.fma(sums, factors[1], place.load(self.lanes) * factors[0]))

    def guarded(self, k: StepFunction, weight: Value) -> Value:
        """A row that is to be zeroed keeps its NaN in the total alone, since 0 * NaN among the values is still NaN."""
        return k.select(weight > 0.0, weight, 0.0) if self.nan_to_zero else weight

    def finish(
        self, k: StepFunction, record: Pointer, stores: Sequence[Store], batch: Index, query: Index, keys: Index
    ) -> None:
        total = operations.across("add", (record + self.total_at).load(self.lanes))
        if self.sink is not None:
            total = total + functions.exp(Point(k, [batch, query, 0], 2, 1).value(self.sink) - record[self.peak_at])
        factor = k.select(total > 0.0 if self.nan_to_zero else keys > 0, 1.0 / total, 0.0)
        for at, mask in k.vectors(0, self.depth, self.lanes):
            finish(stores, [batch, query, at], (record + at).load(self.lanes) * factor, mask)
