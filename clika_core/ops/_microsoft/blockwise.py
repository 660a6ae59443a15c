"""Products and tables with weights of a few bits."""

import numpy as np

from clika_core._ir import dims
from clika_core._ir.assumptions import Undecided
from clika_core._ir.dims import product
from clika_core._ir.loops.builder import Builder
from clika_core._ir.loops.tensor import Tensor, apply
from clika_core._plugins.operators import Operator
from clika_core.ops._context import Context, Fact, Inferred, axis_of, only_floats, only_integers, result
from clika_core.ops._indexing import rows_at
from clika_core.ops._microsoft import DOMAIN

LARGEST_BLOCK = 1024


def infer_matmul_nbits(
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
    if not is_usual or min(K, N, x.rank) < 1 or packed.dtype != "uint8" or x.dtype.kind in "iub":
        raise Undecided
    blocks = -(-K // block_size)
    sizes = ((packed, blocks * block_size * bits // 8), (scales, blocks), (zeros, -(-blocks * bits // 8)))
    if x.dtype == "float64" or any(part is not None and product(part.shape) != N * each for part, each in sizes):
        raise Undecided
    c.require_equal(x.shape[-1], K, "the input's last size and K")
    c.require_shape(bias, [N])
    return result(x.dtype, (*x.shape[:-1], N), depth=K, bits=bits, accuracy_level=accuracy_level)


def infer_gather_block_quantized(
    c: Context,
    data: Fact,
    indices: Fact,
    scales: Fact,
    zeros: Fact | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Inferred:
    """Described only for a table of packed bytes with its blocks along the rows, as embeddings have them."""
    only_integers(indices)
    only_floats(scales)
    is_table = data.rank == 2 and (axis_of(gather_axis, 2), axis_of(quantize_axis, 2)) == (0, 1)
    are_bytes = all(x is None or x.dtype == np.uint8 for x in (data, zeros))
    if not (is_table and are_bytes and bits in (2, 4, 8) and block_size > 0):
        raise Undecided
    rows, width = c.fix(data.shape[0]), c.fix(data.shape[1]) * 8 // bits
    blocks = dims.ceildiv(width, block_size)
    if rows == 0 or scales.shape != (rows, blocks):
        raise Undecided
    c.require_shape(zeros, (rows, dims.ceildiv(blocks * bits, 8)))
    return result(scales.dtype, (*indices.shape, width), bits=bits, block=block_size)


def _fields(packed: Tensor, bits: int) -> Tensor:
    """The numbers in the bytes along the last axis, from the low bits up, as float32."""
    count = 8 // bits
    shifts = packed.builder.positions([count], 0, step=bits).cast(np.uint8)
    fields = apply("shr", packed.reshape((*packed.shape, 1)), shifts) & (2**bits - 1)
    return fields.cast(np.float32).reshape((*packed.shape[:-1], packed.shape[-1] * count))


def lower_gather_block_quantized(
    b: Builder, data: Tensor, indices: Tensor, scales: Tensor, zeros: Tensor | None = None, *, bits: int, block: int
) -> Tensor:
    def picked(table: Tensor) -> Tensor:
        return b.store(rows_at(table, indices, from_end=True))

    def per_element(x: Tensor) -> Tensor:
        return x.repeat([*[1] * indices.rank, block], each=True).cut(-1, 0, b.shape[-1])

    centre = 2 ** (bits - 1) if zeros is None else per_element(_fields(picked(zeros), bits).cut(-1, 0, scales.shape[1]))
    return (b.store(_fields(picked(data), bits)) - centre) * per_element(picked(scales).cast(np.float32))


OPERATORS = [
    Operator("MatMulNBits", domain=DOMAIN, shape=infer_matmul_nbits),
    Operator(
        "GatherBlockQuantized",
        domain=DOMAIN,
        shape=infer_gather_block_quantized,
        lower=lower_gather_block_quantized,
        fuses_as="kernel",
    ),
]
