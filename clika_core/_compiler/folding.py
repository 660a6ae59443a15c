"""Finds the nodes whose results are known before a run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from clika_core._compiler.evaluate import evaluate_node
from clika_core._ir import dims
from clika_core._ir.dims import Sym
from clika_core._ir.loops.tensor import is_half
from clika_core._ir.nodes import Node, Value
from clika_core._types import Array
from clika_core.ops import _contents as contents

# Larger results stay nodes: a backend reads the weights through them, without a second copy.
MAX_ELEMENTS = 1 << 14
_ALWAYS_SMALL = {"Constant", "Shape", "Size", "Not", "And", "Or", "Xor"}
# A quantized weight must stay recognisable, and a random draw must happen in every run.
NEVER = {"DequantizeLinear", "RandomNormalLike", "RandomUniformLike", "Bernoulli"}
_VIEWS = {"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"}
#: Operators that only select or move elements, so that nothing is rounded in any type.
MOVES = _VIEWS | {"Shape", "Size", "Slice", "Split", "Concat", "Expand", "Tile", "Gather", "GatherElements", "GatherND"}


def of_shapes(node: Node) -> list[Array] | None:
    x = node.input(0) if node.operator in ("Shape", "Size") else None
    if x is None or x.shape is None or not node.attributes.keys() <= {"start", "end"}:
        return None
    if not all(isinstance(bound, int) for bound in node.attributes.values()):
        return None
    if node.op_type == "Size":
        return [contents.as_content([dims.product(x.shape)], ())]
    sizes = x.shape[node.attributes.get("start") : node.attributes.get("end")]
    return [contents.as_content(sizes, [len(sizes)])]


def of_constants(node: Node) -> Sequence[Any] | None:
    if node.operator == "CastLike" and node.resolved is not None:  # Of the second input only the type matters.
        node = attrs.evolve(node, inputs=[node.inputs[0], Value.of(np.empty(0, node.resolved["dtype"]))])
    inputs = [value for value in node.inputs if value is not None]
    must_run = node.operator in NEVER or (node.custom is not None and not node.custom.pure)
    if must_run or any(value.constant is None for value in inputs):
        return None
    if node.operator not in _ALWAYS_SMALL:
        if node.resolved is None:
            return None
        counts = [dims.product(value.shape or ()) for value in node.outputs if value is not None]
        data = inputs[0].constant if inputs else None
        is_view = node.operator in _VIEWS and data is not None and data.flags.c_contiguous
        if not is_view and not all(isinstance(count, int) and count <= MAX_ELEMENTS for count in counts):
            return None
    return evaluate_node(node, [value and value.constant for value in node.inputs])


def casts_nothing(node: Node) -> bool:
    """A Cast from float32 to float32, which widening a half-precision graph leaves behind."""
    return node.operator == "Cast" and all(x is not None and x.dtype == np.float32 for x in node.inputs + node.outputs)


def would_round(node: Node) -> bool:
    """Whether folding the node as it is declared would round a result that a run keeps in float32."""
    is_narrow = any(value is not None and value.dtype is not None and is_half(value.dtype) for value in node.outputs)
    return is_narrow and node.operator not in (*MOVES, "Cast", "CastLike", "ConstantOfShape")


def assign(value: Value, array: Array, node: Node) -> None:
    """Record a folded result. An object array of dimensions is symbolic content, unless all are numbers."""
    if node.operator in ("Shape", "Size"):
        value.dtype = np.dtype(np.int64)
    value.shape = array.shape
    if array.dtype == object and value.dtype is not None and value.dtype != object:
        if any(isinstance(element, Sym) for element in array.flat):
            value.content = array
            return
        array = array.astype(value.dtype)
    array.flags.writeable = False
    value.dtype, value.constant = array.dtype, array
