"""Walks over nested graphs, and the words that messages use for their parts."""

from collections.abc import Iterator

import onnx_ir as ir

from clika_core import _limits
from clika_core._errors import ClikaError, Status

_GRAPH, _GRAPHS = ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS
_TENSOR, _TENSORS = ir.AttributeType.TENSOR, ir.AttributeType.TENSORS


def subgraphs_of(node: ir.Node) -> list[ir.Graph]:
    """The graphs that a node holds as attributes."""
    graphs = []
    # This runs for every node in most passes, and the mapping's own `values` is four times slower.
    for attribute in node.attributes.data.values():
        kind = attribute.type
        if kind is _GRAPH and attribute.value is not None:
            graphs.append(attribute.value)
        elif kind is _GRAPHS and attribute.value is not None:
            graphs.extend(attribute.value)
    return graphs


def graphs_within(graph: ir.Graph) -> list[ir.Graph]:
    """A list of `graph` and all the subgraphs inside it, at any depth. Each comes after the graph that holds it."""
    graphs = [(graph, 0)]
    for current, depth in graphs:
        check_nesting(depth)
        graphs += [(inner, depth + 1) for node in current for inner in subgraphs_of(node)]
    return [found for found, _ in graphs]


def values_of(graph: ir.Graph) -> list[ir.Value]:
    """The values that a graph itself defines: inputs, initializers and the outputs of its nodes."""
    initializers = [value for value in graph.initializers.values() if not value.is_graph_input()]
    return [*graph.inputs, *initializers, *(value for node in graph for value in node.outputs)]


def tensors_of(model: ir.Model) -> Iterator[ir.TensorProtocol]:
    """Every initializer and tensor attribute, those of subgraphs and functions too."""
    graphs = [model.graph, *(function.graph for function in model.functions.values())]
    for graph in graphs:
        yield from (value.const_value for value in graph.initializers.values() if value.const_value is not None)
        for node in graph:
            graphs += subgraphs_of(node)
            for attribute in node.attributes.data.values():
                if attribute.type in (_TENSOR, _TENSORS) and attribute.value is not None:
                    yield from [attribute.value] if attribute.type is _TENSOR else attribute.value


def nodes_within(node: ir.Node) -> list[ir.Node]:
    """A node and all those in its subgraphs."""
    nodes = [node]
    for current in nodes:
        for graph in subgraphs_of(current):
            nodes += graph
    return nodes


def remove_nodes(graph: ir.Graph, nodes: list[ir.Node]) -> None:
    """Remove nodes, so that neither they nor their subgraphs count as users of anything."""
    for node in (inner for outer in nodes for inner in nodes_within(outer)):
        for index in range(len(node.inputs)):
            node.replace_input_with(index, None)
    graph.remove(nodes)


def is_omitted(output: ir.Value) -> bool:
    """Whether a node's output only holds the place of an optional one that was left out."""
    return not output.name and not output.uses() and not output.is_graph_output()


def describe(node: ir.Node) -> str:
    """A node as a message names it. Many exporters name no nodes, so its first output stands in."""
    operator = f"{node.domain}.{node.op_type}" if node.domain else node.op_type
    if node.name or not node.outputs:
        return f"{operator} node {node.name!r}"
    return f"the {operator} node that gives {node.outputs[0].name!r}"


def over_limit(what: str, found: int, limit: int) -> ClikaError:
    """The error for a model that exceeds one of the bounds in `_limits`."""
    return ClikaError(Status.RESOURCE_EXHAUSTED, f"{what} is {found:,}, above the limit of {limit:,}")


def check_nesting(depth: int) -> None:
    if depth > _limits.MAX_NESTING:
        raise over_limit("the nesting of subgraphs and local functions", depth, _limits.MAX_NESTING)
