"""ModelProto to onnx_ir.Model.

onnx_ir's own reader refuses map types and sparse tensors, only logs an undefined name, and copies a weight on every
access. Repeated fields are sliced before a loop, which is faster than iterating over them.
"""

from collections import ChainMap
from collections.abc import Iterable
from typing import Any

import onnx
import onnx_ir as ir

from clika_core import _limits
from clika_core._errors import invalid, unsupported
from clika_core._frontend.files.fields import UNREAD, merge_opsets, read_metadata, read_type, text
from clika_core._frontend.files.initializers import read_initializers
from clika_core._frontend.files.tensors import ExternalSource, read_sparse_tensor, read_tensor
from clika_core._frontend.files.traversal import check_nesting, over_limit

# The key, in `meta`, that marks the empty graph which stands in for a model's missing one.
ABSENT = "clika.absent"

Scope = ChainMap[str, ir.Value]
_Kind = ir.AttributeType
_PLAIN_FIELDS = {_Kind.INT: "i", _Kind.FLOAT: "f", _Kind.INTS: "ints", _Kind.FLOATS: "floats"}
# For the oldest exporters, which leave an attribute's type out.
_KIND_OF_FIELD = {"s": _Kind.STRING, "strings": _Kind.STRINGS, "t": _Kind.TENSOR, "g": _Kind.GRAPH} | {
    field: kind for kind, field in _PLAIN_FIELDS.items()
}


def decode_model(proto: onnx.ModelProto, external: ExternalSource) -> ir.Model:
    """A model that shares nothing with the message."""
    decoder = _Decoder(external)
    model = ir.Model(
        decoder.graph(proto.graph, ChainMap()),
        ir_version=proto.ir_version,
        producer_name=text(proto.producer_name) or None,
        producer_version=text(proto.producer_version) or None,
        domain=text(proto.domain) or None,
        model_version=proto.model_version or None,
        doc_string=text(proto.doc_string) or None,
        metadata_props=read_metadata(proto.metadata_props),
    )
    model.opset_imports.update(_opsets(proto.opset_import))
    for function in map(decoder.function, proto.functions):
        if model.functions.setdefault(function.identifier(), function) is not function:
            raise invalid(f"the function {function.name!r} of the domain {function.domain!r} is defined twice")
    if proto.training_info or proto.configuration:
        model.meta[UNREAD] = onnx.ModelProto(training_info=proto.training_info, configuration=proto.configuration)
    if not proto.HasField("graph"):
        model.graph.meta[ABSENT] = True
    return model


def _opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    """Another domain than ONNX's own counts as not imported if its entry has no version."""
    opsets = merge_opsets((text(entry.domain), entry.version) for entry in imports)
    return {domain: version for domain, version in opsets.items() if version > 0 or not domain}


