"""QMoE: a mixture of experts whose weights are integers of 2 to 8 bits, or floats of 4 or 8."""

from typing import Any

import attrs
import numpy as np

from clika_core.backend import Array, Node, invalid
from clika_cpu.kernels.arguments import require_choice
from clika_cpu.kernels.microsoft import microsoft_kernel
from clika_cpu.kernels.microsoft.blockwise import product_by_panels, unpacked
from clika_cpu.kernels.microsoft.experts import Mixture, Projection, require_experts
from clika_cpu.kernels.microsoft.small_floats import FLOAT4_VALUES, scaled_product
from clika_cpu.kernels.refusals import lacking, only_attributes

QUANTIZATION_ATTRIBUTES = (
    *("quant_type", "block_size", "weights_prepacked", "accuracy_level", "expert_weight_bits"),
    *(f"fc{layer}_expert_weight_bits" for layer in (1, 2, 3)),
)
_ACTIVATION_SCALES = {17: "fc1_act_scale", 18: "fc2_act_scale", 19: "fc1_act_block_scale", 20: "fc2_act_block_scale"}


@attrs.frozen
class IntegerWeights:
    """Rows of `bits`-wide fields, with a scale and perhaps a zero point for each row or each block of a row."""

    packed: Array
    scales: Array
    zero_points: Array | None
    bits: int

    def multiply(self, expert: int, x: Array) -> Array:
        depth, rows = x.shape[1], self.scales.shape[1]
        # Older files declare the last two sizes swapped, with the same bytes.
        packed = self.packed[expert].reshape(rows, -(-depth * self.bits // 8))
        scales = self.scales[expert].reshape(rows, -1)
        zeros = self._zeros(expert, *scales.shape)

        def expanded(panel: slice) -> Array:
            fields = unpacked(packed[panel], self.bits)[:, :depth]
            by_block = fields.reshape(len(fields), scales.shape[1], -1)
            by_block -= zeros[panel, :, None]
            by_block *= scales[panel, :, None].astype(np.float32)
            return by_block.reshape(fields.shape)

        return product_by_panels(x, rows, expanded)

    def _zeros(self, expert: int, rows: int, blocks: int) -> Array:
        if self.zero_points is None:
            return np.broadcast_to(np.float32(2 ** (self.bits - 1)), (rows, blocks))
        fields = unpacked(self.zero_points[expert], self.bits)
        # Without blocks, the zero points of neighbouring rows share a byte.
        return fields[:rows, None] if fields.ndim == 1 else fields[:, :blocks]


@attrs.frozen
class Float4Weights:
    """Two E2M1 numbers in a byte, a scale for each block of a row, and one for each expert."""

    packed: Array
    scales: Array
    global_scales: Array | None
    #: Whether the bytes lie as [outputs, inputs / 2], and not as the [inputs, outputs / 2] that is declared.
    by_rows: bool

    def multiply(self, expert: int, x: Array) -> Array:
        packed, scales = self.packed[expert], self.scales[expert]
        depth, (rows, blocks) = x.shape[1], scales.shape

        def from_columns(panel: slice) -> Array:
            wanted = np.arange(rows)[panel]
            codes = (packed.reshape(depth, rows // 2)[:, wanted // 2] >> wanted % 2 * 4).T & 15
            by_block = FLOAT4_VALUES[codes].reshape(len(codes), blocks, -1)
            return (by_block * scales[panel, :, None].astype(np.float32)).reshape(codes.shape)

        if self.by_rows:
            y = scaled_product(x, packed.reshape(rows, depth // 2), scales, depth // blocks)
        else:
            y = product_by_panels(x, rows, from_columns)
        return y if self.global_scales is None else y * self.global_scales[expert]


@attrs.frozen
class Float8Weights:
    """Rows of float8 numbers, with a scale for each square block or, if `block_size` is 0, for each expert."""

    values: Array
    scales: Array
    block_size: int

    def multiply(self, expert: int, x: Array) -> Array:
        values, scales = self.values[expert], self.scales[expert].astype(np.float32)

        def expanded(panel: slice) -> Array:
            if self.block_size < 1:
                return values[panel].astype(np.float32) * scales
            rows, columns = (np.arange(size) // self.block_size for size in values.shape)
            return values[panel].astype(np.float32) * scales[np.ix_(rows[panel], columns)]

        return product_by_panels(x, len(values), expanded)


def _declines(node: Node) -> str | None:
    if node.attributes.get("quant_type", "int") == "int" and node.attributes.get("weights_prepacked") == 1:
        return "no support for weights_prepacked=1, which is a layout for one family of GPUs"
    known = only_attributes(*attrs.fields_dict(Mixture), *QUANTIZATION_ATTRIBUTES)
    return known(node) or lacking(inputs=_ACTIVATION_SCALES)(node)


@microsoft_kernel("QMoE", declines=_declines, half_weights=(3, 6, 9))
def quantized_mixture_of_experts(
    x: Array,
    logits: Array,
    *inputs: Array | None,
    quant_type: str = "int",
    expert_weight_bits: int = 4,
    fc1_expert_weight_bits: int = 0,
    fc2_expert_weight_bits: int = 0,
    fc3_expert_weight_bits: int = 0,
    block_size: int = 0,
    weights_prepacked: int = -1,
    accuracy_level: int = 0,  # the least accuracy allowed, and this kernel gives the most
    **shared: Any,
) -> Array:
    """`inputs` has the weights, scales and bias of three layers; their zero points; router weights; global scales."""
    require_choice("quant_type", quant_type, ("int", "fp4", "nvfp4", "fp8"))
    given = [*inputs, *[None] * 15]
    zero_points, shares, global_scales = given[9:12], given[12], [*given[13:15], None]
    require_experts(logits, *given[:12], *global_scales)
    widths = fc1_expert_weight_bits, fc2_expert_weight_bits, fc3_expert_weight_bits

    def projection(layer: int) -> Projection:
        weights, scales, bias = given[3 * layer : 3 * layer + 3]
        if quant_type == "fp8" and block_size < 1:
            scales = global_scales[layer]
        if weights is None or scales is None:
            raise invalid(f"fc{layer + 1} needs weights and scales")
        if quant_type == "fp8":
            return Projection(Float8Weights(weights, scales, block_size).multiply, bias)
        require_choice("the weights' type", weights.dtype.name, ["uint8"])
        if quant_type != "int":
            return Projection(
                Float4Weights(weights, scales, global_scales[layer], weights_prepacked == 1).multiply, bias
            )
        bits = widths[layer] or expert_weight_bits
        return Projection(IntegerWeights(weights, scales, zero_points[layer], bits).multiply, bias)

    up = None if given[6] is None else projection(2)
    return Mixture(**shared).apply(x, logits, shares, projection(0), projection(1), up)
