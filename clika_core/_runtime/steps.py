"""The steps of a plan. Each reads and writes the numbered slots of a run."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from clika_core._compiler.evaluate import call_kernel
from clika_core._compiler.tracing import Probe
from clika_core._ir import dims
from clika_core._ir.assumptions import Guard
from clika_core._ir.nodes import Node, Value
from clika_core._ir.observation import Observation, observe
from clika_core._plugins.partitions import Program, StepTime
from clika_core._runtime.extents import Extents


@attrs.define
class Run:
    slots: list[Any]
    sizes: Mapping[str, int]
    times: list[StepTime] | None
    sightings: dict[Value, Observation] = attrs.Factory(dict)
    #: The run's copy of the sizes that it started with, once a checkpoint has more to add.
    own_sizes: dict[str, int] | None = None


class Miss(Exception):
    """The run does not fit the plan's assumptions. `sightings` tell a new plan what it found."""

    def __init__(self, sightings: dict[Value, Observation]) -> None:
        self.sightings = sightings


class Misfit(Miss):
    """The run has sizes that only plain kernels can take, so a new plan would not help."""


@attrs.define(eq=False)
class Step:
    """`compute(arguments, run)` gives the values for the slots in `writes`."""

    compute: Callable[[list[Any], Run], Sequence[Any]]
    reads: Sequence[int]
    writes: Sequence[int]
    frees: list[int] = attrs.Factory(list)


class Checkpoint:
    """Gives symbols their values, then checks the guards and size limits that this completes."""

    def __init__(self, bindings: Sequence[Probe], guards: Sequence[Guard], extents: Extents) -> None:
        self.bindings, self._extents = bindings, extents
        self._guards = dims.evaluator(f"{dim}{relation}0" for dim, relation in guards)

    def admit(self, values: Sequence[Any], sizes: dict[str, int]) -> dict[str, int] | None:
        """Add to `sizes`, and return them if the guards hold."""
        has_empty = False
        for binding, value in zip(self.bindings, values, strict=True):
            expected = binding.value
            if binding.elements is not None:
                if value.size != len(binding.elements):
                    return None
                sizes.update(zip(binding.elements, map(int, value.flat), strict=True))
            elif expected.dtype is not None:
                if not hasattr(value, "dtype") or value.dtype != expected.dtype:
                    return None
                if expected.shape is not None:
                    if len(value.shape) != len(binding.sizes):
                        return None
                    sizes.update(zip(binding.sizes, value.shape, strict=True))
                    has_empty |= 0 in value.shape
        if not all(self._guards(sizes)):
            return None
        if not self._extents.admit(sizes, has_empty):
            raise Misfit({})
        return sizes

    def __call__(self, values: list[Any], run: Run) -> Sequence[Any]:
        run.sightings.update((binding.origin, observe(x)) for binding, x in zip(self.bindings, values, strict=True))
        run.sizes = run.own_sizes = run.own_sizes or dict(run.sizes)
        if self.admit(values, run.own_sizes) is None:
            raise Miss(run.sightings)
        return ()


@attrs.frozen
class KernelCall:
    """`bind` gives the function of the node's own inputs, from the values that its subgraphs capture."""

    node: Node
    name: str
    bind: Callable[[list[Any], Run], Callable[..., Any]]
    synchronize: Callable[[], None]

    def __call__(self, arguments: list[Any], run: Run) -> Sequence[Any]:
        count = len(self.node.inputs)
        start = time.perf_counter()
        outputs = call_kernel(self.node, lambda: self.bind(arguments[count:], run)(*arguments[:count]))
        if run.times is not None:
            self.synchronize()
            run.times.append(StepTime(self.name, [self.node], start, time.perf_counter() - start))
        return outputs


class ProgramCall:
    """Generated code trusts the shapes it was given, so whatever a kernel made is checked on the way in."""

    def __init__(self, program: Program, unchecked: Mapping[int, Value]) -> None:
        self.program, self._unchecked = program, unchecked
        self._shapes = dims.evaluator(dim for value in unchecked.values() for dim in value.shape or ())

    def __call__(self, arguments: list[Any], run: Run) -> Sequence[Any]:
        if self._unchecked:
            found: list[int] = []
            for position, value in self._unchecked.items():
                tensor = arguments[position]
                if (
                    not hasattr(tensor, "dtype")
                    or tensor.dtype != value.dtype
                    or len(tensor.shape) != len(value.shape or ())
                ):
                    raise Miss(run.sightings)
                found += tensor.shape
            if tuple(found) != self._shapes(run.sizes):
                raise Miss(run.sightings)
        return self.program(arguments, run.sizes, run.times)


def from_sizes(value: Value) -> Callable[[list[Any], Run], Sequence[Any]]:
    """Makes the tensor whose content is known as dimensions."""
    assert value.content is not None
    elements, shape, dtype = dims.evaluator(value.content.flat), value.content.shape, value.dtype
    return lambda _, run: [np.array(elements(run.sizes), dtype).reshape(shape)]


def misfit(values: list[Any], run: Run) -> Sequence[Any]:
    raise Misfit({})


def release_early(steps: Sequence[Step], kept: Iterable[int]) -> None:
    """Have each slot emptied after its last use."""
    later = set(kept)
    for step in reversed(steps):
        step.frees = list({*step.reads, *step.writes} - later)
        later.update(step.frees)
