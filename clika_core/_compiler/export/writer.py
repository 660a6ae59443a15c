"""Collects ONNX nodes in one opset, and refuses a node that the opset's schema does not allow."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.defs import OpSchema

from clika_core._frontend.files.naming import FreshNames
from clika_core._ir.nodes import Value
from clika_core._types import Array


class Inexpressible(Exception):
    """The opset cannot say what a node means. The message continues a sentence that starts with the node."""


class Writer:
    """`ports` are named first, so that a model's inputs and outputs keep their names wherever those differ."""

    def __init__(self, opsets: Mapping[str, int], ports: Iterable[Value]) -> None:
        self.opsets, self.opset = opsets, opsets[""]
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[str, Array] = {}
        self._value_names, self._node_names = _UniqueNames(), _UniqueNames()
        self._names = {value: self._value_names.take(value.name) for value in ports}
        # By the identity of the array, which `constants` keeps alive: several values may hold one weight.
        self._constant_names: dict[int, str] = {}

    def compute(self, op_type: str, *inputs: Value | None, dtype: Any = None, **attributes: Any) -> Value:
        """The result of a helper node. It has the type of the first input, unless `dtype` is given."""
        assert inputs[0] is not None
        result = Value(op_type, inputs[0].dtype if dtype is None else np.dtype(dtype))
        self.add(op_type, inputs, [result], attributes)
        return result

    def add(
        self,
        op_type: str,
        inputs: Sequence[Value | None],
        outputs: Sequence[Value | None],
        attributes: Mapping[str, Any],
        domain: str = "",
        name: str = "",
    ) -> None:
        """Write a node that is given in its operator's newest form."""
        inputs, outputs, attributes = _trimmed(inputs), _trimmed(outputs), dict(attributes)
        schema = _schema_of(op_type, domain, self.opsets[domain])
        if schema is not None:
            _fit_to_older_form(schema, inputs, attributes)
            _check_operands(schema.inputs, inputs, "input")
            _check_operands(schema.outputs, outputs, "output")
        names = [[self._name_of(value) for value in values] for values in (inputs, outputs)]
        proto = onnx.helper.make_node(op_type, names[0], names[1], self._node_names.take(name or op_type))
        proto.domain = domain
        proto.attribute.extend(_attribute(key, value, schema) for key, value in attributes.items())
        self.nodes.append(proto)

    def declaration(self, value: Value) -> onnx.ValueInfoProto:
        assert value.dtype is not None and value.shape is not None
        shape = [size if isinstance(size, int) else str(size) for size in value.shape]
        return onnx.helper.make_tensor_value_info(self._name_of(value), type_code(value.dtype), shape)

    def _name_of(self, value: Value | None) -> str:
        if value is None:
            return ""
        if value.constant is not None:
            if id(value.constant) not in self._constant_names:
                name = self._constant_names[id(value.constant)] = self._value_names.take(value.name or "constant")
                self.constants[name] = value.constant
            return self._constant_names[id(value.constant)]
        if value not in self._names:
            self._names[value] = self._value_names.take(value.name)
        return self._names[value]


class _UniqueNames:
    def __init__(self) -> None:
        self._taken: set[str] = set()
        self._fresh = FreshNames(self._taken)

    def take(self, wanted: str) -> str:
        name = wanted if wanted and wanted not in self._taken else self._fresh.like(wanted or "value")
        self._taken.add(name)
        return name


def type_code(dtype: np.dtype) -> int:
    return onnx.helper.np_dtype_to_tensor_dtype(dtype)


def _trimmed(values: Sequence[Value | None]) -> list[Value | None]:
    trimmed = list(values)
    while trimmed and trimmed[-1] is None:
        trimmed.pop()
    return trimmed


def _schema_of(op_type: str, domain: str, version: int) -> OpSchema | None:
    """None for an operator of a domain that ONNX does not define, which is written as it is."""
    if domain and not onnx.defs.has(op_type, domain):
        return None
    if not onnx.defs.has(op_type, version, domain) or onnx.defs.get_schema(op_type, version, domain).deprecated:
        raise Inexpressible("has no operator in this opset")
    return onnx.defs.get_schema(op_type, version, domain)


def _fit_to_older_form(schema: OpSchema, inputs: list[Value | None], attributes: dict[str, Any]) -> None:
    """An input that used to be an attribute becomes that again, and a later attribute may only have its default."""
    newest = onnx.defs.get_schema(schema.name, domain=schema.domain)
    while len(inputs) > schema.max_input:
        value, position = inputs.pop(), len(inputs)
        if value is not None:
            name = newest.inputs[position].name if position < len(newest.inputs) else str(position)
            if name not in schema.attributes or value.constant is None:
                raise Inexpressible(f"needs the input {name!r}")
            if value.constant.size:
                is_list = schema.attributes[name].type == OpSchema.AttrType.INTS
                attributes[name] = tuple(value.constant.ravel().tolist()) if is_list else value.constant.item()
    for name in attributes.keys() - schema.attributes.keys():
        value = attributes.pop(name)
        default = newest.attributes[name].default_value if name in newest.attributes else None
        if default is None or _attribute(name, value, newest) != default:
            raise Inexpressible(f"needs the attribute {name}={value!r}")


def _check_operands(formals: Sequence[OpSchema.FormalParameter], values: Sequence[Value | None], kind: str) -> None:
    if formals and formals[-1].option == OpSchema.FormalParameterOption.Variadic:
        formals = [*formals, *[formals[-1]] * (len(values) - len(formals))]
    if len(values) > len(formals):
        raise Inexpressible(f"needs {len(values)} {kind}s")
    for formal, value in zip(formals, values, strict=False):
        if value is not None and value.dtype is not None:
            spelling = onnx.TensorProto.DataType.Name(type_code(value.dtype)).lower()
            if f"tensor({spelling})" not in formal.types:
                raise Inexpressible(f"needs the {kind} {formal.name!r} to be {spelling}")


def _attribute(name: str, value: Any, schema: OpSchema | None) -> onnx.AttributeProto:
    """Python's values do not say whether 1 is an int or a float, or what an empty tuple would hold."""
    declared: Any = None if schema is None else schema.attributes[name].type
    kind = None if declared is None else declared.value
    if isinstance(value, np.ndarray):
        value = onnx.numpy_helper.from_array(value)
    elif kind == onnx.AttributeProto.FLOAT:
        value = float(value)
    elif kind is None and value == ():
        kind = onnx.AttributeProto.INTS
    return onnx.helper.make_attribute(name, value, attr_type=kind)
