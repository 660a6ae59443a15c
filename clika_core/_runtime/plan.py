"""A plan: the steps that compute a graph for all inputs that pass its guards."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import attrs

from clika_core._ir.nodes import Node, Value
from clika_core._plugins.partitions import StepTime
from clika_core._runtime.reports import NodePlacement, Transfer
from clika_core._runtime.steps import Checkpoint, Miss, ProgramCall, Run, Step

Runner = Callable[[Sequence[Any], Mapping[str, int], list[StepTime] | None], list[Any]]


@attrs.define(eq=False)
class Plan:
    #: The first slots are for the inputs; constants are filled in.
    slots: list[Any]
    steps: list[Step]
    outputs: list[int]
    entry: Checkpoint
    #: The positions of the inputs that `entry` looks at.
    checked_inputs: list[int]
    #: By the node's index in the model.
    placements: dict[int, NodePlacement]
    transfers: list[Transfer]
    partitions: int
    fallbacks: list[Node]
    #: For a plan that would be better had it seen more of a run: the values that it has seen.
    provisional: Collection[Value] | None = None

    def admit(self, inputs: Sequence[Any]) -> dict[str, int] | None:
        """The values of the inputs' symbols, if the plan's assumptions about them hold."""
        return self.entry.admit([inputs[position] for position in self.checked_inputs], {})

    def runner(self, count: int) -> Runner:
        """The shortest way to run it on `count` inputs: a program that is the whole plan is called directly."""
        match self.steps:
            case [Step(ProgramCall() as call, reads, writes)] if (reads, writes) == ([*range(count)], self.outputs):
                return call.program
        return self.run

    def run(self, inputs: Sequence[Any], sizes: Mapping[str, int], times: list[StepTime] | None) -> list[Any]:
        slots = self.slots.copy()
        slots[: len(inputs)] = inputs
        run = Run(slots, sizes, times)
        for step in self.steps:
            results = step.compute([slots[slot] for slot in step.reads], run)
            for slot, value in zip(step.writes, results, strict=False):
                slots[slot] = value
            for slot in step.frees:
                slots[slot] = None
        if self.provisional is not None:
            if any(value not in self.provisional for value in run.sightings):
                raise Miss(run.sightings)
            self.provisional = None
        return [slots[slot] for slot in self.outputs]
