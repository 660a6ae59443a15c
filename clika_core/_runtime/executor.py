"""The executor: a finalized graph's sizes, layouts, order and records."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

from clika_core._errors import invalid
from clika_core._runtime import layouts
from clika_core._runtime.records import StepProfile
from clika_core._types import ExecutionOptions, Layout, TensorSpec


class Executor:
    """A view of a finalized ModelGraph by position, with the records of this thread's last run."""

    def __init__(self, graph: Any) -> None:
        #: The ModelGraph, whose module imports this one.
        self.graph = graph

    @property
    def input_size(self) -> int:
        """How many inputs must be fed."""
        return len(self.graph.input_names)

    @property
    def output_size(self) -> int:
        """How many results a run gives."""
        return len(self.graph.output_names)

    def input_info(self, index: int) -> TensorSpec:
        """What the model declares for an input. An index out of range is INVALID_ARGUMENT."""
        return _at(self.graph.inputs(), index, "input")

    def output_info(self, index: int) -> TensorSpec:
        """What the model declares for an output. An index out of range is INVALID_ARGUMENT."""
        return _at(self.graph.outputs(), index, "output")

    def input_layout(self, index: int) -> Layout:
        """How an input holds an image, judged from the nearest convolution or pooling."""
        name = self.input_info(index).name
        return layouts.of_input(next(value for value in self.graph.model.graph.inputs if value.name == name))

    def output_layout(self, index: int) -> Layout:
        """How an output holds an image, judged from the nearest convolution or pooling."""
        return layouts.of_output(_at(self.graph.model.graph.outputs, index, "output"))

    def execute(self, inputs: Any, outputs: Any, options: ExecutionOptions | None = None) -> list[Any]:
        """Run into preallocated outputs, and return them. The rules are those of `ModelGraph.run`."""
        return self.graph.run(inputs, outputs, options=options)

    def set_indexed_ranks(self, ranks: Mapping[int, int]) -> None:
        """Of the nodes that are ready, run the highest rank first. Nodes count from 0, and rank 0 by default."""
        count = len(self.graph.model.graph)
        if not isinstance(ranks, Mapping) or not all(isinstance(rank, numbers.Integral) for rank in ranks.values()):
            raise invalid(f"ranks must map node indices to integers, found {ranks!r}")
        for index in ranks:
            _at(range(count), index, "node")
        self.graph._finalized().prepare(ranks)

    @property
    def current_options(self) -> ExecutionOptions:
        """The options of the run that this thread is in; the defaults outside one."""
        return self._record("options") or ExecutionOptions()

    @property
    def profile(self) -> list[StepProfile] | None:
        """The steps of this thread's last run with `profile=True`; None before one."""
        return self._record("profile")

    @property
    def trace(self) -> dict[str, Any] | None:
        """The trace events of this thread's last run with `trace`; None before one."""
        return self._record("trace")

    @property
    def minmax(self) -> dict[str, tuple[float, float]] | None:
        """By name, the range of each float value in this thread's last run with `dump_minmax`; None before one."""
        return self._record("minmax")

    def _record(self, name: str) -> Any:
        return getattr(self.graph._finalized().local, name, None)


def _at(items: Sequence[Any], index: int, what: str) -> Any:
    if not isinstance(index, numbers.Integral) or not 0 <= index < len(items):
        raise invalid(f"there is no {what} {index!r}: the graph has {len(items)}")
    return items[index]
