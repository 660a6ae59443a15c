"""Looks ahead through a partition: which values deserve memory, and which can be computed straight into a Concat."""

from __future__ import annotations

from collections.abc import Callable

from clika_core._ir import dims
from clika_core._ir.dims import Dim, Shape
from clika_core._ir.nodes import Node, Value
from clika_core._plugins.partitions import Partition

MAX_SELECTED_PARTS = 4
# These choose their input's layout themselves.
_SELF_STORING = ("InstanceNormalization", "GroupNormalization")


class Inlining:
    """All of this concerns speed only. An operator's family is "view", "map", "reduce" or "kernel"."""

    def __init__(self, partition: Partition, family: Callable[[Node], str]) -> None:
        #: Values that would otherwise be computed more than once.
        self.shared: set[Value] = set()
        #: The Concat nodes that get a buffer; the others become a selection among their parts.
        self.concatenations: set[Node] = set()
        #: For a value that is part of such a Concat, the node and the position along its axis.
        self.parts: dict[Value, tuple[Node, Dim]] = {}
        self.accumulating = {node for node in partition.nodes if family(node) == "kernel"}
        self._family, self._outputs = family, set(partition.outputs)
        self._users: dict[Value, list[Node]] = {}
        self._producers = {value: node for node in partition.nodes for value in node.outputs if value is not None}
        for node in partition.nodes:
            for value in dict.fromkeys(node.inputs):
                if value is not None:
                    self._users.setdefault(value, []).append(node)
        #: Values that only elementwise work and reductions read.
        self.read_by_loops = {
            value for value, users in self._users.items() if all(family(user) in ("map", "reduce") for user in users)
        }
        self._from_reductions = self._row_statistics(partition)
        self._sinks: dict[Value, object] = {}
        for node in reversed(partition.nodes):
            for value in filter(None, node.outputs):
                self._decide(value)
            if node.operator == "Concat" and not self._is_selection(node):
                self._add_concatenation(node)

    def _row_statistics(self, partition: Partition) -> set[Value]:
        """The results of reductions, what is computed from those alone, and rows that were just centred by one."""
        statistics: set[Value] = set()
        centred: set[Value] = set()
        for node in partition.nodes:
            family, result = self._family(node), node.outputs[0]
            sources = [value for value in node.inputs if value in statistics]
            if result is not None and family == "reduce" and node.op_type.startswith("Reduce"):
                statistics.add(result)
            elif result is not None and family == "map" and sources:
                (statistics if any(x and x.shape == result.shape for x in sources) else centred).add(result)
        return statistics | {value for value in centred if self._producers[value].op_type == "Sub"}

    def _decide(self, value: Value) -> None:
        """A sink is what a value's expression ends up in: a stored value, or a node that needs memory."""
        users = self._users.get(value, [])
        sinks: set[object] = set()
        for user in users:
            inlines = user not in self.accumulating and user not in self.concatenations
            sinks.update((self._sinks[out] for out in user.outputs if out) if inlines else [user])
        if value not in self._from_reductions:
            repeated = any(self._repeats(user, value) for user in users)
            # A row is read once for each reduction, and once more for the result.
            reread = any(self._family(user) == "reduce" for user in users) and (
                len(users) > 1 or (users[0].op_type.endswith("Normalization") and users[0].op_type not in _SELF_STORING)
            )
            if repeated or reread:
                sinks.add(value)
        if value in self._outputs or value in sinks or len(sinks) != 1:
            if users:
                self.shared.add(value)
            sinks = {value}
        self._sinks[value] = sinks.pop()

    def _repeats(self, user: Node, value: Value) -> bool:
        result = user.outputs[0]
        widens = self._family(user) == "map" or user.op_type in ("Expand", "Tile", "Resize")
        return widens and result is not None and _count(result) > _count(value)

    def _is_selection(self, node: Node) -> bool:
        """As in rotary embeddings: a few equal parts of the last axis, which only elementwise work reads."""
        whole = node.outputs[0]
        assert whole is not None and whole.shape is not None and node.resolved is not None
        shapes = {value and value.shape for value in node.inputs}
        is_short = node.resolved["axis"] == len(whole.shape) - 1 and len(node.inputs) <= MAX_SELECTED_PARTS
        is_inlined = whole not in self.shared and whole not in self._outputs
        only_maps = all(self._family(user) == "map" for user in self._users.get(whole, ()))
        return len(shapes) == 1 and is_short and is_inlined and only_maps

    def _add_concatenation(self, node: Node) -> None:
        self.concatenations.add(node)
        axis = axis_of(node)
        start: Dim = 0
        # The pieces of each value that lie here in their original order, and where that value would begin.
        covered: dict[tuple[Value, Dim], Dim] = {}
        for part in filter(None, node.inputs):
            assert part.shape is not None
            self.parts[part] = node, start
            if origin := self._origin(part, axis):
                whole, begin = origin
                key = whole, start - begin
                if covered.get(key, 0) == begin:
                    covered[key] = begin + part.shape[axis]
                    if covered[key] == shape_of(whole)[axis]:
                        self.parts[whole] = node, start - begin
            start = start + part.shape[axis]

    def _origin(self, part: Value, axis: int) -> tuple[Value, Dim] | None:
        """The value that `part` was cut from along `axis`, and where."""
        node = self._producers.get(part)
        whole = node and node.inputs and node.inputs[0]
        if not node or not whole or node.resolved is None:
            return None
        if node.operator == "Split" and node.resolved["axis"] == axis and all(node.outputs):
            earlier = filter(None, node.outputs[: node.outputs.index(part)])
            return whole, sum([shape_of(piece)[axis] for piece in earlier])
        if node.operator == "Slice" and [(a, step) for a, _, step in node.resolved["cuts"]] == [(axis, 1)]:
            return whole, node.resolved["cuts"][0][1]
        return None


def shape_of(value: Value) -> Shape:
    """Inside a partition, every shape is known."""
    assert value.shape is not None
    return value.shape


def axis_of(concatenation: Node) -> int:
    assert concatenation.resolved is not None
    return concatenation.resolved["axis"]


def _count(value: Value) -> int:
    return dims.nominal(dims.product(value.shape or ()))