class _Decoder:
    def __init__(self, external: ExternalSource) -> None:
        self._external = external
        self._tensor_types: dict[bytes, tuple[ir.DataType, ir.Shape | None]] = {}

    def graph(self, proto: onnx.GraphProto, outer: Scope) -> ir.Graph:
        check_nesting(len(outer.maps) - 1)
        scope = outer.new_child()
        tensors, node_protos = read_initializers(proto, self._external)
        inputs = [
            self._annotate(_define(scope, info.name, "an input"), info)
            for info in proto.input
            if not (info.name in tensors and info.name in scope.maps[0])  # Listed again along with its initializer.
        ]
        declared = {value for value in inputs if value.type is not None}
        initializers = [_initializer(scope, name, tensor) for name, tensor in tensors.items()]
        nodes = self._nodes(node_protos, proto.value_info, scope)
        outputs = [_output(scope, info.name, nodes) for info in proto.output]
        for value, info in zip(outputs, proto.output, strict=True):
            if value not in declared:  # An input that is also an output takes what the input declares.
                self._annotate(value, info)
        graph = ir.Graph(
            inputs,
            outputs,
            nodes=nodes,
            initializers=initializers,
            name=text(proto.name) or None,
            doc_string=text(proto.doc_string) or None,
            metadata_props=read_metadata(proto.metadata_props),
        )
        if proto.quantization_annotation:
            graph.meta[UNREAD] = onnx.GraphProto(quantization_annotation=proto.quantization_annotation)
        return graph

    def function(self, proto: onnx.FunctionProto) -> ir.Function:
        scope: Scope = ChainMap()
        inputs = [_define(scope, name, f"an input of the function {proto.name!r}") for name in proto.input]
        nodes = self._nodes(list(proto.node), proto.value_info, scope)
        body = ir.Graph(
            inputs,
            [_output(scope, name, nodes) for name in proto.output],
            nodes=nodes,
            opset_imports=_opsets(proto.opset_import),
            doc_string=text(proto.doc_string) or None,
            metadata_props=read_metadata(proto.metadata_props),
        )
        attributes = [ir.Attr(text(name), _Kind.UNDEFINED, None) for name in proto.attribute]
        attributes += [self._attribute(default, ChainMap()) for default in proto.attribute_proto]
        domain = "" if proto.domain == "ai.onnx" else text(proto.domain)
        return ir.Function(domain, text(proto.name), text(proto.overload), graph=body, attributes=attributes)

    def _nodes(self, nodes: list[onnx.NodeProto], infos: Iterable[onnx.ValueInfoProto], scope: Scope) -> list[ir.Node]:
        if len(nodes) > _limits.MAX_NODES:
            raise over_limit("the number of nodes", len(nodes), _limits.MAX_NODES)
        # Every output is defined before any input is looked up, because the nodes may come in any order.
        outputs = [
            [_define(scope, name, "the output of a node") if name else ir.Value(name="") for name in node.output[:]]
            for node in nodes
        ]
        for info in infos:
            value = scope.maps[0].get(info.name)
            if value is not None and value.type is None:
                self._annotate(value, info)
        return [self._node(node, values, scope) for node, values in zip(nodes, outputs, strict=True)]

    def _node(self, proto: onnx.NodeProto, outputs: list[ir.Value], scope: Scope) -> ir.Node:
        try:
            inputs = [scope[name] if name else None for name in proto.input[:]]
        except KeyError as error:
            raise invalid(
                f"{proto.op_type} node {proto.name!r} reads {error}, which no input, initializer or node defines"
            ) from None
        attributes = [self._attribute(attribute, scope) for attribute in proto.attribute[:]]
        node = ir.Node(
            text(proto.domain),
            text(proto.op_type),
            inputs,
            attributes,
            outputs=outputs,
            overload=text(proto.overload),
            name=text(proto.name),
            doc_string=text(proto.doc_string) or None,
            metadata_props=read_metadata(proto.metadata_props),
        )
        if attributes and len(node.attributes) != len(attributes):
            names = ", ".join(attribute.name for attribute in attributes)
            raise invalid(f"{proto.op_type} node {proto.name!r} has an attribute twice, among: {names}")
        if proto.device_configurations:
            node.meta[UNREAD] = onnx.NodeProto(device_configurations=proto.device_configurations)
        return node

    def _attribute(self, proto: onnx.AttributeProto, scope: Scope) -> ir.Attr:
        name, kind, doc_string = text(proto.name), _kind_of(proto), text(proto.doc_string) or None
        if proto.ref_attr_name:
            return ir.Attr(name, kind, None, text(proto.ref_attr_name), doc_string=doc_string)
        value = self._attribute_value(proto, kind, scope)
        if kind is _Kind.SPARSE_TENSOR:
            name, kind = "value" if name == "sparse_value" else name, _Kind.TENSOR
        return ir.Attr(name, kind, value, doc_string=doc_string)

    def _attribute_value(self, proto: onnx.AttributeProto, kind: ir.AttributeType, scope: Scope) -> Any:
        if kind in _PLAIN_FIELDS:
            field = getattr(proto, _PLAIN_FIELDS[kind])
            return field if isinstance(field, int | float) else field[:]
        owner = f"attribute {proto.name!r}"
        match kind:
            case _Kind.STRING:
                return proto.s.decode(errors="surrogateescape")
            case _Kind.STRINGS:
                return [item.decode(errors="surrogateescape") for item in proto.strings[:]]
            case _Kind.TENSOR:
                return read_tensor(proto.t, self._external)
            case _Kind.TENSORS:
                return [read_tensor(item, self._external) for item in proto.tensors]
            case _Kind.SPARSE_TENSOR:
                return read_sparse_tensor(proto.sparse_tensor, self._external)
            case _Kind.GRAPH:
                return self.graph(proto.g, scope)
            case _Kind.GRAPHS:
                return [self.graph(item, scope) for item in proto.graphs]
            case _Kind.TYPE_PROTO:
                return ir.TypeAndShape(*read_type(proto.tp, owner))
            case _Kind.TYPE_PROTOS:
                return [ir.TypeAndShape(*read_type(item, owner)) for item in proto.type_protos]
            case _Kind.UNDEFINED:
                raise invalid(f"{owner} has neither a type nor a value")
        raise unsupported(f"{owner} has the type {kind.name}")

    def _annotate(self, value: ir.Value, info: onnx.ValueInfoProto) -> ir.Value:
        key = info.type.SerializeToString()
        if (known := self._tensor_types.get(key)) is not None:
            # The frozen shape can be shared. The type cannot: setting a value's dtype changes it in place.
            value.type, value.shape = ir.TensorType(known[0]), known[1]
        elif key:
            kind, shape = read_type(info.type, repr(value.name))
            if kind is not None or value.type is None:
                value.type, value.shape = kind, shape
            if type(kind) is ir.TensorType and kind.denotation is None:
                self._tensor_types[key] = kind.dtype, shape
        value.doc_string = text(info.doc_string) or value.doc_string
        if metadata := read_metadata(info.metadata_props):
            value.metadata_props.update(metadata)
        return value


def _kind_of(proto: onnx.AttributeProto) -> ir.AttributeType:
    if proto.type:
        return _Kind(proto.type)
    fields = (field.name for field, _ in proto.ListFields())
    return next((_KIND_OF_FIELD[field] for field in fields if field in _KIND_OF_FIELD), _Kind.UNDEFINED)


def _define(scope: Scope, name: str, role: str) -> ir.Value:
    if not name:
        raise invalid(f"{role} has no name")
    values = scope.maps[0]
    if name in values:
        raise invalid(f"the value {name!r} is defined twice, the second time as {role}")
    value = values[name] = ir.Value(name=text(name))
    return value


def _initializer(scope: Scope, name: str, tensor: ir.TensorProtocol) -> ir.Value:
    value = scope.maps[0].get(name) or _define(scope, name, "an initializer")
    if value.type is None or isinstance(value.type, ir.SparseTensorType):
        value.type, value.shape = ir.TensorType(tensor.dtype), ir.Shape(tensor.shape.numpy(), frozen=True)
    value.const_value = tensor
    return value


def _output(scope: Scope, name: str, nodes: list[ir.Node]) -> ir.Value:
    if name not in scope:
        raise invalid(f"the output {name!r} is defined by no input, initializer or node")
    if name in scope.maps[0]:
        return scope[name]
    # A subgraph may not return an outer value directly, yet some exporters make it do so.
    nodes.append(ir.Node("", "Identity", [scope[name]], outputs=[ir.Value(name=text(name))], name=""))
    return nodes[-1].outputs[0]
