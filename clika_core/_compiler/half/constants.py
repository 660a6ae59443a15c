"""Computes with half-precision constants. The optimizer leaves that alone, since ONNX would store rounded results."""

from __future__ import annotations

import math
from collections.abc import Sequence

import attrs
import numpy as np

from clika_core._compiler import folding
from clika_core._compiler.evaluate import evaluate_node
from clika_core._compiler.tracing import Tracer
from clika_core._errors import ClikaError
from clika_core._frontend.files.mapping import check_unchanged
from clika_core._ir import dims
from clika_core._ir.graph import FlatGraph
from clika_core._ir.loops.tensor import is_half
from clika_core._ir.nodes import Node, Value
from clika_core.ops._context import Context


def widened(constant: Value) -> Value:
    """A half-precision constant as a float32 one. Any other comes back as it is."""
    array = constant.constant
    if array is None or not is_half(array.dtype):
        return constant
    check_unchanged(array)
    return Value.of(array.astype(np.float32), constant.name)


def computed(node: Node, inputs: Sequence[Value | None], *, wide: bool) -> list[Value | None] | None:
    """The node's results for these inputs, if those are all constants and the results are no larger.

    With `wide`, the inputs are widened first.
    """
    given = [value for value in inputs if value is not None]
    arrays = [value.constant for value in given if value.constant is not None]
    if not arrays or len(arrays) < len(given) or node.operator in (*folding.NEVER, "Dropout"):
        return None
    for array in arrays:
        check_unchanged(array)
    node = attrs.evolve(node, inputs=[value and widened(value) if wide else value for value in inputs])
    alone = FlatGraph(outputs=[value for value in node.outputs if value is not None], nodes=[node])
    try:
        shapes = [value.shape for value in Tracer(Context(sound=True), {}).trace(alone, []).outputs]
        if any(shape is None or not all(isinstance(size, int) for size in shape) for shape in shapes):
            return None
        count = sum(math.prod(map(dims.static, shape or ())) for shape in shapes)
        if count > max(sum(array.size for array in arrays), folding.MAX_ELEMENTS):
            return None
        results = evaluate_node(node, [value and value.constant for value in node.inputs])
    except (ClikaError, dims.TooComplex):  # The run reports it, if the node is reached.
        return None
    return [value and Value.of(result, value.name) for value, result in zip(node.outputs, results, strict=True)]
