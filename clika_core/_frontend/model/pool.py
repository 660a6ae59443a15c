"""The bookkeeping under `Graph`: which values a graph holds, by name, and who uses them."""

from typing import Any

import onnx_ir as ir

from clika_core._errors import ClikaError, Status, invalid
from clika_core._frontend.files.naming import FreshNames
from clika_core._frontend.files.traversal import describe, graphs_within, values_of

# A value, its name, or the node whose only output it is.
ValueLike = ir.Value | ir.Node | str


class ValuePool:
    """An index of a graph's values. Edits through onnx_ir bypass it, so a hit is checked and a miss rebuilds it."""

    def __init__(self, graph: ir.Graph) -> None:
        self.graph = graph
        self._values: dict[str | None, ir.Value] = {}
        self._names: set[str | None] = set()
        self._fresh = FreshNames(self._names)
        self._rebuild()

    def fresh_name(self, stem: str) -> str:
        return self._fresh.like(stem)

    def get(self, name: str) -> ir.Value | None:
        value = self._values.get(name)
        return value if value is not None and value.name == name and value.graph is self.graph else None

    def find(self, value: ValueLike) -> ir.Value:
        """The value that is meant, which may be of an enclosing graph unless it is given by name."""
        if isinstance(value, ir.Value):
            return value
        if isinstance(value, ir.Node):
            if len(value.outputs) != 1:
                raise invalid(f"{describe(value)} has {len(value.outputs)} outputs: choose one from its `outputs`")
            return value.outputs[0]
        if not isinstance(value, str):
            raise invalid(f"expected a value, a node or a name, not {type(value).__name__}")
        if self.get(value) is None:
            self._rebuild()
        if (found := self.get(value)) is None:
            raise invalid(f"the graph has no value named {value!r}")
        return found

    def find_own(self, value: ValueLike) -> ir.Value:
        found = self.find(value)
        if found.graph is not self.graph:
            raise invalid(f"the value {found.name!r} does not belong to this graph")
        return found

    def check_free(self, *names: Any) -> None:
        for name in names:
            if not isinstance(name, str) or not name:
                raise invalid(f"a value's name must be a string that is not empty, not {name!r}")
            if self.get(name) is not None or names.count(name) > 1:
                raise invalid(f"the graph already has a value named {name!r}")

    def add(self, item: ir.Value | ir.Node, stage: int) -> None:
        """Take note of a value or node, and stamp it with a stage unless it has one."""
        vars(item).setdefault("stage", stage)
        self._names.add(item.name)
        if isinstance(item, ir.Value) and item.name:
            self._values[item.name] = item

    def _rebuild(self) -> None:
        for graph in reversed(graphs_within(self.graph)):  # The graph's own values come last, and win.
            for item in (*values_of(graph), *graph):
                self.add(item, 0)


def check_unused(*values: ir.Value) -> None:
    """Refuse to erase values that a node reads or that a graph returns."""
    for value in values:
        users = [describe(node) for node in value.consumers() if node.graph is not None]
        users += ["the graph's outputs"] if value.is_graph_output() else []
        if users:
            listed = ", ".join(users[:10]) + (f" and {len(users) - 10} more" if len(users) > 10 else "")
            raise ClikaError(Status.FAILED_PRECONDITION, f"cannot erase {value.name!r}, which is used by {listed}")


def copy_stages(source: ir.Graph, twin: ir.Graph) -> None:
    for old, new in zip(graphs_within(source), graphs_within(twin), strict=True):
        for item, copy in zip((*values_of(old), *old), (*values_of(new), *new), strict=True):
            vars(copy)["stage"] = vars(item).get("stage", 0)
