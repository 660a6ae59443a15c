"""Shape arithmetic: the elements of small integer tensors, computed as dimensions."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from clika_core._ir import dims
from clika_core._ir.assumptions import Undecided
from clika_core._ir.dims import Dim, Sym
from clika_core._ir.nodes import Node, Value
from clika_core._types import Array
from clika_core.ops._context import Context

MAX_ELEMENTS = 64

#: Operators that only move elements, with the inputs that hold them (None for all).
_MOVED_INPUTS: dict[str, tuple[int, ...] | None] = {
    **dict.fromkeys(("Gather", "GatherElements", "Slice", "Split", "Transpose", "Expand", "Tile"), (0,)),
    **dict.fromkeys(("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity"), (0,)),
    "Concat": None,
    "Where": (1, 2),
}


def as_content(elements: Sequence[Dim], shape: Sequence[int]) -> Array:
    content = np.empty(len(elements), object)
    content[:] = elements
    return content.reshape(shape)


def derive(c: Context, node: Node, evaluate: Callable[[Node, list[Any]], Sequence[Array]]) -> list[Array] | None:
    """The contents of a node's outputs, if they follow from shapes alone. Its facts are already inferred."""
    if node.domain or not all(_is_small_integer(value) for value in node.outputs):
        return None
    inputs = [value for value in node.inputs if value is not None]
    if not all(value.content is not None or _is_small_constant(value) for value in inputs):
        return None
    try:
        if node.op_type in _MOVED_INPUTS:
            return _move(node, evaluate)
        return _compute(c, node, [_content(value) for value in inputs])
    except Undecided:
        return None


def _is_small_integer(value: Value | None) -> bool:
    if value is None or value.dtype is None or value.shape is None or value.dtype not in (np.int64, np.int32, bool):
        return False
    return isinstance(size := dims.product(value.shape), int) and size <= MAX_ELEMENTS


def _is_small_constant(value: Value) -> bool:
    return value.constant is not None and _is_small_integer(value)


def _content(value: Value) -> Array:
    if value.content is not None:
        return value.content
    assert value.constant is not None
    return as_content([int(element) for element in value.constant.flat], value.constant.shape)


def _move(node: Node, evaluate: Callable[[Node, list[Any]], Sequence[Array]]) -> list[Array]:
    """Run the real kernel on the elements' serial numbers."""
    moved = _MOVED_INPUTS[node.op_type]
    table: list[Dim] = []
    arrays: list[Array | None] = []
    for position, value in enumerate(node.inputs):
        if value is not None and (moved is None or position in moved):
            content = _content(value)
            arrays.append(np.arange(len(table), len(table) + content.size).reshape(content.shape))
            table += content.flat
        elif value is None or value.constant is not None:
            arrays.append(value.constant if value else None)
        else:
            raise Undecided
    return [as_content([table[serial] for serial in out.flat], out.shape) for out in evaluate(node, arrays)]


def _compute(c: Context, node: Node, inputs: list[Array]) -> list[Array]:
    output = node.outputs[0]
    assert output is not None and output.shape is not None and node.resolved is not None
    elements: list[Dim]
    if node.op_type in ("ReduceProd", "ReduceSum") and inputs[0].ndim == len(node.resolved["axes"]):
        elements = [(dims.product if node.op_type == "ReduceProd" else sum)(inputs[0].flat)]
    elif node.op_type in ("Cast", "CastLike") and output.dtype != bool:
        elements = list(inputs[0].flat)
    elif function := _arithmetic(c, node):
        elements = [function(*operands) for operands in np.broadcast(*inputs)]
    else:
        raise Undecided
    if not all(map(dims.is_simple, elements)):
        raise Undecided
    if output.dtype != bool:
        # Polynomials do not wrap around as machine integers do.
        limit = 2**31 if output.dtype == np.int32 else 2**63
        may_wrap = (element for element in elements if not (c.sound and limit > 2**31 and isinstance(element, Sym)))
        if not all(c.try_at_most(-limit, element) and c.try_at_most(element, limit - 1) for element in may_wrap):
            raise Undecided
    return [as_content(elements, [c.fix(dim) for dim in output.shape])]


def _arithmetic(c: Context, node: Node) -> Callable[..., Dim] | None:
    def natural(function: Callable[[Any, Any], Dim]) -> Callable[[Dim, Dim], Dim]:
        """For the operands on which flooring and truncating agree."""

        def apply(a: Dim, b: Dim) -> Dim:
            if not (c.try_at_most(0, a) and c.try_at_most(1, b)):
                raise Undecided
            return function(a, b)

        return apply

    functions: dict[str, Callable[..., Dim]] = {
        "Add": operator.add,
        "Sub": operator.sub,
        "Mul": operator.mul,
        "Neg": operator.neg,
        "Div": natural(operator.floordiv),
        "Mod": natural(operator.mod),
        "Abs": lambda a: dims.maximum(a, -a),
        "Min": lambda *all_: functools.reduce(dims.minimum, all_),
        "Max": lambda *all_: functools.reduce(dims.maximum, all_),
        "Equal": lambda a, b: int(c.equal(a, b, usually=False)),
        "Less": lambda a, b: int(c.at_most(a + 1, b, usually=isinstance(a, int))),
        "LessOrEqual": lambda a, b: int(c.at_most(a, b, usually=isinstance(a, int))),
        "Greater": lambda a, b: int(c.at_most(b + 1, a, usually=isinstance(b, int))),
        "GreaterOrEqual": lambda a, b: int(c.at_most(b, a, usually=isinstance(b, int))),
    }
    return functions.get(node.op_type)
