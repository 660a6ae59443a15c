"""The heart of NonMaxSuppression: for each class, the best boxes that overlap no better one."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import ClassVar

import attrs

from clika_core.backend import KernelSet
from clika_core.loops import Builder, LoopKernel, Tensor, View
from clika_cpu.jit.codegen import operations
from clika_cpu.jit.codegen.step_function import Step, StepFunction
from clika_cpu.jit.codegen.values import BOOL, F32, I64, U8, Index, Pointer, Value
from clika_cpu.jit.steps.heap import POSITION_BITS, Heap, key_of, rank_of

#: A kept box has its low corner, its high corner and its area.
FIELDS = 5


lowering = KernelSet(domain="clika", family="kernel")


@lowering("Suppress")
def suppress(b: Builder, boxes: Tensor, scores: Tensor, limit: Tensor, thresholds: Tensor, *, centred: bool) -> Tensor:
    operands = (b.operand(x, plain=range(x.rank), contiguous=-1) for x in (boxes, scores, limit, thresholds))
    return b.accumulate(Suppression, b.shape, I64, views=tuple(operands), centred=centred)


@attrs.define(eq=False, kw_only=True)
class Suppression(LoopKernel):
    """[batch, classes, 1 + the most boxes]: how many are kept, then those. The thresholds are of overlap and score."""

    takes_epilogue: ClassVar[bool] = False
    views: tuple[View, View, View, View]
    centred: bool

    def operands(self) -> list[View]:
        return [*self.views]

    def step(self) -> Step:
        batch, classes, count = self.views[1].shape
        work = View.new(I64, (batch, classes, count)), View.new(F32, (batch, classes, FIELDS, self.shape[2]))
        return SuppressionStep(*self.views, self.stores[0].target, *work, self.centred)


@attrs.frozen
class SuppressionStep(Step):
    boxes: View
    scores: View
    limit: View
    thresholds: View
    kept: View
    candidates: View
    kept_fields: View
    centred: bool

    @property
    def name(self) -> str:
        return "suppress"

    def emit(self, k: StepFunction) -> None:
        batch, classes, count = k.dims(self.scores.shape)
        for entry, label in k.units([batch, classes], batch * classes * count):
            keys, result = k.at(self.candidates, entry, label), k.at(self.kept, entry, label)
            left, kept, heap = k.variable(self._collect(k, entry, label, keys)), k.variable(0), Heap(k, keys)
            heap.arrange(left.get())
            with k.repeat() as leave_if:
                leave_if((left.get() <= 0) | (kept.get() >= k.start(self.limit).load()))
                k.give_up_if_stopped()
                box = ~heap.pop(left.get()) & POSITION_BITS
                left.set(left.get() - 1)
                fields = self._fields(k, k.at(self.boxes, entry, box))
                columns = [k.at(self.kept_fields, entry, label, i) for i in range(FIELDS)]
                with k.when(~self._overlaps_one(k, fields, columns, kept.get())):
                    for column, field in zip(columns, fields, strict=True):
                        column[kept.get()] = field
                    kept.set(kept.get() + 1)
                    result[kept.get()] = box
            result[0] = kept.get()

    def _collect(self, k: StepFunction, entry: Index, label: Index, keys: Pointer) -> Value:
        """The boxes that score high enough, with the largest key for the best. A NaN threshold lets all numbers in."""
        count, lanes, least = k.dim(self.scores.shape[2]), k.target.lanes, k.start(self.thresholds)[1]
        scores, found = k.at(self.scores, entry, label), k.variable(0)

        def is_eligible(score: Value) -> Value:
            return ~(score <= least) & score.equals(score)

        for start, mask in k.vectors(0, count, lanes):
            with k.when(_any(is_eligible((scores + start).load(lanes, mask)))):
                for at in k.loop(start, k.min(start + lanes, count)):
                    keys[found.get()] = ~key_of(rank_of(scores[at], largest_first=True), at)
                    found.set(found.get() + is_eligible(scores[at]).cast(I64))
        return found.get()

    def _fields(self, k: StepFunction, box: Pointer) -> list[Value]:
        pairs = [(box[axis], box[axis + 2]) for axis in range(2)]
        low = [a - b * 0.5 if self.centred else operations.apply("min", a, b) for a, b in pairs]
        high = [a + b * 0.5 if self.centred else operations.apply("max", a, b) for a, b in pairs]
        return [*low, *high, (high[0] - low[0]) * (high[1] - low[1])]

    def _overlaps_one(self, k: StepFunction, own: Sequence[Value], columns: Sequence[Pointer], count: Value) -> Value:
        lanes, start, overlaps = k.target.lanes, k.variable(0), k.variable(k.constant(False, BOOL))
        with k.repeat() as leave_if:
            leave_if(overlaps.get() | (start.get() >= count))
            mask = k.first_lanes(count - start.get(), lanes)
            assert mask is not None
            other = [(column + start.get()).load(lanes, mask) for column in columns]
            sides = (k.max(k.min(other[i + 2], own[i + 2]) - k.max(other[i], own[i]), 0.0) for i in range(2))
            shared = functools.reduce(Value.__mul__, sides)
            overlaps.set(_any(mask & (shared / (other[4] + own[4] - shared) > k.start(self.thresholds)[0])))
            start.set(start.get() + lanes)
        return overlaps.get()


def _any(flags: Value) -> Value:
    return operations.across("or", flags.cast(U8)).cast(BOOL)
