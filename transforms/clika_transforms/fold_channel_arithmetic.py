"""Arithmetic with one constant for each channel, after a convolution, moves into its weights and bias.

Matrix products are left alone: their weights are often exact in 16 bits, and are then stored so, which a scale spoils.
"""

import numpy as np
import onnx_ir as ir

from clika_core.backend import Array
from clika_core.transform import Editor, constant_of, rewrite
from clika_transforms._convolutions import Convolution


def fold_channel_arithmetic(model: ir.Model) -> bool:
    return rewrite(model, _fold, "Add", "Div", "Mul", "Sub")


def _fold(editor: Editor, node: ir.Node) -> None:
    if editor.opset < 7:  # broadcasting had other rules
        return
    for index in (0, 1) if node.op_type in ("Add", "Mul") else (0,):
        convolution = Convolution.of(node.inputs[index])
        if convolution is None or (constant := _per_channel(node.inputs[1 - index], convolution)) is None:
            continue
        if node.op_type in ("Add", "Sub"):
            convolution.absorb(editor, node, None, constant if node.op_type == "Add" else -constant)
        else:
            with np.errstate(all="ignore"):
                scale = constant if node.op_type == "Mul" else 1 / constant
            convolution.absorb(editor, node, scale, 0.0)
        return


def _per_channel(value: ir.Value | None, convolution: Convolution) -> Array | None:
    """A constant's entry for each channel, if it varies along no other axis and does not widen the result."""
    array, rank, channels = constant_of(value), convolution.weights.ndim, len(convolution.bias)
    if array is None or array.ndim > rank or array.dtype != convolution.weights.dtype:
        return None
    shape = (1,) * (rank - array.ndim) + array.shape
    if shape[1] not in (1, channels) or array.size != shape[1]:
        return None
    return np.broadcast_to(array.astype(np.float64).ravel(), channels)
