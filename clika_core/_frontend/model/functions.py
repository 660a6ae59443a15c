"""Inlines a model's local functions, whatever opsets they import."""

import numpy as np
import onnx
import onnx_ir as ir

from clika_core import _limits
from clika_core._errors import invalid, unsupported
from clika_core._frontend.files.decoding import decode_model
from clika_core._frontend.files.encoding import encode_model
from clika_core._frontend.files.traversal import check_nesting, describe, graphs_within, over_limit, subgraphs_of
from clika_core._frontend.files.validation import check_versions
from clika_core._frontend.model.copying import copy_model
from clika_core._frontend.model.schemas import check_node, find_schema


def inline_functions(model: ir.Model) -> ir.Model:
    """A copy of the model in which no function is left and every node means the same at the model's opsets."""
    if (count := _count_nodes(model, model.graph, {}, ())) > _limits.MAX_NODES:
        raise over_limit("the number of nodes after inlining the local functions", count, _limits.MAX_NODES)
    result = copy_model(model, inline=True)
    inlined = [node for graph in graphs_within(result.graph) for node in graph if node.version is not None]
    for node in sorted(inlined, key=lambda node: -(node.version or 0)):
        result.opset_imports.setdefault(node.domain, node.version or 0)
    check_versions(result)
    for node in inlined:
        _rebind(node, node.version or 0, result.opset_imports[node.domain])
    return result


def _count_nodes(
    model: ir.Model, graph: ir.Graph, known: dict[ir.Function, int], callers: tuple[ir.Function, ...]
) -> int:
    """The size that inlining would give. Counting first refuses an exponential model before it fills the memory."""
    check_nesting(len(callers))
    count = 0
    for node in (node for inner in graphs_within(graph) for node in inner):
        function = model.functions.get(node.op_identifier())
        if function in callers:
            cycle = " -> ".join(caller.name for caller in (*callers, function) if caller is not None)
            raise invalid(f"local functions may not be recursive, but these are: {cycle}")
        if function is not None and function not in known:
            known[function] = _count_nodes(model, function.graph, known, (*callers, function))
        count += 1 if function is None else max(1, known[function])
    return count


def _rebind(node: ir.Node, written_for: int, opset: int) -> None:
    """Rewrite a node from a function's opset into the model's, if its operator changed between the two."""
    node.version = None
    old, new = (find_schema(node.domain, node.op_type, version) for version in (written_for, opset))
    if old is None or (new is not None and old.since == new.since):
        return
    if new is not None and subgraphs_of(node) and 8 not in (old.since, new.since):
        return  # The control flow operators have only gained element types, but for Scan's first version.
    check_node(node, {node.domain: written_for})  # The converter trusts its input.
    refusal = unsupported(
        f"{describe(node)} is in a function that imports opset {written_for}, and cannot be converted to the "
        f"model's opset {opset}: export both at one opset"
    )
    if node.domain or new is None or subgraphs_of(node):
        raise refusal
    try:
        converted = _convert(node, old.since, new.since)
    except Exception as error:  # The converter's C++ errors arrive as many types.
        raise refusal from error
    _splice(node, converted)


def _convert(node: ir.Node, source: int, target: int) -> ir.Graph:
    """The node alone as a graph, through ONNX's version converter. Values are named after their position."""
    inputs = [value and _stand_in(value, f"input{index}") for index, value in enumerate(node.inputs)]
    outputs = [ir.Value(name=value.name and f"output{index}") for index, value in enumerate(node.outputs)]
    graph = ir.Graph(
        [value for value in inputs if value is not None and value.const_value is None],
        [value for value in outputs if value.name],
        nodes=[ir.Node(node.domain, node.op_type, inputs, node.attributes, outputs=outputs, name=node.name)],
        initializers=[value for value in inputs if value is not None and value.const_value is not None],
        opset_imports={node.domain: source},
    )
    proto = encode_model(ir.Model(graph, ir_version=onnx.IR_VERSION), lambda _: None)
    return decode_model(onnx.version_converter.convert_version(proto, target), lambda *_: np.empty(0)).graph


def _stand_in(value: ir.Value, name: str) -> ir.Value:
    constant = None if value.is_graph_input() else ir.convenience.get_const_tensor(value)
    # Only the likes of axes and pads are ever read by the converter.
    if constant is not None and constant.size <= 2 * _limits.MAX_RANK:
        return ir.Value(name=name, const_value=constant)
    return ir.Value(name=name, type=value.type)


def _splice(node: ir.Node, converted: ir.Graph) -> None:
    graph = node.graph
    assert graph is not None
    originals = {f"input{index}": value for index, value in enumerate(node.inputs)}
    results = list(converted.outputs)
    converted.outputs.clear()
    nodes = list(converted)
    converted.remove(nodes)
    for value in dict.fromkeys([*converted.inputs, *converted.initializers.values()]):
        original = originals.get(value.name or "")
        if original is None:
            nodes.insert(0, ir.node("Constant", [], {"value": value.const_value}))
            original = nodes[0].outputs[0]
        value.replace_all_uses_with(original)
    replaced = [value for value in node.outputs if value.name]
    ir.convenience.replace_nodes_and_values(graph, node, [node], nodes, replaced, results)
