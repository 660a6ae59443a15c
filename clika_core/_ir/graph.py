"""A whole graph as plain nodes, and the paths that name its parts in every process alike."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TypeAlias

import attrs

from clika_core._ir.nodes import Node, Value
from clika_core._types import TensorSpec

#: The way to a part of a graph. `(3, "body")` is a subgraph of node 3, and `(3, "body", 5, 0)` the first output of node
#: 5 in it. `(INPUTS, 1)` is the second input.
Path: TypeAlias = tuple[int | str, ...]
INPUTS = "inputs"
#: Stands in a path for the function body that replaced a node.
FUNCTION_BODY = "function body"


@attrs.define(eq=False)
class FlatGraph:
    """A sorted graph. In a subgraph, the last inputs stand for the outer values in `captures`."""

    inputs: list[Value] = attrs.Factory(list)
    outputs: list[Value] = attrs.Factory(list)
    nodes: list[Node] = attrs.Factory(list)
    captures: list[Value] = attrs.Factory(list)
    #: What the model declares for the graph's own inputs, and for its outputs.
    input_specs: list[TensorSpec] = attrs.Factory(list)
    output_specs: list[TensorSpec] = attrs.Factory(list)


def subgraphs(node: Node) -> dict[str, FlatGraph]:
    return {name: value for name, value in node.attributes.items() if isinstance(value, FlatGraph)}


def nodes_in_bodies(graph: FlatGraph) -> Iterator[Node]:
    """The nodes of its subgraphs, at any depth."""
    for body in (body for node in graph.nodes for body in subgraphs(node).values()):
        yield from body.nodes
        yield from nodes_in_bodies(body)


def graphs_by_path(graph: FlatGraph, path: Path = ()) -> Iterator[tuple[Path, FlatGraph]]:
    """The graph, which is at `path`, and its subgraphs at any depth."""
    yield path, graph
    for position, node in enumerate(graph.nodes):
        for name, body in subgraphs(node).items():
            yield from graphs_by_path(body, (*path, position, name))
