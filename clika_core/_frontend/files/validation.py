"""The checks that hold for a model whatever its operators are."""

from numbers import Integral

import onnx_ir as ir

from clika_core._errors import ClikaError, invalid
from clika_core._frontend.files.traversal import check_nesting, describe, subgraphs_of


def check_versions(model: ir.Model) -> None:
    """A model needs an IR version and an opset import."""
    if not _is_version(model.ir_version):
        raise invalid(f"a model needs an IR version of 1 or more, and this one has {model.ir_version or 'none'}")
    if not model.opset_imports:
        raise invalid("a model needs an opset import, and this one has none; if it is a file, it may be truncated")
    for domain, version in model.opset_imports.items():
        if not isinstance(domain, str) or not _is_version(version):
            raise invalid(f"an opset import is a domain and a version of 1 or more, not {domain!r} and {version!r}")


def _is_version(number: object) -> bool:
    return isinstance(number, Integral) and 1 <= int(number) < 1 << 31


def check_structure(model: ir.Model) -> None:
    """Raise INVALID_ARGUMENT unless every value is defined once, before it is read. One pass, subgraphs included."""
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        _check_graph(graph, set(), 0)


def _check_graph(graph: ir.Graph, visible: set[ir.Value | None], depth: int) -> None:
    check_nesting(depth)
    local: set[ir.Value | None] = set()
    names: set[str | None] = set()

    def define(value: ir.Value) -> None:
        name = value.name
        if value in visible or (name and name in names):
            raise invalid(f"the value {name!r} is defined twice")
        visible.add(value)
        local.add(value)
        names.add(name)

    visible.add(None)  # An omitted input.
    for value in graph.inputs:
        define(value)
    for value in graph.initializers.values():
        if value.const_value is None:
            raise invalid(f"the initializer {value.name!r} has no data")
        if not value.is_graph_input():
            define(value)
    for node in graph:
        if not visible.issuperset(node.inputs):
            raise _undefined_input(node, visible)
        for inner in subgraphs_of(node):
            _check_graph(inner, visible, depth + 1)
        for value in node.outputs:
            define(value)
    for value in graph.outputs:
        if value not in local:
            raise invalid(f"the output {value.name!r} is defined by no input, initializer or node of its graph")
    visible -= local


def _undefined_input(node: ir.Node, visible: set[ir.Value | None]) -> ClikaError:
    value = next(value for value in node.inputs if value is not None and value not in visible)
    producer = value.producer()
    if producer is None or producer.graph is None:
        return invalid(f"{describe(node)} reads {value.name!r}, which no input, initializer or node defines")
    return invalid(
        f"{describe(node)} reads {value.name!r} before {describe(producer)} defines it: "
        "the nodes are out of order, form a cycle or belong to different graphs"
    )
