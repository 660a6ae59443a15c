"""Large half-precision constants, which stay as they are stored."""

from __future__ import annotations

from collections.abc import Iterable

from clika_core._compiler import folding
from clika_core._ir.nodes import Node, Value
from clika_core._types import Array


class Weight(Value):
    """A half-precision constant that is too large to keep a float32 copy of. Each reader gets a Cast of its own."""

    __slots__ = ()


def is_large(array: Array) -> bool:
    return array.size > folding.MAX_ELEMENTS


def weights_behind(nodes: Iterable[Node]) -> dict[Value | None, Value | None]:
    """The weight that each Cast among the nodes widens, by the Cast's result."""
    return {
        node.outputs[0]: node.inputs[0]
        for node in nodes
        if node.operator == "Cast" and isinstance(node.input(0), Weight)
    }
