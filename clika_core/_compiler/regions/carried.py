"""Finds the carried values of a Loop or Scan that its body leaves alone, or only appends to."""

from __future__ import annotations

from collections import Counter

import attrs

from clika_core._ir.graph import FlatGraph
from clika_core._ir.nodes import Node, Value

# Each with its number of inputs: an insertion without a position appends.
_LINKS = {("Identity", 1), ("SequenceInsert", 2)}


@attrs.frozen
class Appends:
    """The Identity and SequenceInsert nodes between a carried input and its output, and the tensors appended."""

    nodes: list[Node]
    rows: list[Value]


def appends_in(body: FlatGraph, pairs: list[tuple[Value, Value]]) -> list[Appends | None]:
    """For each carried input and its output: what is appended, which may be nothing, or None if it changes otherwise.

    A sequence that something else reads too counts as changing otherwise.
    """
    producers = {value: node for node in body.nodes for value in node.outputs}
    uses = Counter(value for node in body.nodes for value in (*node.inputs, *node.captures)) + Counter(body.outputs)

    def trace_back(start: Value, value: Value | None) -> Appends | None:
        nodes, rows, is_private = list[Node](), list[Value](), uses[start] == 1
        while value is not start:
            node = producers.get(value)
            if value is None or node is None or (node.operator, len(node.inputs)) not in _LINKS:
                return None
            nodes.insert(0, node)
            rows[:0] = filter(None, node.inputs[1:])
            is_private &= uses[value] == 1
            value = node.inputs[0]
        return Appends(nodes, rows) if is_private or not rows else None

    return [trace_back(*pair) for pair in pairs]
