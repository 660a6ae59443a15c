"""Products with weights of a few bits."""

from clika_core._ir.assumptions import Undecided
from clika_core._ir.dims import product
from clika_core.ops._context import Context, Fact, Inferred, result, rule

LARGEST_BLOCK = 1024


@rule("MatMulNBits", domain="com.microsoft")
def matmul_nbits(
    c: Context,
    x: Fact,
    packed: Fact,
    scales: Fact,
    zeros: Fact | None = None,
    groups: Fact | None = None,
    bias: Fact | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Inferred:
    is_usual = bits in (2, 4, 8) and 16 <= block_size <= LARGEST_BLOCK and block_size.bit_count() == 1
    if not is_usual or min(K, N, x.rank) < 1 or K % block_size or packed.dtype != "uint8" or x.dtype.kind in "iub":
        raise Undecided
    blocks = K // block_size
    sizes = ((packed, K * bits // 8), (scales, blocks), (zeros, -(-blocks * bits // 8)))
    if x.dtype == "float64" or any(part is not None and product(part.shape) != N * each for part, each in sizes):
        raise Undecided
    c.require_equal(x.shape[-1], K, "the input's last size and K")
    c.require_shape(bias, [N])
    return result(x.dtype, (*x.shape[:-1], N), bits=bits, block=block_size)
