"""Copies of models and graphs that share only the weights. A copy can inline the local functions as it goes.

Unlike onnx_ir's `clone`, this takes nodes in any order, and gives each value a type object of its own.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence

import attrs
import onnx_ir as ir

from clika_core import _limits
from clika_core._errors import invalid
from clika_core._frontend.files.traversal import check_nesting, describe, over_limit

Functions = Mapping[ir.OperatorIdentifier, ir.Function]
_Kind = ir.AttributeType


def copy_model(model: ir.Model, *, inline: bool = False) -> ir.Model:
    """With `inline`, each call of a local function becomes its body, whose nodes have its opset as their `version`."""
    graph = _Copier(model.functions if inline else {}).graph(model.graph, _Frame(), 0)
    result = ir.Model(
        graph,
        ir_version=model.ir_version,
        producer_name=model.producer_name,
        producer_version=model.producer_version,
        domain=model.domain,
        model_version=model.model_version,
        doc_string=model.doc_string,
        functions=[] if inline else [_copy_function(function) for function in model.functions.values()],
        metadata_props=dict(model.metadata_props),
    )
    result.meta.update(model.meta)
    return result


def _copy_function(function: ir.Function) -> ir.Function:
    body = _Copier({}).graph(function.graph, _Frame(), 0)
    return ir.Function(*function.identifier(), graph=body, attributes=list(function.attributes.values()))


def _copy_type(kind: ir.TypeProtocol | None) -> ir.TypeProtocol | None:
    if type(kind) is ir.TensorType:  # Nearly always, and ten times as fast.
        return ir.TensorType(kind.dtype, denotation=kind.denotation)
    return kind and copy.deepcopy(kind)


@attrs.frozen
class _Frame:
    """The main graph, or one call of a function: what the names inside it stand for in the copy."""

    values: dict[ir.Value | None, ir.Value | None] = attrs.Factory(lambda: {None: None})
    # Each attribute of the call, with the frame in which the graphs it holds are to be read.
    arguments: dict[str, tuple[ir.Attr, _Frame]] | None = None
    opsets: Mapping[str, int] = attrs.Factory(dict)
    prefix: str = ""

    def define(self, value: ir.Value) -> ir.Value:
        twin = self.values[value] = ir.Value(
            name=value.name and self.prefix + value.name,
            type=_copy_type(value.type),
            shape=value.shape if value.shape is None or value.shape.frozen else value.shape.copy(),
            const_value=value.const_value,
            doc_string=value.doc_string,
            metadata_props=dict(value.metadata_props) or None,
        )
        return twin

    def find(self, values: Sequence[ir.Value | None], reader: ir.Node | None) -> list[ir.Value | None]:
        try:
            return [self.values[value] for value in values]
        except KeyError as error:
            who = "the graph returns" if reader is None else f"{describe(reader)} reads"
            raise invalid(f"{who} {error.args[0].name!r}, which no input, initializer or node defines") from None


class _Copier:
    def __init__(self, inlined: Functions) -> None:
        self._inlined = inlined
        self._count = 0

    def graph(self, graph: ir.Graph, frame: _Frame, depth: int) -> ir.Graph:
        inputs = {value: frame.define(value) for value in graph.inputs}
        initializers = [inputs.get(value) or frame.define(value) for value in graph.initializers.values()]
        nodes = self._nodes(graph, frame, {}, depth)
        outputs = [value for value in frame.find(graph.outputs, None) if value is not None]
        result = ir.Graph(
            [inputs[value] for value in graph.inputs],
            outputs,
            nodes=nodes,
            initializers=initializers,
            name=graph.name,
            doc_string=graph.doc_string,
            opset_imports=dict(graph.opset_imports),
            metadata_props=dict(graph.metadata_props),
        )
        result.meta.update(graph.meta)
        return result

    def _nodes(self, graph: ir.Graph, frame: _Frame, given: dict[ir.Value, ir.Value], depth: int) -> list[ir.Node]:
        """Copies of the nodes. Those that define a key of `given` define its value instead."""
        check_nesting(depth)
        self._count += len(graph)
        if self._count > _limits.MAX_NODES:
            raise over_limit("the number of nodes", self._count, _limits.MAX_NODES)
        frame.values.update(given.items())
        outputs = [[given.get(value) or frame.define(value) for value in node.outputs] for node in graph]
        nodes = []
        for node, results in zip(graph, outputs, strict=True):
            if self._inlined and (function := self._inlined.get(node.op_identifier())) is not None:
                nodes += self._call(node, function, results, frame, depth + 1)
            else:
                nodes.append(self._node(node, results, frame, depth))
        return nodes

    def _node(self, node: ir.Node, outputs: list[ir.Value], frame: _Frame, depth: int) -> ir.Node:
        attributes = [self._attribute(name, *bound, depth) for name, bound in _bind(node, frame).items()]
        twin = ir.Node(
            node.domain,
            node.op_type,
            frame.find(node.inputs, node),
            attributes,
            outputs=outputs,
            overload=node.overload,
            version=frame.opsets.get(node.domain),
            name=node.name and frame.prefix + node.name,
            doc_string=node.doc_string,
            metadata_props=dict(node.metadata_props) or None,
        )
        if node.meta.data:
            twin.meta.update(node.meta)
        return twin

    def _attribute(self, name: str, attribute: ir.Attr, frame: _Frame, depth: int) -> ir.Attr:
        kind, value = attribute.type, attribute.value
        if kind is _Kind.GRAPH and value is not None:
            value = self.graph(value, frame, depth + 1)
        elif kind is _Kind.GRAPHS and value is not None:
            value = [self.graph(graph, frame, depth + 1) for graph in value]
        elif name == attribute.name:
            return attribute
        return ir.Attr(name, kind, value, attribute.ref_attr_name, doc_string=attribute.doc_string)

    def _call(
        self, call: ir.Node, function: ir.Function, results: list[ir.Value], caller: _Frame, depth: int
    ) -> list[ir.Node]:
        for what, found, declared in ("inputs", call.inputs, function.inputs), ("outputs", results, function.outputs):
            if len(found) > len(declared):
                raise invalid(f"{describe(call)} has {len(found)} {what}, but its function has {len(declared)}")
        defaults = {name: (value, _Frame()) for name, value in function.attributes.items() if value.value is not None}
        frame = _Frame(
            arguments=defaults | _bind(call, caller),
            opsets=function.opset_imports,
            prefix=f"{caller.prefix}{call.name or function.name}/",
        )
        frame.values.update(dict.fromkeys(function.inputs))
        frame.values.update(zip(function.inputs, caller.find(call.inputs, call), strict=False))
        wanted = [(inner, outer) for inner, outer in zip(function.outputs, results, strict=False) if outer.name]
        given = {inner: outer for inner, outer in wanted if inner.producer() is not None}
        nodes = self._nodes(function.graph, frame, given, depth)
        # A function may return one of its inputs, or one value twice.
        for inner, outer in wanted:
            if given.get(inner) is not outer:
                nodes.append(ir.Node("", "Identity", frame.find([inner], call), outputs=[outer], name=""))
        return nodes


def _bind(node: ir.Node, frame: _Frame) -> dict[str, tuple[ir.Attr, _Frame]]:
    """A node's attributes with references resolved. One that refers to an attribute the call lacks is left out."""
    bound = {}
    for name, attribute in node.attributes.data.items():
        if frame.arguments is None or attribute.ref_attr_name is None:
            bound[name] = attribute, frame
        elif attribute.ref_attr_name in frame.arguments:
            bound[name] = frame.arguments[attribute.ref_attr_name]
    return bound
