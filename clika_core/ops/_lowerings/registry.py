"""The decorator that every lowering is registered with, and the reasons for declining that they share.

A lowering is written like a kernel: it takes the `Builder`, its inputs as lazy tensors, and what the operator's
shape rule resolved. Unless its family is "view", half-precision inputs arrive as float32.
"""

from clika_core._ir.nodes import Node
from clika_core._plugins.kernels import KernelSet

lowering = KernelSet(family="map")


def unless_float(node: Node) -> str | None:
    x = node.inputs[0]
    assert x is not None and x.dtype is not None
    return f"no generated kernel for {x.dtype}" if x.dtype.kind in "iub" else None


def unless_number(node: Node) -> str | None:
    return "no generated kernel for bool" if any(x is not None and x.dtype == bool for x in node.inputs) else None


def unless_integer(node: Node) -> str | None:
    return None if unless_float(node) else "no generated kernel for floats"
