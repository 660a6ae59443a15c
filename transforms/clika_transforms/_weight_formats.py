"""The nodes that compute with weights of 4 bits, or with int8 weights and activations that are scaled in each run."""

from typing import Any

import numpy as np
import onnx_ir as ir

from clika_core.backend import Array
from clika_core.transform import Editor
from clika_transforms._block_rounding import round_to_4_bits, round_to_8_bits
from clika_transforms._weight_layers import Store

#: Lets a runtime round the activations to int8, block by block.
_INT8_ACTIVATIONS = 4


class Blockwise:
    """ONNX Runtime's MatMulNBits. A vocabulary's weights get 8 bits, since each of their errors reaches a logit."""

    least_opset = 7
    dtypes: tuple[type, ...] = (np.float32, np.float16)

    def __init__(self, block_size: int) -> None:
        self._block_size = block_size

    def product(self, editor: Editor, node: ir.Node, weights: Array, store: Store, *, is_vocabulary: bool) -> ir.Value:
        stored = store(weights, self._to_8_bits if is_vocabulary else self._to_4_bits)
        sizes = {"N": weights.shape[0], "K": weights.shape[1], "block_size": self._block_size}
        attributes = {"bits": 8 if is_vocabulary else 4, "accuracy_level": _INT8_ACTIVATIONS, **sizes}
        return _insert_microsoft(editor, node, "MatMulNBits", [node.inputs[0], *stored], **attributes)

    def lookup(self, editor: Editor, node: ir.Node, table: Array, store: Store) -> ir.Value | None:
        if table.shape[1] % self._block_size:
            return None
        blocks, scales = store(table, self._to_8_bits)
        rows = editor.insert(node, "Reshape", [blocks, np.array(table.shape, np.int64)])
        attributes = {"bits": 8, "block_size": self._block_size, "gather_axis": 0, "quantize_axis": 1}
        return _insert_microsoft(editor, node, "GatherBlockQuantized", [rows, node.inputs[1], scales], **attributes)

    def _to_4_bits(self, weights: Array) -> tuple[Array, ...]:
        return round_to_4_bits(weights, self._block_size)

    def _to_8_bits(self, weights: Array) -> tuple[Array, ...]:
        return round_to_8_bits(weights, self._block_size)


class DynamicInt8:
    """Standard ONNX: DynamicQuantizeLinear and MatMulInteger, with a scale for each output channel."""

    least_opset = 11
    dtypes: tuple[type, ...] = (np.float32,)

    def __init__(self) -> None:
        self._activations: dict[tuple[ir.Graph | None, ir.Value | None], list[ir.Value]] = {}

    def product(self, editor: Editor, node: ir.Node, weights: Array, store: Store, *, is_vocabulary: bool) -> ir.Value:
        steps, scale, zero_point = self._quantized_input(editor, node)
        columns, scales = store(weights, _uint8_columns)
        sums = editor.insert(node, "MatMulInteger", [steps, columns, zero_point, np.uint8(128)])
        floats = editor.insert(node, "Cast", [sums], to=int(ir.DataType.FLOAT))
        return editor.insert(node, "Mul", [floats, editor.insert(node, "Mul", [scale, scales])])

    def lookup(self, editor: Editor, node: ir.Node, table: Array, store: Store) -> ir.Value:
        steps, scales = (editor.insert(node, "Gather", [part, node.inputs[1]]) for part in store(table, _int8_rows))
        return editor.insert(node, "Mul", [editor.insert(node, "Cast", [steps], to=int(ir.DataType.FLOAT)), scales])

    def _quantized_input(self, editor: Editor, node: ir.Node) -> list[ir.Value]:
        key = node.graph, node.inputs[0]
        if key not in self._activations:
            quantizer = editor.insert(node, "DynamicQuantizeLinear", [node.inputs[0]]).producer()
            assert quantizer is not None
            quantizer.resize_outputs(3)
            steps, scale, zero_point = self._activations[key] = list(quantizer.outputs)
            scale.name, zero_point.name = f"{steps.name}_scale", f"{steps.name}_zero_point"
        return self._activations[key]


def _int8_rows(weights: Array) -> tuple[Array, Array]:
    scales = np.maximum(np.abs(weights).max(1, keepdims=True) / 127, np.finfo(np.float32).tiny)
    return np.rint(weights / scales).astype(np.int8), scales


def _uint8_columns(weights: Array) -> tuple[Array, Array]:
    """Unsigned, around 128: without VNNI, ONNX Runtime's sums overflow on signed weights of the full range."""
    steps, scales = _int8_rows(weights)
    return steps.T.view(np.uint8) ^ np.uint8(128), scales.ravel()


def _insert_microsoft(editor: Editor, before: ir.Node, op_type: str, inputs: list[Any], **attributes: int) -> ir.Value:
    result = editor.insert(before, op_type, inputs, **attributes)
    node = result.producer()
    assert node is not None
    node.domain = "com.microsoft"
    editor.model.opset_imports.setdefault(node.domain, 1)
    return result
