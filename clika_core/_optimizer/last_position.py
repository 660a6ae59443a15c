"""CompileOptions.last_position: an output keeps only its last position, and what only it needs computes only that.

The positions are the second axis from the end, as in [batch, positions, vocabulary].
"""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from clika_core._compiler.analysis import analyze
from clika_core._errors import invalid
from clika_core._ir.nodes import Value
from clika_core._optimizer.editor import Editor, constant_of

#: All their operands broadcast against each other.
_ELEMENTWISE = frozenset(
    {"Abs", "Add", "BiasGelu", "Cast", "Clip", "Div", "Erf", "Exp", "FastGelu", "Gelu", "Identity", "Log", "Max", "Min"}
    | {"Mul", "Neg", "Pow", "QuickGelu", "Reciprocal", "Relu", "Sigmoid", "Softplus", "Sqrt", "Sub", "Tanh", "Where"}
)
#: Each row of their first operand gives one row of the result.
_PRODUCTS = frozenset({"MatMul", "MatMulBnb4", "MatMulInteger", "MatMulNBits"})
_ALONG_ONE_AXIS = frozenset({"LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"})
_SKIP_NORMS = frozenset({"SkipLayerNormalization", "SkipSimplifiedLayerNormalization"})
_AXIS = -2

Facts = Mapping[ir.Value, Value]


def keep_last_position(model: ir.Model, names: Sequence[str] | None) -> None:
    """Cut the named outputs to their last position, as early in the graph as that gives the same numbers."""
    if not names:
        return
    graph, facts = model.graph, analyze(model)
    outputs = {value.name: value for value in graph.outputs}
    for name in names:
        if name not in outputs:
            raise invalid(f"last_position names {name!r}, which is not an output of the graph")
        if (rank := _rank(outputs[name], facts)) is not None and rank < 2:
            raise invalid(f"last_position names {name!r}, which has no axis of positions before its last axis")
        if outputs[name].producer() is None:
            raise invalid(f"last_position names {name!r}, which no node computes")
    wanted = {outputs[name] for name in names}
    narrowed = _narrowed_nodes(graph, wanted, facts)
    editor = Editor(model)
    cuts: dict[ir.Value, ir.Value] = {}
    for node in (node for node in list(graph) if node in narrowed):
        for index in narrowed[node]:
            value = node.inputs[index]
            if value is not None and value.producer() not in narrowed:
                cuts[value] = cuts.get(value) or _cut(editor, node, value)
                node.replace_input_with(index, cuts[value])
        for value in node.outputs:
            value.shape = _with_one_position(value.shape)
    for value in (value for value in outputs.values() if value in wanted and value.producer() not in narrowed):
        _cut_output(editor, value)


def _narrowed_nodes(graph: ir.Graph, wanted: set[ir.Value], facts: Facts) -> dict[ir.Node, list[int]]:
    """The nodes of whose results only the last position is read, each with its inputs that have positions."""
    narrowed: dict[ir.Node, list[int]] = {}
    for node in reversed(graph):
        uses = [use for value in node.outputs for use in value.uses()]
        shown = {value for value in node.outputs if value.is_graph_output()}
        is_only_last_read = shown <= wanted and all(index in narrowed.get(user, ()) for user, index in uses)
        if (uses or shown) and is_only_last_read and (inputs := _inputs_with_positions(node, facts)):
            narrowed[node] = inputs
    return narrowed


def _inputs_with_positions(node: ir.Node, facts: Facts) -> list[int] | None:
    """None unless the node computes each position from that position of these inputs alone."""
    if node.domain not in ("", "com.microsoft"):
        return None
    ranks = [rank for value in node.inputs if (rank := 0 if value is None else _rank(value, facts)) is not None]
    if len(ranks) < len(node.inputs):
        return None
    with_positions = [index for index, rank in enumerate(ranks) if rank >= 2]
    if node.op_type in _ELEMENTWISE:
        # Before opset 7, an attribute could align the operands in another way.
        return None if "axis" in node.attributes else with_positions
    if node.op_type in _PRODUCTS:
        has_row_zero_points = node.op_type == "MatMulInteger" and any(ranks[2:3])
        is_by_a_vector = node.op_type != "MatMulBnb4" and 1 not in with_positions
        return [0] if 0 in with_positions and not is_by_a_vector and not has_row_zero_points else None
    if node.op_type in _SKIP_NORMS or (node.op_type in _ALONG_ONE_AXIS and _axes(node) in ([-1], [ranks[0] - 1])):
        return with_positions
    if node.op_type == "ReduceMean" and node.attributes.get_int("keepdims", 1) != 0 and _axes(node) == [-1]:
        return with_positions
    return None


def _axes(node: ir.Node) -> list[int] | None:
    if node.op_type != "ReduceMean":
        return [node.attributes.get_int("axis", -1)]
    if len(node.inputs) > 1 and (axes := constant_of(node.inputs[1])) is not None:
        return axes.ravel().tolist()
    return list(node.attributes.get_ints("axes", ()))


def _rank(value: ir.Value, facts: Facts) -> int | None:
    if (known := facts.get(value)) is not None and known.shape is not None:
        return len(known.shape)
    return None if value.shape is None else len(value.shape)


def _cut(editor: Editor, before: ir.Node, value: ir.Value) -> ir.Value:
    bounds = {"starts": [-1], "ends": [np.iinfo(np.int64).max], "axes": [_AXIS]}
    if editor.opset < 10:
        return editor.insert(before, "Slice", [value], **bounds)
    return editor.insert(before, "Slice", [value, *(np.array(bound, np.int64) for bound in bounds.values())])


def _cut_output(editor: Editor, whole: ir.Value) -> None:
    graph, producer = editor.model.graph, whole.producer()
    assert producer is not None
    last = _cut(editor, producer, whole)
    graph.append(last.producer())  # type: ignore[arg-type]
    whole.name, last.name = last.name, whole.name
    last.type, last.shape = whole.type, _with_one_position(whole.shape)
    graph.outputs[:] = [last if value is whole else value for value in graph.outputs]


def _with_one_position(shape: ir.Shape | None) -> ir.Shape | None:
    return None if shape is None or len(shape) < 2 else ir.Shape([*shape[:_AXIS], 1, shape[-1]])
