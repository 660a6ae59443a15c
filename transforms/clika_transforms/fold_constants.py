"""A node whose inputs are all constant is computed ahead of time."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from clika_core import ClikaError
from clika_core.backend import Array, Value
from clika_core.transform import MAX_FOLDED_BYTES, Editor, analyze, constant_of, evaluate, rewrite
from clika_transforms._matching import HALF_TYPES, RESHAPES, SMALL_BYTES, is_pure, is_used

#: By how much a result may outgrow its inputs. Broadcasting during a run is cheaper than reading a big constant.
_GROWTH_BYTES = 1 << 20
#: These give the same in half precision as in float32: they copy elements or their signs, or are meant to round.
_EXACT = RESHAPES | {
    *("Identity", "Transpose", "Slice", "Split", "Concat", "Expand", "Tile", "Gather", "GatherElements", "GatherND"),
    *("ConstantOfShape", "EyeLike", "Trilu", "Where", "Min", "Max", "Abs", "Neg", "Cast", "CastLike", "BitCast"),
}


def fold_constants(model: ir.Model) -> bool:
    return rewrite(model, _fold)


def _fold(editor: Editor, node: ir.Node) -> None:
    if not all(value is None or value.is_initializer() for value in node.inputs) or not node.inputs:
        return
    # A dequantized weight stays as it is, for the integer kernels to find.
    if not is_pure(node) or node.op_type == "DequantizeLinear":
        return
    inputs = [constant_of(value) for value in node.inputs]
    if any(array is None and value is not None for array, value in zip(inputs, node.inputs, strict=True)):
        return
    if _would_copy_weight(node, inputs[0]):
        return
    limit = _size_limit(node, [array.nbytes for array in inputs if array is not None])
    try:
        if _predicted_bytes(editor, node) > limit:
            return
        results = evaluate(node, inputs, opset_imports=editor.model.opset_imports)
    except (ClikaError, MemoryError):
        return  # the node may sit in a branch that is never taken; if not, the run reports it
    needed = [result for result, value in zip(results, node.outputs, strict=True) if value.name]
    if not all(isinstance(result, np.ndarray) for result in needed) or _would_round(node, needed):
        return
    if sum(result.nbytes for result in needed) <= limit:
        sources = {value for value in node.inputs if value is not None}
        editor.replace(node, results)
        _release(sources)


def _size_limit(node: ir.Node, input_bytes: Sequence[int]) -> int:
    largest = max(input_bytes, default=0)
    if node.op_type == "Cast":  # a widened weight has to be constant for its kernel to pack it
        return largest + MAX_FOLDED_BYTES
    # The second bound stops a chain of nodes that each double a constant.
    return min(sum(input_bytes) + _GROWTH_BYTES, max(largest, MAX_FOLDED_BYTES))


def _release(sources: set[ir.Value]) -> None:
    """Drop at once the weights that have served, or every step of a long chain would be held at the same time."""
    for value in sources:
        is_large = value.const_value is not None and value.const_value.nbytes > SMALL_BYTES
        if is_large and value.graph is not None and value.name and not is_used(value):
            del value.graph.initializers[value.name]
            value.const_value = None


def _would_copy_weight(node: ir.Node, data: Array | None) -> bool:
    is_strided_weight = data is not None and data.nbytes > _GROWTH_BYTES and not data.flags.c_contiguous
    return is_strided_weight and node.op_type in ("Flatten", "Reshape")


def _would_round(node: ir.Node, results: Sequence[Array]) -> bool:
    """A file can only hold such a result rounded, so it is left for the compiler to fold in float32."""
    is_read = any(value.uses() for value in node.outputs)
    return is_read and node.op_type not in _EXACT and any(result.dtype.name in HALF_TYPES for result in results)


def _predicted_bytes(editor: Editor, node: ir.Node) -> int:
    """The size of those results whose shapes can be told without computing them."""
    sizes = [_bytes(editor.facts(value)) for value in node.outputs]
    if None in sizes:
        sizes = [_bytes(facts) for facts in _analyze_alone(editor.model, node)]
    return sum(size or 0 for size in sizes)


def _bytes(facts: Value) -> int | None:
    sizes = [size for size in facts.shape or () if isinstance(size, int)]
    if facts.dtype is None or facts.shape is None or len(sizes) < len(facts.shape):
        return None
    return math.prod(sizes) * facts.dtype.itemsize


def _analyze_alone(model: ir.Model, node: ir.Node) -> list[Value]:
    """The facts about a node that the model's analysis does not cover, as in a subgraph."""
    inputs = [
        value and ir.Value(name=f"input{index}", const_value=value.const_value)
        for index, value in enumerate(node.inputs)
    ]
    copy = ir.Node("", node.op_type, inputs, node.attributes, num_outputs=len(node.outputs))
    constants = [value for value in inputs if value is not None]
    graph = ir.Graph([], copy.outputs, nodes=[copy], initializers=constants, opset_imports=dict(model.opset_imports))
    facts = analyze(ir.Model(graph, ir_version=model.ir_version))
    return [facts[value] for value in copy.outputs]
