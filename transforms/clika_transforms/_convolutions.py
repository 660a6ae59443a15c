"""Moves a scale and a shift of each output channel into a convolution's weights and bias."""

import attrs
import numpy as np
import onnx_ir as ir

from clika_core.backend import Array
from clika_core.transform import Editor, constant_of
from clika_transforms._matching import input_at, only_user, producer_of


def _are_whole(weights: Array) -> bool:
    """Such weights count exactly, which scaled ones would not. One filter is enough to tell most others."""
    return all(np.array_equal(part, np.rint(part)) for part in (weights[0], weights))


@attrs.frozen
class Convolution:
    """A Conv or ConvTranspose with constant parameters, whose result one node alone reads."""

    node: ir.Node
    weights: Array
    bias: Array

    @classmethod
    def of(cls, value: ir.Value | None) -> "Convolution | None":
        node = producer_of(value, "Conv", "ConvTranspose")
        if node is None or only_user(node.outputs[0]) is None:
            return None
        weights, groups = constant_of(node.inputs[1]), node.attributes.get_int("group", 1)
        # In a 16-bit type, scaled weights would round coarsely or overflow.
        if weights is None or weights.dtype not in (np.float32, np.float64) or weights.ndim < 3 or not weights.size:
            return None
        if groups < 1 or len(weights) % groups:
            return None
        channels = len(weights) if node.op_type == "Conv" else weights.shape[1] * groups
        bias = np.zeros(channels, weights.dtype) if input_at(node, 2) is None else constant_of(node.inputs[2])
        return cls(node, weights, bias) if bias is not None and bias.shape == (channels,) else None

    def absorb(self, editor: Editor, user: ir.Node, scale: Array | None, shift: Array | float) -> None:
        """Have the convolution give `user`'s result, which is its own times `scale` plus `shift`."""
        dtype = self.weights.dtype
        if scale is not None and _are_whole(self.weights):
            return
        try:
            with np.errstate(over="raise", invalid="raise", under="ignore"):
                bias = (self.bias * (1 if scale is None else scale) + shift).astype(dtype)
                weights = self.node.inputs[1] if scale is None else self._scaled_weights(scale.astype(dtype))
        except FloatingPointError:
            return
        if not np.isfinite(bias).all():
            return
        # The later node lives on, so that its output keeps its name and meaning.
        editor.change(user, self.node.op_type, [self.node.inputs[0], weights, bias], **self.node.attributes)
        user.name = self.node.name
        user.resize_outputs(1)
        editor.remove(self.node)

    def _scaled_weights(self, scale: Array) -> Array:
        weights = self.weights
        if self.node.op_type == "Conv":
            return weights * scale.reshape(-1, *[1] * (weights.ndim - 1))
        # ConvTranspose's weights are [groups * inputs per group, outputs per group, ...].
        groups = len(scale) // weights.shape[1]
        grouped = weights.reshape(groups, len(weights) // groups, weights.shape[1], -1)
        return (grouped * scale.reshape(groups, 1, -1, 1)).reshape(weights.shape)
