"""The steps that steer a walk through a region, and the one that stacks a loop's rows.

A steering step has no tasks: it does its little work when asked for their count.
"""

from __future__ import annotations

import attrs

from clika_core.loops import Shape, View
from clika_cpu.jit.codegen.step_function import Step, StepFunction, ceildiv
from clika_cpu.loader.layout import Outcome

# Elements in one piece of a long row.
CHUNK = 1 << 14


@attrs.frozen
class Skip(Step):
    """Jumps unless the condition holds, and always if there is none."""

    condition: View | None

    @property
    def name(self) -> str:
        return "branch"

    def emit(self, k: StepFunction) -> None:
        with k.when(self.condition is None or ~k.start(self.condition).load()):
            k.report(Outcome.JUMP)


@attrs.frozen
class TripTest(Step):
    """Ahead of a loop, jumps past it if there is no trip to take. At its end, counts the trip and jumps back if so."""

    counter: View
    limit: View
    condition: View
    at_end: bool

    @property
    def name(self) -> str:
        return "loop"

    def emit(self, k: StepFunction) -> None:
        count = k.start(self.counter).load()
        if self.at_end:
            k.start(self.counter).store(count := count + 1)
        goes_on = (count < k.start(self.limit).load()) & k.start(self.condition).load()
        with k.when(goes_on if self.at_end else ~goes_on):
            k.report(Outcome.JUMP)


@attrs.frozen
class ResizeStacks(Step):
    """Asks for twice the rows whenever they are used up, from a power of two on. Without `room`, for those taken."""

    counter: View
    room: int | None

    @property
    def name(self) -> str:
        return "resize"

    def emit(self, k: StepFunction) -> None:
        count = k.start(self.counter).load()
        if self.room is None:
            k.report(Outcome.RESIZE, count)
            return
        with k.when((count >= self.room) & (count & (count - 1)).equals(0)):
            k.report(Outcome.RESIZE, count * 2)


@attrs.frozen
class StackRow(Step):
    """Copies the flat `row` to the place in `whole` that the counter names."""

    row: View
    whole: View
    counter: View

    @property
    def name(self) -> str:
        return "stack"

    @property
    def shape(self) -> Shape:
        return self.row.shape

    def emit(self, k: StepFunction) -> None:
        length, lanes = k.dim(self.shape[0]), k.target.lanes
        if isinstance(length, int):
            lanes = min(lanes, 1 << max(length - 1, 0).bit_length())
        is_whole = isinstance(length, int) and length % lanes == 0
        for (chunk,) in k.units([ceildiv(length, CHUNK)], length * 2 // lanes):
            source, target = k.start(self.row), k.start(self.whole) + k.start(self.counter).load() * length
            for i, mask in k.vectors(chunk * CHUNK, k.min((chunk + 1) * CHUNK, length), lanes, whole=is_whole):
                (target + i).store((source + i).load(lanes, mask), mask)
