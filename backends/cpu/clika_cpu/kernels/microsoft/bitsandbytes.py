"""The 4-bit weights of bitsandbytes: codes into a table of 16 numbers, and a scale for each block."""

import numpy as np

from clika_core.backend import Array, invalid
from clika_cpu.kernels.arguments import checked_shape, require_choice, require_shape
from clika_cpu.kernels.linear_algebra import matmul
from clika_cpu.kernels.microsoft import microsoft_kernel
from clika_cpu.kernels.microsoft.blockwise import panels, product_by_panels
from clika_cpu.kernels.numerics import rounds_once

_FP4_MAGNITUDES = np.array([0, 1 / 16, 8, 12, 4, 6, 2, 3]) / 12
# Quantiles of the normal distribution, as the QLoRA paper lists them.
_NF4 = [
    *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
]
# By `quant_type`, the number that each code stands for.
CODE_BOOKS = np.array([[*_FP4_MAGNITUDES, *-_FP4_MAGNITUDES], _NF4], np.float32)
# By `quant_type` and byte, its two numbers. The first is in the high bits.
_PAIRS = CODE_BOOKS.take(np.stack(np.divmod(np.arange(256), 16), axis=1), axis=1)


@microsoft_kernel("MatMulBnb4")
@rounds_once
def matmul_bnb4(
    a: Array,
    b: Array,
    absmax: Array,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    transB: int = 1,
    training_mode: int = 0,  # changes nothing in the result
) -> Array:
    """The weights are [N, K]. Their blocks run on from one row into the next."""
    require_choice("quant_type", quant_type, (0, 1))
    if block_size < 16 or block_size.bit_count() != 1:
        raise invalid(f"block_size must be a power of two from 16, found {block_size}")
    if b.dtype != np.uint8 or 2 * b.size < N * K or absmax.size * block_size < N * K:
        found = f"{b.dtype}{list(b.shape)} and {list(absmax.shape)}"
        raise invalid(f"B and absmax must hold the bytes and the scales of {N} x {K} weights, found {found}")
    require_shape("A", a, [*a.shape[:-1], K if transB else N])

    def expanded(panel: slice) -> Array:
        weights = _expanded(b.ravel(), absmax.ravel(), _PAIRS[quant_type], block_size, panel.start * K, panel.stop * K)
        return weights.reshape(panel.stop - panel.start, K)

    if transB:
        return product_by_panels(a, N, expanded)
    y = np.zeros(checked_shape([*a.shape[:-1], K], a.dtype), a.dtype)
    for panel in panels(N, K):
        y += matmul(a[..., panel], expanded(panel))
    return y


def _expanded(packed: Array, scales: Array, pairs: Array, block_size: int, start: int, stop: int) -> Array:
    """The weights from position `start` up to `stop`."""
    first_block, skipped = divmod(start, block_size)
    codes = packed[(start - skipped) // 2 : -(-stop // 2)]
    weights = pairs.take(codes, axis=0).ravel()
    whole_blocks, rest = divmod(len(weights), block_size)
    by_block = weights[: len(weights) - rest].reshape(whole_blocks, block_size)
    by_block *= scales[first_block : first_block + whole_blocks, None]
    if rest:
        weights[-rest:] *= scales[first_block + whole_blocks]
    return weights[skipped : skipped + stop - start]
