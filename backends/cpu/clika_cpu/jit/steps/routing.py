"""Chooses each token's experts, and sorts the choices by expert, so that each expert's rows lie together."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import attrs

from clika_core.loops import Builder, Dim, LoopKernel, Strides, Tensor, View, dims
from clika_cpu.jit.codegen.step_function import Step, StepFunction
from clika_cpu.jit.codegen.values import F32, I32, I64, Index, Value

#: An expert's rows are cut into segments of at most this many, which the threads share.
SEGMENT_ROWS = 60
#: So that a count for each fits in scratch memory.
MAX_EXPERTS = 1 << 16


@attrs.frozen
class Segments:
    """Makes a product grouped: its matrix has the columns of `experts` matrices, and each run of rows uses one of them.

    Each row of `table` is an expert, its first row and a number of rows. That number is 0 in the rows left over.
    """

    table: View
    experts: int

    def count(self, k: StepFunction) -> Index:
        return k.dim(self.table.shape[0])

    def claim(self, k: StepFunction, segment: Index) -> tuple[Value, Value, Value]:
        """A row of the table. The task ends here if the segment is empty."""
        expert, first, count = (k.at(self.table, segment, field).load() for field in range(3))
        with k.when(count.equals(0)):
            k.give(0)
        return expert, first, count


class Routes(NamedTuple):
    """A slot is one choice of one token. Slots are ordered by expert, and then by token."""

    #: [tokens, choices], with the best choice first.
    experts: View
    slots: View
    #: [slots]
    slot_tokens: View
    slot_experts: View
    #: The table of `Segments`.
    segments: View


def route(b: Builder, logits: Tensor, choices: int) -> Routes:
    tokens, experts = logits.shape
    slots = tokens * choices
    segments = dims.minimum(slots, experts + slots // SEGMENT_ROWS)
    shapes: Sequence[Sequence[Dim]] = (tokens, choices), (tokens, choices), (slots,), (slots,), (segments, 3)
    sizes = [dims.product(shape) for shape in shapes]
    fields = {"logits": b.operand(logits, plain=[1]), "shapes": shapes}
    b.accumulate(Routing, (sum(sizes),), I64, **fields)
    kernel = b.kernels[-1]
    assert isinstance(kernel, Routing)
    return kernel.routes()


@attrs.define(eq=False, kw_only=True)
class Routing(LoopKernel):
    """It stores the parts of `Routes`, which have these `shapes`, one after another."""

    takes_epilogue: ClassVar[bool] = False
    logits: View
    shapes: Sequence[Sequence[Dim]]

    def operands(self) -> list[View]:
        return [self.logits]

    def routes(self) -> Routes:
        parts, start = [], self.stores[0].target.strides.offset
        for shape in self.shapes:
            parts.append(self.stores[0].target.through(Strides(Strides.dense(shape).axes, start)))
            start = start + dims.product(shape)
        return Routes(*parts)

    def step(self) -> Step:
        return RoutingStep(self.logits, self.routes())


@attrs.frozen
class RoutingStep(Step):
    logits: View
    routes: Routes

    @property
    def name(self) -> str:
        return "routing"

    def emit(self, k: StepFunction) -> None:
        routes, experts = self.routes, dims.static(self.logits.shape[1])
        tokens, choices = k.dims(routes.experts.shape)
        k.task([1], 0)
        counts = k.scratch(I64, experts)
        for expert in k.loop(0, experts):
            counts[expert] = 0
        for token in k.loop(0, tokens):
            bound = k.variable(2**63 - 1)
            for choice in k.loop(0, choices):
                bound.set(self._best_key_below(k, token, bound.get()))
                chosen = bound.get() % MAX_EXPERTS
                k.at(routes.experts, token, choice).store(chosen)
                counts[chosen] = counts[chosen] + 1

        # Each count becomes the expert's next free slot.
        start, segment = k.variable(0), k.variable(0)
        for expert in k.loop(0, experts):
            end = start.get() + counts[expert]
            for first in k.loop(start.get(), end, SEGMENT_ROWS):
                self._set_segment(k, segment.get(), expert, first, k.min(end - first, SEGMENT_ROWS))
                segment.set(segment.get() + 1)
            counts[expert] = start.get()
            start.set(end)
        for unused in k.loop(segment.get(), k.dim(routes.segments.shape[0])):
            self._set_segment(k, unused, 0, 0, 0)

        for token in k.loop(0, tokens):
            for choice in k.loop(0, choices):
                chosen = k.at(routes.experts, token, choice).load()
                slot = counts[chosen]
                counts[chosen] = slot + 1
                k.at(routes.slots, token, choice).store(slot)
                k.at(routes.slot_tokens, slot).store(k.value(token))
                k.at(routes.slot_experts, slot).store(chosen)

    def _best_key_below(self, k: StepFunction, token: Index, bound: Value) -> Value:
        """Keys order the experts as the numpy kernel does: by logit, with NaN highest, and then the last one first."""
        best = k.variable(0)
        for expert in k.loop(0, k.dim(self.logits.shape[1])):
            logit = k.at(self.logits, token, expert).load().cast(F32)
            magnitude = logit.bits_as(I32) & 0x7FFFFFFF
            order = k.select(logit.differs(logit), 0x7FFFFFFF, k.select(logit < 0.0, -magnitude, magnitude))
            key = (order.cast(I64) + 2**31) * MAX_EXPERTS + expert
            best.set(k.select(key < bound, k.max(key, best.get()), best.get()))
        return best.get()

    def _set_segment(self, k: StepFunction, segment: Index, *fields: Index) -> None:
        for position, field in enumerate(fields):
            k.at(self.routes.segments, segment, position).store(k.value(field))
