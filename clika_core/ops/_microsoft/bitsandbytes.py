"""Products with the 4-bit weights of bitsandbytes."""

from clika_core._ir.assumptions import Undecided
from clika_core._plugins.operators import Operator
from clika_core.ops._context import Context, Fact, Inferred, only_floats, result
from clika_core.ops._microsoft import DOMAIN
from clika_core.ops._microsoft.blockwise import infer_matmul_nbits


def infer_matmul_bnb4(
    c: Context,
    x: Fact,
    packed: Fact,
    scales: Fact,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    transB: int = 1,
    training_mode: int = 0,
) -> Inferred:
    """Described only where each row has whole blocks, so that the sizes are those of MatMulNBits."""
    only_floats(scales)
    if quant_type not in (0, 1) or not transB or block_size < 1 or K % block_size:
        raise Undecided
    ((dtype, shape),) = infer_matmul_nbits(c, x, packed, scales, K=K, N=N, block_size=block_size).outputs
    return result(dtype, shape, depth=K, quant_type=quant_type)


OPERATORS = [Operator("MatMulBnb4", DOMAIN, shape=infer_matmul_bnb4)]
