"""A node whose inputs are all constant is computed ahead of time."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from clika_core import ClikaError
from clika_core.backend import Array, Value
from clika_core.transform import MAX_FOLDED_BYTES, Editor, analyze, constant_of, evaluate, rewrite
from clika_transforms._matching import RESHAPES, is_pure

#: By how much a result may outgrow its inputs. Broadcasting during a run is cheaper than reading a big constant.
_GROWTH_BYTES = 1 << 20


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
    # A widened weight has to be constant for its kernel to pack it.
    limit = MAX_FOLDED_BYTES if node.op_type == "Cast" else _GROWTH_BYTES
    limit += sum(array.nbytes for array in inputs if array is not None)
    try:
        if _predicted_bytes(editor, node, inputs) > limit:
            return
        results = evaluate(node, inputs, opset_imports=editor.model.opset_imports)
    except (ClikaError, MemoryError):
        return  # the node may sit in a branch that is never taken; if not, the run reports it
    results = [*results, *[None] * len(node.outputs)][: len(node.outputs)]
    needed = [result for result, value in zip(results, node.outputs, strict=True) if value.name]
    if all(isinstance(result, np.ndarray) for result in needed) and sum(r.nbytes for r in needed) <= limit:
        editor.replace(node, results)


def _would_copy_weight(node: ir.Node, data: Array | None) -> bool:
    if node.op_type not in RESHAPES - {"Squeeze", "Unsqueeze"} or data is None:
        return False
    return data.nbytes > _GROWTH_BYTES and not data.flags.c_contiguous


def _predicted_bytes(editor: Editor, node: ir.Node, inputs: Sequence[Array | None]) -> int:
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
