"""Holds nodes against the definitions of their operators."""

import functools
from collections.abc import Mapping
from typing import Any

import attrs
import onnx
import onnx_ir as ir

from clika_core._errors import invalid
from clika_core._frontend.files.traversal import describe

_UNBOUNDED = 2**31 - 1


@attrs.frozen
class _Ports:
    """How many inputs or outputs an operator takes."""

    least: int
    most: int

    def __str__(self) -> str:
        if self.most == _UNBOUNDED:
            return f"at least {self.least}"
        return str(self.least) if self.least == self.most else f"{self.least} to {self.most}"


@attrs.frozen
class Schema:
    """One version of an operator. ONNX's own schema objects rebuild their fields on every access."""

    since: int
    inputs: _Ports
    outputs: _Ports
    optional_inputs: frozenset[int]
    attributes: Mapping[str, ir.AttributeType]
    required_attributes: tuple[str, ...]


@functools.lru_cache(maxsize=4096)
def find_schema(domain: str, op_type: str, opset: int) -> Schema | None:
    """The highest version of an operator that is not above the opset; None if ONNX defines none."""
    try:
        schema: Any = onnx.defs.get_schema(op_type, max(0, min(opset, _UNBOUNDED)), domain)
    except onnx.defs.SchemaError:
        return None
    return Schema(
        schema.since_version,
        _Ports(schema.min_input, schema.max_input),
        _Ports(schema.min_output, schema.max_output),
        frozenset(index for index, item in enumerate(schema.inputs) if item.option.name == "Optional"),
        {name: ir.AttributeType[item.type.name] for name, item in schema.attributes.items()},
        tuple(name for name, item in schema.attributes.items() if item.required),
    )


def check_node(node: ir.Node, opsets: Mapping[str, int]) -> None:
    """Unknown operators and attributes pass: they may be a plugin's, and the planner lists those that are not."""
    if not node.op_type:
        raise invalid(f"the node {node.name!r} names no operator")
    if node.domain not in opsets:
        imported = ", ".join(map(repr, opsets))
        raise invalid(
            f"{describe(node)} needs an opset import for the domain {node.domain!r}; the model has {imported}"
        )
    schema = find_schema(node.domain, node.op_type, opsets[node.domain])
    # Exporters use some operators ahead of their opset, and the kernels take those in their newest form.
    ported = schema or find_schema(node.domain, node.op_type, _UNBOUNDED)
    if problem := _attribute_problem(node, schema) or (ported and _port_problem(node, ported)):
        raise invalid(f"{describe(node)} (opset {opsets[node.domain]}) {problem}")


def _port_problem(node: ir.Node, schema: Schema) -> str | None:
    for what, values, ports in ("input", node.inputs, schema.inputs), ("output", node.outputs, schema.outputs):
        if not ports.least <= len(values) <= ports.most:
            return f"takes {ports} {what}{'' if ports.most == 1 else 's'}, but has {len(values)}"
    if None in node.inputs:
        for index, value in enumerate(node.inputs):
            if value is None and index not in schema.optional_inputs:
                return f"leaves out its required input {index}"
    return None


def _attribute_problem(node: ir.Node, schema: Schema | None) -> str | None:
    attributes = node.attributes.data
    for name, attribute in attributes.items():
        if attribute.value is None:
            outside = ": only inside a function can it refer to another" if attribute.is_ref() else ""
            return f"has no value for its attribute {name!r}{outside}"
        if schema and (expected := schema.attributes.get(name, attribute.type)) is not attribute.type:
            return f"needs its attribute {name!r} to be {expected.name}, but it is {attribute.type.name}"
    missing = [name for name in schema.required_attributes if name not in attributes] if schema else []
    return f"lacks the required attribute {missing[0]!r}" if missing else None
