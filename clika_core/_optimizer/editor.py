"""Node-by-node rewriting that keeps a model well formed."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from clika_core._frontend.files.naming import FreshNames
from clika_core._frontend.files.traversal import graphs_within, subgraphs_of, values_of
from clika_core._frontend.files.weights import to_array
from clika_core._ir.nodes import Value
from clika_core._optimizer.facts import Facts
from clika_core._types import Array

#: An array or a tensor becomes a new initializer, and None is an omitted input.
Operand: TypeAlias = "ir.Value | Array | np.generic | ir.TensorProtocol | None"


def constant_of(value: ir.Value | None) -> Array | None:
    """The read-only array of an initializer; None for any other value, and for one that a caller can override."""
    if value is None or not value.is_initializer() or value.is_graph_input() or value.const_value is None:
        return None
    return to_array(value.const_value)


class Editor:
    """Edits `model` on behalf of a rule that `rewrite` calls. The edits keep the names of the graph's outputs.

    Wherever a method takes inputs or results, each is an `onnx_ir.Value`, an array that becomes a new initializer, or
    None for an omitted one. Values that an edit leaves unused stay until the transform `remove_dead_code` runs.
    """

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        #: The version of ONNX's own operators.
        self.opset = model.opset_imports.get("", 0)
        self._changed = False
        self._facts = Facts.of(model)
        # onnx_ir takes time in proportion to a graph's outputs for each removal, so nodes leave in batches.
        self._removed: dict[ir.Node, None] = {}
        self._output_places: dict[ir.Value, list[int]] = {}

    def facts(self, value: ir.Value | None) -> Value:
        """What holds for a value whatever the inputs are, as `analyze` gives it. Unknown facts are None.

        The model is analyzed once for the whole `rewrite`. Of a value that is newer, or inside a subgraph, only a
        constant has facts.
        """
        if value is None:
            return Value("")
        if (array := constant_of(value)) is not None:
            return Value.of(array, value.name or "")
        return self._known.get(value) or Value(value.name or "")

    def change(self, node: ir.Node, op_type: str, inputs: Sequence[Operand], /, **attributes: Any) -> None:
        """Give a node another operator of its domain, other inputs, and only these attributes. Its outputs stay."""
        self.set_inputs(node, inputs)
        node.op_type = op_type
        node.attributes.clear()
        for attribute in ir.convenience.convert_attributes(attributes):
            node.attributes.add(attribute)

    def set_inputs(self, node: ir.Node, inputs: Sequence[Operand]) -> None:
        """Replace all the inputs of a node. There may be more or fewer than before."""
        values = self._inputs(node, inputs)
        node.resize_inputs(len(values))
        for index, value in enumerate(values):
            if node.inputs[index] is not value:
                node.replace_input_with(index, value)
        self._changed = True

    def insert(self, before: ir.Node, op_type: str, inputs: Sequence[Operand], /, **attributes: Any) -> ir.Value:
        """Add an ai.onnx node with one output just ahead of `before`, and return that output. It gets a new name."""
        first = next((value for value in inputs if isinstance(value, ir.Value)), before.outputs[0])
        output = ir.Value(name=self._names.like(f"{first.name}_{op_type}"))
        converted = ir.convenience.convert_attributes(attributes)
        before.prepend(
            ir.Node("", op_type, self._inputs(before, inputs), converted, outputs=[output], name=output.name)
        )
        self._changed = True
        return output

    def replace(self, node: ir.Node, results: Sequence[Operand]) -> None:
        """Remove a node, and use `results` wherever its outputs were used. None is for an output that has no use."""
        graph = _graph_of(node)
        for old, result in zip(node.outputs, results, strict=True):
            if result is None or not old.name:
                continue
            new = result if isinstance(result, ir.Value) else _add_initializer(graph, old.name, result)
            if old.is_graph_output():
                if new is result and not _can_become_output(new, graph):
                    if node.op_type == "Identity" and node.inputs[0] is new:
                        return
                    new = self.insert(node, "Identity", [new])
                self._hand_over_output(graph, old, new)
            for user, index in old.uses():
                user.replace_input_with(index, new)
        self.remove(node)

    def remove(self, node: ir.Node) -> None:
        """Remove a node whose outputs have no use. The rule is not called on it again."""
        node.resize_inputs(0)
        for subgraph in subgraphs_of(node):
            for inner in (inner for graph in graphs_within(subgraph) for inner in graph):
                inner.resize_inputs(0)
        self._removed[node] = None
        self._changed = True

    @functools.cached_property
    def _known(self) -> dict[ir.Value, Value]:
        self._flush()
        return self._facts.known()

    @functools.cached_property
    def _names(self) -> FreshNames:
        graphs = graphs_within(self.model.graph)
        return FreshNames({item.name for graph in graphs for item in (*graph, *values_of(graph))})

    def _inputs(self, node: ir.Node, operands: Sequence[Operand]) -> list[ir.Value | None]:
        return [
            operand
            if operand is None or isinstance(operand, ir.Value)
            else _add_initializer(_graph_of(node), self._names.like(f"{node.outputs[0].name}_input"), operand)
            for operand in operands
        ]

    def _hand_over_output(self, graph: ir.Graph, old: ir.Value, new: ir.Value) -> None:
        if old not in self._output_places:
            for index, output in enumerate(graph.outputs):
                self._output_places.setdefault(output, []).append(index)
        for index in self._output_places.pop(old):
            graph.outputs[index] = new
        new.name = old.name
        new.type, new.doc_string = old.type or new.type, old.doc_string
        new.shape = new.shape if old.shape is None else old.shape
        new.metadata_props.update(old.metadata_props)

    def _visit(self, graph: ir.Graph, rule: "Rule", op_types: Collection[str], backwards: bool) -> None:
        for node in reversed(graph) if backwards else graph:
            for subgraph in subgraphs_of(node):
                self._visit(subgraph, rule, op_types, backwards)
            wanted = not op_types or (node.op_type in op_types and not node.domain)
            if wanted and node not in self._removed:
                rule(self, node)
        self._flush()

    def _flush(self) -> None:
        by_graph: dict[ir.Graph, list[ir.Node]] = {}
        for node in self._removed:
            by_graph.setdefault(_graph_of(node), []).append(node)
        for graph, nodes in by_graph.items():
            graph.remove(nodes)
        self._removed.clear()


Rule: TypeAlias = Callable[[Editor, ir.Node], None]


def rewrite(model: ir.Model, rule: Rule, *op_types: str, backwards: bool = False) -> bool:
    """Call `rule(editor, node)` on each node of these ai.onnx operators, or of any operator if none is named.

    Nodes come in the graph's order, or from last to first with `backwards`. The nodes of a subgraph come before the
    node that holds it. Returns whether the rule changed anything through the editor, which is what a transform must
    return. An error of the rule passes through, and leaves the earlier edits in the model.
    """
    editor = Editor(model)
    editor._visit(model.graph, rule, frozenset(op_types), backwards)
    return editor._changed


def _graph_of(node: ir.Node) -> ir.Graph:
    assert node.graph is not None
    return node.graph


def _can_become_output(value: ir.Value, graph: ir.Graph) -> bool:
    return value.producer() is not None and value.graph is graph and not value.is_graph_output()


def _add_initializer(graph: ir.Graph, name: str, data: "Array | np.generic | ir.TensorProtocol") -> ir.Value:
    tensor = _to_tensor(np.asarray(data), name) if isinstance(data, np.ndarray | np.generic) else data
    shape = ir.Shape(tensor.shape.numpy())
    value = ir.Value(name=name, type=ir.TensorType(tensor.dtype), shape=shape, const_value=tensor)
    graph.initializers[name] = value
    return value


def _to_tensor(array: Array, name: str) -> ir.TensorProtocol:
    if array.dtype.kind in "OU":
        encoded = [text.encode() if isinstance(text, str) else text for text in array.ravel().tolist()]
        return ir.StringTensor(encoded, shape=ir.Shape(array.shape), name=name)
    view = array.view()
    view.flags.writeable = False
    return ir.Tensor(view, name=name)
