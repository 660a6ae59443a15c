"""Makes the nodes that are added to a `Graph`. Nothing is touched until every argument has been checked."""

from collections.abc import Iterable, Mapping
from typing import Any

import onnx
import onnx_ir as ir

from clika_core._errors import invalid
from clika_core._frontend.files.traversal import describe
from clika_core._frontend.model.conversions import to_attribute
from clika_core._frontend.model.pool import ValueLike, ValuePool
from clika_core._frontend.model.schemas import find_schema

Operator = str | ir.Node | onnx.NodeProto
Outputs = int | str | Iterable[str]


def make_node(pool: ValuePool, operator: Operator, *args: Any, **kwargs: Any) -> ir.Node:
    if isinstance(operator, str):
        return _build(pool, operator, *args, **kwargs)
    if args or kwargs or not isinstance(operator, ir.Node | onnx.NodeProto):
        raise invalid("a node is given as an operator's name with its inputs, or as a NodeProto or onnx_ir.Node alone")
    if isinstance(operator, ir.Node):
        return _adopt(pool, operator)
    attributes = {attribute.name: attribute for attribute in operator.attribute}
    fields: dict[str, Any] = {"outputs": operator.output, "domain": operator.domain, "name": operator.name}
    return _build(pool, operator.op_type, operator.input, attributes, **fields)


def _adopt(pool: ValuePool, node: ir.Node) -> ir.Node:
    if node.graph is not None:
        owner = "this graph" if node.graph is pool.graph else "another graph"
        raise invalid(f"{describe(node)} already belongs to {owner}, and a node belongs to one graph only")
    pool.check_free(*(value.name for value in node.outputs if value.name))
    node.name = node.name or pool.fresh_name(node.op_type)
    for value in node.outputs:
        if value.name is None:
            value.name = pool.fresh_name("value")
    return node


def _build(
    pool: ValuePool,
    op_type: str,
    inputs: ValueLike | Iterable[ValueLike | None] = (),
    attributes: Mapping[str, Any] | Outputs | None = None,
    *,
    outputs: Outputs | None = None,
    num_outputs: int | None = None,
    domain: str = "",
    name: str | None = None,
    **more_attributes: Any,
) -> ir.Node:
    if attributes is not None and not isinstance(attributes, Mapping):
        attributes, outputs = None, attributes  # The order of onnx.helper.make_node.
    given = [inputs] if isinstance(inputs, str) or not isinstance(inputs, Iterable) else inputs
    values = [None if item is None or (isinstance(item, str) and not item) else pool.find(item) for item in given]
    settings = {**(attributes or {}), **more_attributes}
    names = _output_names(pool, (1 if num_outputs is None else num_outputs) if outputs is None else outputs)
    domain = "" if domain == "ai.onnx" else domain
    schema = find_schema(domain, op_type, pool.graph.opset_imports.get(domain, 0))
    kinds = schema.attributes if schema else {}
    if "num_outputs" in kinds and not any(values[1:]):  # Split wants the number as an attribute too.
        settings.setdefault("num_outputs", len(names))
    return ir.Node(
        domain,
        op_type,
        values,
        # A clika.Graph stands for its onnx_ir graph.
        [
            to_attribute(key, getattr(value, "ir_graph", value), kinds.get(key))
            for key, value in settings.items()
            if value is not None
        ],
        outputs=[ir.Value(name=output) for output in names],
        name=name or pool.fresh_name(op_type),
    )


def _output_names(pool: ValuePool, outputs: Outputs) -> list[str]:
    if isinstance(outputs, int) and outputs >= 0:
        return [pool.fresh_name("value") for _ in range(outputs)]
    if not isinstance(outputs, Iterable):
        raise invalid(f"a node's outputs are given as their number or their names, not {outputs!r}")
    names = [outputs] if isinstance(outputs, str) else list(outputs)
    pool.check_free(*(name for name in names if name != ""))
    return names
