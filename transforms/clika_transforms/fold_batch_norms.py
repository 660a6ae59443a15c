"""A batch normalization after a convolution moves into its weights and bias."""

import numpy as np
import onnx_ir as ir

from clika_core.transform import Editor, constant_of, rewrite
from clika_transforms._convolutions import Convolution


def fold_batch_norms(model: ir.Model) -> bool:
    return rewrite(model, _fold, "BatchNormalization")


def _fold(editor: Editor, node: ir.Node) -> None:
    is_training = node.attributes.get_int("training_mode", 0) or any(value.name for value in node.outputs[1:])
    if is_training or editor.opset < 7 or (convolution := Convolution.of(node.inputs[0])) is None:
        return
    parameters = [
        array.astype(np.float64)
        for array in map(constant_of, node.inputs[1:])
        if array is not None and array.shape == convolution.bias.shape
    ]
    if len(parameters) != 4:
        return
    gain, offset, mean, variance = parameters
    with np.errstate(all="ignore"):
        scale = gain / np.sqrt(variance + node.attributes.get_float("epsilon", 1e-5))
        shift = offset - mean * scale
    convolution.absorb(editor, node, scale, shift)
