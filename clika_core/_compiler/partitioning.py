"""Places the nodes of a trace, orders them, and cuts out the runs of them that one compiler takes."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Hashable, Sequence

from clika_core._compiler import ordering
from clika_core._compiler.assignment import Assigner, Assignment
from clika_core._compiler.tracing import READ, Trace
from clika_core._ir.nodes import Node, Value
from clika_core._plugins.partitions import PartitionCompiler

Group = tuple[Node, ...]


class Schedule:
    """A trace's live nodes in the order in which they run, and who computes each."""

    def __init__(self, trace: Trace, assigner: Assigner) -> None:
        self.trace, self._host = trace, assigner.host
        needs = ordering.dependencies(trace)
        for node in filter(_reads_elements, needs):
            trace.stages[node][0].value.content = None  # From here on it is an ordinary tensor.
        #: A node that only reads a tensor's elements into symbols has none.
        self.assignments = {node: assigner.assign(node) for node in needs if not _reads_elements(node)}
        self.order = ordering.schedule(needs, self._worker_of)
        #: Consecutive nodes that go to one compiler, or to the kernels of one device.
        self.groups: list[Group] = [tuple(group) for _, group in itertools.groupby(self.order, self._worker_of)]
        self._uses = Counter(value for node in self.order for value in (*node.inputs, *node.captures))
        self._uses.update(trace.outputs)
        self._uses.update(probe.value for node in self.assignments for probe in trace.stages.get(node, ()))
        #: Values with a `content` that a partition's compiler has asked to get as inputs.
        self.more_inputs: dict[Group, Sequence[Value]] = {}

    def compiler_of(self, group: Group) -> PartitionCompiler | None:
        assignment = self.assignments.get(group[0])
        return assignment.worker if assignment and isinstance(assignment.worker, PartitionCompiler) else None

    def problems(self) -> list[tuple[Node, str]]:
        """The nodes that nobody takes, each with the reason."""
        return [(node, assignment.reason) for node, assignment in self.assignments.items() if assignment.worker is None]

    def boundary(self, group: Group) -> tuple[list[Value], list[Value]]:
        """The inputs and the outputs of a partition.

        For one that is the whole graph they are the graph's own, in order, so that a run can call it directly.
        """
        made = [value for node in group for value in node.outputs if value is not None]
        used = Counter(value for node in group for value in node.inputs if value is not None)
        inside = set(made)
        inputs = [x for x in used if x not in inside and x.constant is None and x.content is None]
        takes_numbers = all(x.shape is not None and x.dtype != object for x in self.trace.inputs)
        if len(group) == len(self.order) and takes_numbers and self.assignments[group[0]].device.is_host:
            inputs = self.trace.inputs
        place = {value: position for position, value in enumerate(self.trace.outputs)}
        outputs = sorted((x for x in made if self._uses[x] > used[x]), key=lambda x: place.get(x, len(place)))
        return [*inputs, *self.more_inputs.get(group, ())], outputs

    def _worker_of(self, node: Node) -> Hashable:
        assignment = self.assignments.get(node) or Assignment(self._host, None)
        return id(assignment.device), id(assignment.worker) if isinstance(
            assignment.worker, PartitionCompiler
        ) else None


def _reads_elements(node: Node) -> bool:
    return node.operator == f"clika.{READ}"
