"""Turns an onnx_ir graph into plain nodes in their newest form. Every plan of a graph starts from this."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import onnx_ir as ir

from clika_core._compiler.normalize import normalize
from clika_core._errors import invalid
from clika_core._frontend.files.specs import spec_of
from clika_core._frontend.files.weights import to_array
from clika_core._ir.graph import FlatGraph, subgraphs
from clika_core._ir.nodes import Node, Value
from clika_core._plugins.operators import Operator
from clika_core._plugins.registry import installed


class Scope:
    """Converts the values and nodes of one graph. `custom` has the operators that are not built in."""

    def __init__(
        self, opsets: Mapping[str, int], outer: Scope | None = None, custom: Mapping[str, Operator] | None = None
    ) -> None:
        self.values: dict[ir.Value, Value] = {}
        self.graph = FlatGraph()
        self._opsets, self._outer = opsets, outer
        self._custom = installed().operators() if custom is None else custom

    def convert(self, graph: ir.Graph, overridden: Collection[str] = ()) -> FlatGraph:
        """An input that has an initializer is a constant, unless it is `overridden`."""
        for source in graph.inputs:
            if source.const_value is None or source.name in overridden or self._outer:
                self.graph.inputs.append(self.define(source))
                self.graph.input_specs.append(spec_of(source))
        for source in graph.initializers.values():
            if source not in self.values and source.const_value is not None:
                self.values[source] = Value.of(to_array(source.const_value), source.name or "")
        for index, node in enumerate(graph):
            self.add(node, index)
        self.graph.outputs = [self.find(output) for output in graph.outputs]
        self.graph.output_specs = [spec_of(output) for output in graph.outputs]
        return self.graph

    def define(self, source: ir.Value) -> Value:
        self.values[source] = Value(source.name or "")
        return self.values[source]

    def find(self, source: ir.Value) -> Value:
        if source not in self.values:
            if self._outer is None:
                raise invalid(f"value {source.name!r} is used before anything defines it")
            outer = self._outer.find(source)
            if outer.constant is not None:
                self.values[source] = outer
            else:
                self.graph.captures.append(outer)
                self.graph.inputs.append(self.define(source))
        return self.values[source]

    def add(self, source: ir.Node, index: int = -1, attributes: Iterable[ir.Attr] | None = None) -> None:
        plain = {a.name: self._plain(a) for a in (source.attributes.values() if attributes is None else attributes)}
        if source.op_type == "Constant" and not source.domain and plain.keys() == {"value"}:
            self.values[source.outputs[0]] = Value.of(plain["value"], source.outputs[0].name or "")
            return
        inputs = [None if value is None else self.find(value) for value in source.inputs]
        while inputs and inputs[-1] is None:
            inputs.pop()
        outputs = [None if value.name == "" and not value.uses() else self.define(value) for value in source.outputs]
        whole = Node(source.op_type, inputs, outputs, plain, source.domain, source.name or "")
        for node in normalize(whole, self._opsets.get(source.domain, 1), self._custom):
            node.name, node.index = source.name or "", index
            node.captures = [value for body in subgraphs(node).values() for value in body.captures]
            self.graph.nodes.append(node)

    def _plain(self, attribute: ir.Attr) -> Any:
        def convert(value: Any) -> Any:
            if isinstance(value, int | float | str):
                return value
            if isinstance(value, ir.Graph):
                return Scope(self._opsets, self, self._custom).convert(value)
            if isinstance(value, bytes):
                return value.decode(errors="surrogateescape")
            return value if isinstance(value, ir.TypeAndShape) else to_array(value)

        if attribute.type in (ir.AttributeType.INTS, ir.AttributeType.FLOATS):
            return tuple(attribute.value)
        value = attribute.value
        return tuple(map(convert, value)) if isinstance(value, list | tuple) else convert(value)
