"""onnx_ir.Model to ModelProto, with no change to the model. The counterpart of `decoding`."""

from typing import Any

import onnx
import onnx_ir as ir

from clika_core._errors import invalid
from clika_core._frontend.files.decoding import ABSENT
from clika_core._frontend.files.fields import UNREAD, write_notes, write_type
from clika_core._frontend.files.naming import value_renames
from clika_core._frontend.files.tensors import ExternalSink, write_tensor
from clika_core._frontend.files.traversal import values_of

_Kind = ir.AttributeType


def encode_model(model: ir.Model, external: ExternalSink) -> onnx.ModelProto:
    proto = onnx.ModelProto(
        ir_version=model.ir_version,
        producer_name=model.producer_name or None,
        producer_version=model.producer_version or None,
        domain=model.domain or None,
        model_version=model.model_version or None,
        opset_import=_opset_ids(model.opset_imports),
    )
    _write_extras(proto, model)
    if ABSENT not in model.graph.meta:
        encoder = _Encoder(model.graph, external)
        encoder.graph(proto.graph, model.graph)
        if model.ir_version < 4:
            encoder.list_initializers_as_inputs(proto.graph, model.graph)
    for function in model.functions.values():
        _Encoder(function.graph, external).function(proto.functions.add(), function)
    return proto


def _opset_ids(opsets: dict[str, int]) -> list[onnx.OperatorSetIdProto]:
    return [onnx.OperatorSetIdProto(domain=domain, version=version) for domain, version in opsets.items()]


def _write_extras(proto: Any, source: ir.Model | ir.Graph | ir.Node) -> None:
    write_notes(proto, source)
    if UNREAD in source.meta:
        proto.MergeFrom(source.meta[UNREAD])


def _is_annotated(value: ir.Value) -> bool:
    return bool(value.name and (value.type is not None or value.doc_string or value.metadata_props))


class _Encoder:
    """Writes one graph or function, with the subgraphs inside it."""

    def __init__(self, root: ir.Graph, external: ExternalSink) -> None:
        self._renames = value_renames(root, across_subgraphs=False)
        self._external = external

    def graph(self, proto: onnx.GraphProto, graph: ir.Graph) -> None:
        proto.name = graph.name or "graph"  # ONNX requires a name.
        _write_extras(proto, graph)
        for value in graph.inputs:
            self._value_info(proto.input.add(), value)
        for value in graph.outputs:
            self._value_info(proto.output.add(), value)
        for value in graph.initializers.values():
            if value.const_value is None:
                raise invalid(f"the initializer {value.name!r} has no data")
            write_tensor(proto.initializer.add(), value.const_value, self._name(value), self._external)
        for node in graph:
            self._node(proto.node.add(), node)
            for value in node.outputs:
                if _is_annotated(value) and not value.is_graph_output():
                    self._value_info(proto.value_info.add(), value)

    def list_initializers_as_inputs(self, proto: onnx.GraphProto, graph: ir.Graph) -> None:
        """Below IR version 4, ONNX requires it."""
        for value, tensor in zip(graph.initializers.values(), proto.initializer, strict=True):
            if not value.is_graph_input():
                proto.input.append(onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))

    def function(self, proto: onnx.FunctionProto, function: ir.Function) -> None:
        proto.domain, proto.name = function.domain, function.name
        if function.overload:
            proto.overload = function.overload
        write_notes(proto, function)
        proto.opset_import.extend(_opset_ids(function.opset_imports))
        proto.input.extend(map(self._name, function.inputs))
        proto.output.extend(map(self._name, function.outputs))
        for attribute in function.attributes.values():
            if attribute.value is None:
                proto.attribute.append(attribute.name)
            else:
                self._attribute(proto.attribute_proto.add(), attribute)
        for node in function:
            self._node(proto.node.add(), node)
        for value in filter(_is_annotated, values_of(function.graph)):
            self._value_info(proto.value_info.add(), value)

    def _name(self, value: ir.Value | None) -> str:
        return "" if value is None else self._renames.get(value, value.name or "")

    def _value_info(self, proto: onnx.ValueInfoProto, value: ir.Value) -> None:
        proto.name = self._name(value)
        write_type(proto.type, value.type, value.shape)
        write_notes(proto, value)

    def _node(self, proto: onnx.NodeProto, node: ir.Node) -> None:
        proto.op_type = node.op_type
        for field in ("name", "domain", "overload"):
            if content := getattr(node, field):
                setattr(proto, field, content)
        proto.input.extend(map(self._name, node.inputs))
        proto.output.extend(map(self._name, node.outputs))
        for attribute in node.attributes.values():
            self._attribute(proto.attribute.add(), attribute)
        _write_extras(proto, node)

    def _attribute(self, proto: onnx.AttributeProto, attribute: ir.Attr) -> None:
        proto.name, proto.type = attribute.name, onnx.AttributeProto.AttributeType.Value(attribute.type.name)
        if attribute.doc_string:
            proto.doc_string = attribute.doc_string
        if attribute.ref_attr_name is not None:
            proto.ref_attr_name = attribute.ref_attr_name
            return
        value = attribute.value
        match attribute.type:
            case _Kind.STRING:
                proto.s = _to_bytes(value)
            case _Kind.STRINGS:
                proto.strings.extend(map(_to_bytes, value))
            case _Kind.TENSOR:
                write_tensor(proto.t, value, None, self._external)
            case _Kind.TENSORS:
                for tensor in value:
                    write_tensor(proto.tensors.add(), tensor, None, self._external)
            case _Kind.GRAPH:
                self.graph(proto.g, value)
            case _Kind.GRAPHS:
                for graph in value:
                    self.graph(proto.graphs.add(), graph)
            case _Kind.TYPE_PROTO:
                write_type(proto.tp, value.type, value.shape)
            case _:
                ir.serde.serialize_attribute_into(proto, attribute)


def _to_bytes(value: str | bytes) -> bytes:
    return value if isinstance(value, bytes) else value.encode(errors="surrogateescape")
