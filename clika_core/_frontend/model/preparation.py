"""Brings a model from the form in which users have it to the one that transforms and the planner rely on.

A prepared model has no local functions and one spelling of each domain. Its nodes are sorted and agree with their
schemas. Every node and value has a name of its own, but for omitted optional outputs, whose name is empty. An
initializer is among the inputs only if a caller may override it.
"""

import contextlib
import difflib
from collections.abc import Sequence

import onnx
import onnx_ir as ir

from clika_core._errors import invalid
from clika_core._frontend.files.decoding import ABSENT
from clika_core._frontend.files.fields import UNREAD, read_type, set_opsets
from clika_core._frontend.files.naming import FreshNames, value_renames
from clika_core._frontend.files.traversal import graphs_within, nodes_within, remove_nodes, values_of
from clika_core._frontend.files.validation import check_structure, check_versions
from clika_core._frontend.files.weights import check_weights_unchanged
from clika_core._frontend.files.writing import dump_model
from clika_core._frontend.model.copying import copy_model
from clika_core._frontend.model.functions import inline_functions
from clika_core._frontend.model.ordering import sort_nodes
from clika_core._frontend.model.repairs import repair
from clika_core._frontend.model.schemas import check_node


def prepare(model: ir.Model, outputs: Sequence[str] | None, *, may_change: bool = False) -> ir.Model:
    """The prepared form of a model: a copy, unless `may_change` says that nobody else holds the model."""
    if ABSENT in model.graph.meta:
        raise invalid("the model has no graph")
    check_versions(model)
    check_weights_unchanged(model)
    if model.functions:
        model = inline_functions(model)
    elif not may_change:
        model = copy_model(model)
    set_opsets(model.graph, model.opset_imports)
    repair(model)
    if model.ir_version < 4:
        _make_initializers_constant(model)
    if outputs is not None:
        _select_outputs(model.graph, outputs)
    _make_well_formed(model, across_subgraphs=True)
    if outputs is not None:
        _drop_unneeded_nodes(model.graph)
    _check_interface(model.graph)
    nodes = [node for graph in graphs_within(model.graph) for node in graph]
    for node in nodes:
        check_node(node, model.opset_imports)
    _name_nodes(nodes)
    # Training and sharding information would not follow the changes that transforms make.
    if model.meta.pop(UNREAD, None) is not None:
        for node in nodes:
            node.meta.pop(UNREAD, None)
    return model


def prepare_for_saving(model: ir.Model) -> ir.Model:
    """A copy that other runtimes read, however the model was edited: sorted, and with a type for every output."""
    check_versions(model)
    model = copy_model(model)
    _make_well_formed(model, across_subgraphs=False)
    if untyped := {value.name: value for value in model.graph.outputs if value.type is None or value.shape is None}:
        skeleton, _ = dump_model(model)
        with contextlib.suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            for info in onnx.shape_inference.infer_shapes(skeleton).graph.output:
                if (value := untyped.get(info.name)) is not None:
                    value.type, value.shape = read_type(info.type, repr(info.name))
    return model


def _make_well_formed(model: ir.Model, *, across_subgraphs: bool) -> None:
    """Sort the nodes and tell values of one name apart, then refuse what is still wrong."""
    ports = {value.name: value for value in model.graph.inputs}
    for value in (*model.graph.inputs, *model.graph.outputs):
        if value.name and ports.setdefault(value.name, value) is not value:
            raise invalid(f"two of the graph's inputs and outputs are named {value.name!r}")
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        sort_nodes(graph)
        for value, name in value_renames(graph, across_subgraphs=across_subgraphs).items():
            value.name = name
    check_structure(model)


def _make_initializers_constant(model: ir.Model) -> None:
    for graph in graphs_within(model.graph):
        graph.inputs[:] = [value for value in graph.inputs if not value.is_initializer()]
    model.ir_version = 4  # The first in which an initializer need not be an input.


def _select_outputs(graph: ir.Graph, names: Sequence[str]) -> None:
    values = {value.name: value for value in (*values_of(graph), *graph.outputs) if value.name}
    for name in names:
        if not isinstance(name, str) or name not in values:
            close = difflib.get_close_matches(str(name), values)
            hint = f"; similar names: {', '.join(map(repr, close))}" if close else ""
            raise invalid(f"outputs names {name!r}, which is not a value of the graph{hint}")
    graph.outputs[:] = [values[name] for name in names]


def _drop_unneeded_nodes(graph: ir.Graph) -> None:
    """So that the early part of a model runs even if a later one is unsupported. The inputs stay as they are."""
    needed: set[ir.Value | None] = set(graph.outputs)
    unneeded = []
    for node in reversed(graph):
        if needed.isdisjoint(node.outputs):
            unneeded.append(node)
        else:
            needed.update(value for inner in nodes_within(node) for value in inner.inputs)
    remove_nodes(graph, unneeded)


def _check_interface(graph: ir.Graph) -> None:
    if not graph.outputs:
        raise invalid("the graph has no outputs")
    for value in graph.initializers.values():
        tensor = value.const_value
        assert tensor is not None
        if not value.is_graph_input():
            value.type, value.shape = ir.TensorType(tensor.dtype), ir.Shape(tensor.shape.numpy(), frozen=True)
        elif value.dtype != tensor.dtype:
            raise invalid(f"the input {value.name!r} is declared {value.dtype}, but its initializer is {tensor.dtype}")


def _name_nodes(nodes: list[ir.Node]) -> None:
    owners = {node.name: node for node in reversed(nodes)}
    fresh = FreshNames(owners)
    for node in nodes:
        if not node.name or owners[node.name] is not node:
            node.name = fresh.like(node.name or node.op_type)
