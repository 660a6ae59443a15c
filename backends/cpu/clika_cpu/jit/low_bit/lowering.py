"""MatMulNBits and MatMulBnb4 as kernels of the loop IR."""

from __future__ import annotations

import attrs

from clika_core.backend import KernelSet, Node, Weights
from clika_core.loops import Builder, Dim, LoopKernel, Tensor, View, dims
from clika_cpu.jit.codegen.values import F32, U8
from clika_cpu.jit.low_bit.weights import BlockMatrix, BlockPanels, CodeBook
from clika_cpu.jit.steps.routing import Segments
from clika_cpu.jit.target import Target
from clika_cpu.kernels.microsoft.bitsandbytes import CODE_BOOKS

#: The `accuracy_level` with which a file allows its activations to be rounded to int8.
INT8_LEVEL = 4

lowering = KernelSet(domain="com.microsoft", family="kernel")


def _not_plain_constants(node: Node) -> str | None:
    weights, scales, zeros, groups = map(node.input, range(1, 5))
    if groups is not None or (zeros is not None and zeros.dtype != U8):
        return "no generated kernel for g_idx or float zero points"
    is_constant = all(part is None or part.constant is not None for part in (weights, scales, zeros))
    return None if is_constant else "its weights are not constants"


@lowering("MatMulNBits", declines=_not_plain_constants)
def matmul_nbits(
    b: Builder,
    x: Tensor,
    *others: Tensor | None,
    depth: int,
    bits: int,
    accuracy_level: int = 0,
    code_book: CodeBook = (),
) -> Tensor:
    codes, scales, zeros = (None if part is None else part.constant for part in map(b.node.input, range(1, 4)))
    assert codes is not None and scales is not None
    columns, rows = dims.static(b.shape[-1]), dims.product(x.shape[:-1])
    matrix = BlockMatrix.of(columns, codes, scales, zeros, bits, code_book)
    x = x.reshape((rows, depth))
    if (missing := matrix.depth - depth) > 0:  # The last block is not full.
        x = b.concatenate([x, b.number(0, F32).broadcast((rows, missing))], 1)
    a = b.operand(x, plain=[1], contiguous=1)
    y = b.accumulate(LowBitMatMul, (rows, columns), F32, a=a, matrix=matrix, in_int8=accuracy_level == INT8_LEVEL)
    y = y.reshape(b.shape)
    return y + others[4] if others[4:] and others[4] is not None else y


@lowering("MatMulBnb4", declines=_not_plain_constants)
def matmul_bnb4(b: Builder, x: Tensor, *others: Tensor, depth: int, quant_type: int) -> Tensor:
    return matmul_nbits(b, x, *others, depth=depth, bits=4, code_book=tuple(CODE_BOOKS[quant_type].tolist()))


@attrs.define(eq=False, kw_only=True)
class LowBitMatMul(LoopKernel):
    """`a` is [rows, depth], and the shape is [rows, columns]."""

    a: View
    matrix: BlockMatrix
    #: Whether `a` may be rounded to int8.
    in_int8: bool
    segments: Segments | None = None

    @property
    def flops(self) -> Dim:
        return 2 * dims.product(self.shape) * self.a.shape[1]

    def operands(self) -> list[View]:
        """Of experts' weights a run reads only some, so a profile does not count them."""
        return [self.a, *self.matrix.views()] if self.segments is None else [self.a, self.segments.table]

    def panels(self, weights: Weights, target: Target) -> BlockPanels:
        return self.matrix.packed(weights, target, self.segments.experts if self.segments else 1)
