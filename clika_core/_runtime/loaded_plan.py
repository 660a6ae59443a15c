"""A plan whose programs are loaded and whose kernels are bound, so that it can run."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from clika_core._errors import ClikaError
from clika_core._ir.graph import INPUTS
from clika_core._ir.plan import Plan
from clika_core._plugins.partitions import StepTime
from clika_core._runtime import budget
from clika_core._runtime.admission import WrongPlan, admission
from clika_core._runtime.steps import BodyBinder, Forms, ProgramCall, Run, Site, StepFunction, function_of
from clika_core._stopping import current_stop, raise_if_stopped

Times = list[StepTime] | None
_NO_BUFFERS: Mapping[int, Any] = {}


class LoadedPlan:
    def __init__(self, plan: Plan, site: Site, bind_body: BodyBinder) -> None:
        self.plan = plan
        #: Until a run confirms that the plan has seen all that matters: what it has seen.
        self.hinted = None if plan.hinted is None else frozenset(plan.hinted)
        #: How often it served. The count fades as other plans are evicted.
        self.uses = 0.0
        measurements = plan.entry.measurements
        self._admit = admission(plan.entry)
        self._measured = [int(measurement.origin[1]) for measurement in measurements]
        self._knows_shapes = all(measurement.sizes is not None for measurement in measurements)
        functions = [function_of(step, site, bind_body) for step in plan.steps]
        self._steps = [
            (_metered(function) if site.has_memory_limit else function, step.reads, step.writes, step.frees)
            for function, step in zip(functions, plan.steps, strict=True)
        ]
        self._only_program = None
        match self._steps:
            case [(ProgramCall() as call, reads, writes, _)] if writes == plan.outputs and self.hinted is None:
                if reads == tuple(range(len(self._measured))) == tuple(self._measured) and call.promised is None:
                    self._only_program = call

    def admit(self, inputs: Sequence[Any]) -> dict[str, int] | None:
        """The values of the inputs' symbols, if the plan's assumptions about the inputs hold."""
        if self.hinted is not None and not all((INPUTS, i) in self.hinted for i in range(len(inputs))):
            return None
        return self._admit(inputs if len(inputs) == len(self._measured) else [inputs[i] for i in self._measured], {})

    def checks_all_of(self, inputs: Sequence[Any]) -> bool:
        """Whether `admit` holds every input to a type and a rank, and to the sizes that the model declares."""
        return self._knows_shapes and len(self._measured) == len(inputs) and self.hinted is None

    def output_forms(self, sizes: Mapping[str, int]) -> list[tuple[Any, Any] | None]:
        forms: list[tuple[Any, Any] | None] = [None] * len(self.plan.output_forms)
        for position, dtype, shape in self._output_forms.expected(sizes):
            forms[position] = shape, dtype
        return forms

    @functools.cached_property
    def _output_forms(self) -> Forms:
        return Forms({position: form for position, form in enumerate(self.plan.output_forms) if form is not None})

    def run(self, inputs: Sequence[Any], sizes: Mapping[str, int], times: Times, buffers: Any = None) -> list[Any]:
        """`buffers` has an array or None for each output. A result that is not its buffer is yet to be copied."""
        self.uses += 1
        if (call := self._only_program) is None:
            return self._run_steps(inputs, sizes, times, buffers)
        try:
            if buffers is None or call.run_into is None:
                return call.program.__call__(inputs, sizes, times)  # By name, Python calls it sooner.
            return call.run_into(inputs, sizes, times, buffers)
        except (ClikaError, MemoryError):
            raise
        except Exception as error:
            raise call.failure(error) from error

    def run_together(self, inputs: Sequence[Sequence[Any]], sizes: Sequence[Mapping[str, int]]) -> list[list[Any]]:
        """Several runs of a plan that has served before, each step for all of them in turn."""
        self.uses += len(inputs)
        all_slots = [[*given, *self.plan.slots[len(given) :]] for given in inputs]
        runs = [Run(own, None, _NO_BUFFERS) for own in sizes]
        for function, reads, writes, frees in self._steps:
            raise_if_stopped()
            arguments = [[slots[slot] for slot in reads] for slots in all_slots]
            if isinstance(function, ProgramCall):
                results = function.together(arguments, runs)
            else:
                results = [*map(function, arguments, runs)]
            for slots, own in zip(all_slots, results, strict=True):
                for slot, value in (*zip(writes, own, strict=False), *((slot, None) for slot in frees)):
                    slots[slot] = value
        return [[slots[slot] for slot in self.plan.outputs] for slots in all_slots]

    def _run_steps(self, inputs: Sequence[Any], sizes: Mapping[str, int], times: Times, buffers: Any) -> list[Any]:
        outputs, slots = self.plan.outputs, [*self.plan.slots]
        slots[: len(inputs)] = inputs
        run = Run(sizes, times, _NO_BUFFERS if buffers is None else dict(zip(outputs, buffers, strict=False)))
        stop = current_stop.get()
        for function, reads, writes, frees in self._steps:
            if stop is not None:
                stop.raise_if_due()
            results = function([slots[slot] for slot in reads], run)
            for slot, value in zip(writes, results, strict=False):
                slots[slot] = value
            for slot in frees:
                slots[slot] = None
        if (hinted := self.hinted) is not None:
            if not hinted.issuperset(run.observations):
                raise WrongPlan(run.observations)
            self.hinted = None
        return [slots[slot] for slot in outputs]


def _metered(function: StepFunction) -> StepFunction:
    """A program that can tell its need is refused beforehand; anything else once its results exist."""
    program = function.program if isinstance(function, ProgramCall) else None
    need: Callable[[Mapping[str, int]], int] | None = getattr(program, "memory_needed", None)

    def metered(arguments: list[Any], run: Run) -> Sequence[Any]:
        if need is not None:
            budget.require(need(run.sizes))
        results = function(arguments, run)
        budget.charge(results, [*arguments, *run.buffers.values()])
        return results

    return metered
