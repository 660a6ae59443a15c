"""Products with weights [outputs, inputs] of float8 or float4, which have a scale for each block of a row."""

import ml_dtypes
import numpy as np

from clika_core.backend import Array, invalid
from clika_cpu.kernels.arguments import require_shape, single
from clika_cpu.kernels.microsoft import microsoft_kernel
from clika_cpu.kernels.microsoft.blockwise import product_by_panels
from clika_cpu.kernels.microsoft.fused import with_bias
from clika_cpu.kernels.numerics import widened

FLOAT8 = ml_dtypes.float8_e4m3fn
#: By code, the numbers of the format E2M1.
FLOAT4_VALUES = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)
_FLOAT4_PAIRS = FLOAT4_VALUES[np.arange(256)[:, None] >> [0, 4] & 15]


def scaled_product(x: Array, weights: Array, scales: Array, block_size: int) -> Array:
    """Weights of the type uint8 hold two float4 numbers each, the first in the low bits."""
    is_packed = weights.dtype == np.uint8
    if weights.ndim != 2 or block_size < 1:
        raise invalid(f"cannot cut weights of shape {list(weights.shape)} into blocks of {block_size}")
    rows, depth = len(weights), weights.shape[1] * (2 if is_packed else 1)
    require_shape("the input", x, [*x.shape[:-1], depth])
    require_shape("the weights' scales", scales, [rows, -(-depth // block_size)])

    def expanded(panel: slice) -> Array:
        part = weights[panel]
        values = _FLOAT4_PAIRS[part].reshape(len(part), depth) if is_packed else part.astype(np.float32)
        return values * scales[panel].astype(np.float32).take(np.arange(depth) // block_size, axis=1)

    return product_by_panels(x, rows, expanded)


@microsoft_kernel("MatMulBlockQuantizedFp8Weight")
def matmul_float8(
    a: Array, b: Array, scales: Array, a_scale: Array | None = None, bias: Array | None = None, *, block_size: int = 128
) -> Array:
    x = widened(a)
    if a_scale is not None:
        step, largest = single("a_scale", a_scale), float(ml_dtypes.finfo(FLOAT8).max)
        x = (x / step).clip(-largest, largest).astype(FLOAT8).astype(np.float32) * step
    return with_bias(scaled_product(x, b, scales, block_size), bias).astype(a.dtype, copy=False)


@microsoft_kernel("MatMulBlockQuantizedFp4Weight")
def matmul_float4(
    a: Array,
    b: Array,
    scales: Array,
    global_scale: Array,
    input_scale: Array | None = None,  # has no effect, by the operator's definition
    bias: Array | None = None,
    *,
    block_size: int = 16,
) -> Array:
    y = scaled_product(widened(a), b, scales.view(FLOAT8), block_size) * single("weight_scale_2", global_scale)
    return with_bias(y, bias).astype(a.dtype, copy=False)
