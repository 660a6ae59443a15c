"""The reasons for not lowering a node that several families share."""

from clika_core._ir import dims
from clika_core._ir.dims import Dim, Shape
from clika_core._ir.nodes import Node


def input_shape(node: Node, position: int) -> Shape:
    value = node.inputs[position]
    assert value is not None and value.shape is not None
    return value.shape


def unless_few(count: Dim, limit: int) -> str | None:
    return None if dims.at_most(count, limit) else f"it may take more than {limit} steps"


def unless_float(node: Node) -> str | None:
    x = node.inputs[0]
    assert x is not None and x.dtype is not None
    return f"no generated kernel for {x.dtype}" if x.dtype.kind in "iub" else None


def unless_number(node: Node) -> str | None:
    return "no generated kernel for bool" if any(x is not None and x.dtype == bool for x in node.inputs) else None


def unless_integer(node: Node) -> str | None:
    return None if unless_float(node) else "no generated kernel for floats"
