"""In memory a value is an object; in a file it is a name. This finds names that keep distinct values apart."""

import itertools
from collections.abc import Container, Iterator

import onnx_ir as ir

from clika_core._frontend.files.traversal import graphs_within, is_omitted, subgraphs_of, values_of


class FreshNames:
    """Makes names that are not among the taken ones, and never the same twice."""

    def __init__(self, taken: Container[str | None]) -> None:
        self._taken = taken
        self._numbers = itertools.count(1)

    def like(self, stem: str) -> str:
        while (name := f"{stem}_{next(self._numbers)}") in self._taken:
            pass
        return name


def value_renames(graph: ir.Graph, *, across_subgraphs: bool) -> dict[ir.Value, str]:
    """New names for the values whose name is empty or hides another's. The graph's inputs and outputs keep theirs.

    ONNX lets two subgraphs use one name if neither is inside the other; `across_subgraphs` forbids that too.
    """
    values = {inner: values_of(inner) for inner in graphs_within(graph)}
    owners: dict[str | None, ir.Value] = {}

    def clashing(current: ir.Graph) -> Iterator[ir.Value]:
        known = len(owners)
        for value in dict.fromkeys([*current.inputs, *current.outputs, *values[current]]):
            if owners.setdefault(value.name, value) is not value if value.name else not is_omitted(value):
                yield value
        for node in current if len(values) > 1 else ():
            for inner in subgraphs_of(node):
                yield from clashing(inner)
        while len(owners) > known and not across_subgraphs:
            owners.popitem()

    clashes = list(clashing(graph))
    fresh = FreshNames({value.name for group in values.values() for value in group} if clashes else ())
    return {value: fresh.like(value.name or "value") for value in clashes}
