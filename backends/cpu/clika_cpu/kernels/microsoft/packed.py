"""Weights in blocks that hold their own scales."""

import ml_dtypes
import numpy as np

from clika_core.backend import Array, element_type, invalid
from clika_cpu.kernels.arguments import integers, require_choice, require_shape
from clika_cpu.kernels.gguf import dequantize_packed
from clika_cpu.kernels.microsoft import microsoft_kernel
from clika_cpu.kernels.microsoft.blockwise import product_by_panels
from clika_cpu.kernels.numerics import rounds_once

# By `packed_type`, which follows the numbers of GGUF's types.
_PLAIN_TYPES = {0: np.float32, 1: np.float16, 30: ml_dtypes.bfloat16}
_BLOCK_FORMATS = {
    2: "q4_0",
    6: "q5_0",
    8: "q8_0",
    13: "q5_k",
    14: "q6_k",
    16: "iq2_xxs",
    17: "iq2_xs",
    18: "iq3_xxs",
    20: "iq4_nl",
    22: "iq2_s",
    23: "iq4_xs",
    42: "q2_0",
}
# By `blk_quant_type`, a block of 32 weights of one column.
_Q4_BLOCKS = {
    0: np.dtype([("scale", "<f4"), ("codes", "u1", 16)]),
    1: np.dtype([("scale", "<f4"), ("zero", "u1"), ("codes", "u1", 16)]),
}


@microsoft_kernel("GatherPacked")
def gather_packed(table: Array, indices: Array, *, K: int, packed_type: int, output_dtype: int = 16) -> Array:
    """By the operator's definition, an index out of range gives row 0."""
    require_choice("packed_type", packed_type, sorted(_PLAIN_TYPES | _BLOCK_FORMATS))
    rows = table[np.where((indices < 0) | (indices >= len(table)), 0, indices).ravel()].ravel()
    shape = [*indices.shape, K]
    if packed_type in _PLAIN_TYPES:
        return rows.view(_PLAIN_TYPES[packed_type]).reshape(shape).astype(element_type(output_dtype))
    name = f"gguf:{_BLOCK_FORMATS[packed_type]}"
    return dequantize_packed(rows, format=name, shape=shape, output_dtype=output_dtype)


@microsoft_kernel("MatMulFpQ4")
@rounds_once
def matmul_fp_q4(a: Array, b: Array, b_shape: Array, *, blk_quant_type: int = 1) -> Array:
    """The forerunner of MatMulNBits. A block has its first 16 codes in the low halves of its bytes."""
    require_choice("blk_quant_type", blk_quant_type, _Q4_BLOCKS)
    require_shape("B_shape", b_shape, [2])
    (depth, columns), layout = integers("B_shape", b_shape), _Q4_BLOCKS[blk_quant_type]
    require_shape("A", a, [*a.shape[:-1], depth])
    count = -(-depth // 32)
    if b.dtype != np.uint8 or b.size != columns * count * layout.itemsize:
        raise invalid(f"B must have {columns * count * layout.itemsize} bytes, found {b.dtype}{list(b.shape)}")
    records = np.ascontiguousarray(b).ravel().view(layout).reshape(columns, count, 1)

    def expanded(panel: slice) -> Array:
        blocks = records[panel]
        codes = np.concatenate([blocks["codes"] & 15, blocks["codes"] >> 4], axis=-1)[:, :, 0].astype(np.float32)
        weights = (codes - (blocks["zero"] if blk_quant_type else 8)) * blocks["scale"]
        return weights.reshape(len(blocks), 32 * count)[:, :depth]

    return product_by_panels(a, columns, expanded)
