"""What ONNX's operator schemas know: result types for operators without a shape rule, and function bodies."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from clika_core._compiler.flat import Scope
from clika_core._ir.dims import Dim
from clika_core._ir.graph import FlatGraph, subgraphs
from clika_core._ir.nodes import Node, Value
from clika_core.ops._contents import MAX_ELEMENTS

Claim = tuple[np.dtype | None, tuple[Dim | None, ...] | None]

# Bernoulli's body gives 1 with probability 1 - p. The others take the variance as E[x*x] - E[x]**2, which cancels.
_MISLEADING_BODIES = {"Bernoulli", "LayerNormalization", "GroupNormalization", "MeanVarianceNormalization"}


@functools.lru_cache(1024)
def schema_of(op_type: str, domain: str) -> onnx.defs.OpSchema | None:
    return onnx.defs.get_schema(op_type, domain=domain) if onnx.defs.has(op_type, domain) else None


def claims(node: Node) -> list[Claim]:
    """The type and shape that ONNX's inference expects of each output. A run checks them."""
    unknown: list[Claim] = [(None, None)] * len(node.outputs)
    schema = schema_of(node.op_type, node.domain)
    inputs = {f"x{i}": value for i, value in enumerate(node.inputs) if value is not None}
    if schema is None or subgraphs(node) or any(value.dtype is None for value in inputs.values()):
        return unknown
    known = {str(dim): dim for value in inputs.values() for dim in value.shape or ()}
    try:
        small = {name: v.constant for name, v in inputs.items() if v.constant is not None}
        data = {name: onnx.numpy_helper.from_array(a) for name, a in small.items() if a.size <= MAX_ELEMENTS}
        types = {name: _type_proto(value) for name, value in inputs.items()}
        inferred = onnx.shape_inference.infer_node_outputs(schema, _node_proto(node, schema), types, data)
    except Exception:  # An invalid node is its kernel's to report, with the real inputs at hand.
        return unknown
    return [_claim(inferred.get(f"y{i}"), known) for i in range(len(node.outputs))]


def function_body(node: Node) -> FlatGraph | None:
    """The operator's definition in terms of others, with an input and output for each of the node's."""
    schema = schema_of(node.op_type, node.domain)
    if schema is None or subgraphs(node) or not node.attributes.keys() <= schema.attributes.keys():
        return None
    proto = _node_proto(node, schema)
    given = {attribute.name for attribute in proto.attribute}
    defaults = [a.default_value for name, a in schema.attributes.items() if name not in given and a.default_value.type]
    proto.attribute.extend(defaults)
    serialized = _serialized_body(schema, proto, node)
    if not serialized:
        return None
    function = onnx.FunctionProto.FromString(serialized)
    # The body leaves out the optional outputs that the node does not ask for.
    formal_outputs, made = list(function.output), {name for inner in function.node for name in inner.output}
    function.output[:] = [name for name in formal_outputs if name in made]
    body = ir.serde.deserialize_function(function)
    actual = {attribute.name: ir.serde.deserialize_attribute(attribute) for attribute in proto.attribute}
    scope = Scope({"": onnx.defs.onnx_opset_version(), **body.opset_imports})
    for position, formal in enumerate(body.inputs):
        if node.input(position) is None:
            for user, slot in tuple(formal.uses()):
                user.replace_input_with(slot, None)
        scope.graph.inputs.append(scope.define(formal))
    for inner in ir.traversal.RecursiveGraphIterator(body):
        for reference in [attribute for attribute in inner.attributes.values() if attribute.ref_attr_name]:
            del inner.attributes[reference.name]
            if value := actual.get(reference.ref_attr_name or ""):
                inner.attributes[reference.name] = ir.Attr(reference.name, value.type, value.value)
    for inner in body:
        scope.add(inner)
    results = {output.name: scope.values[output] for output in body.outputs}
    scope.graph.outputs = [results.get(name) or Value("") for name in formal_outputs]
    return scope.graph


def has_function_body(node: Node) -> bool:
    schema: Any = schema_of(node.op_type, node.domain)
    if schema is None or node.operator in _MISLEADING_BODIES:
        return False
    return bool(schema.has_function or schema.has_context_dependent_function)


def _serialized_body(schema: Any, proto: onnx.NodeProto, node: Node) -> bytes | None:
    if schema.has_function:
        return schema.get_function_with_opset_version(max(schema.function_opset_versions))
    if not schema.has_context_dependent_function or any(v is not None and v.dtype is None for v in node.inputs):
        return None
    types = [(onnx.TypeProto() if value is None else _type_proto(value)).SerializeToString() for value in node.inputs]
    version = max(schema.context_dependent_function_opset_versions)
    try:
        return schema.get_context_dependent_function_with_opset_version(version, proto.SerializeToString(), types)
    except (RuntimeError, ValueError):  # ONNX has no body for these types or attributes.
        return None


def _node_proto(node: Node, schema: onnx.defs.OpSchema) -> onnx.NodeProto:
    proto = onnx.helper.make_node(
        node.op_type,
        ["" if value is None else f"x{i}" for i, value in enumerate(node.inputs)],
        ["" if value is None else f"y{i}" for i, value in enumerate(node.outputs)],
        domain=node.domain,
    )
    for name, value in node.attributes.items():
        given = onnx.numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
        kind: Any = schema.attributes[name].type
        proto.attribute.append(onnx.helper.make_attribute(name, given, attr_type=kind.value))
    return proto


def _type_proto(value: Value) -> onnx.TypeProto:
    assert value.dtype is not None
    shape = None if value.shape is None else [dim if isinstance(dim, int) else str(dim) for dim in value.shape]
    return onnx.helper.make_tensor_type_proto(onnx.helper.np_dtype_to_tensor_dtype(value.dtype), shape)


def _claim(proto: onnx.TypeProto | None, known: dict[str, Dim]) -> Claim:
    if proto is None or not proto.tensor_type.elem_type:
        return None, None
    tensor = proto.tensor_type
    dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type))
    if not tensor.HasField("shape"):
        return dtype, None
    sizes = (d.dim_value if d.HasField("dim_value") else known.get(d.dim_param) for d in tensor.shape.dim)
    return dtype, tuple(None if isinstance(size, int) and size < 0 else size for size in sizes)
