"""MatMulNBits and MatMulBnb4: products with weights of 2, 4 or 8 bits, which stay that small in memory."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator, Sequence

import attrs
import numpy as np

from clika_core.backend import Array, KernelSet, Node, Weights
from clika_core.loops import Builder, Dim, LoopKernel, Shape, Store, Tensor, View, dims
from clika_cpu.jit.codegen.kernel import Kernel, Step, ceildiv, finish
from clika_cpu.jit.codegen.values import BF16, F32, I32, U8, U32, Index, Pointer, Value
from clika_cpu.jit.steps.lookahead import CACHE_LINE, LONE_DISTANCE
from clika_cpu.jit.steps.microkernel import (
    FLOATS,
    Arithmetic,
    Tile,
    as_words,
    panel_columns,
    panel_vectors,
    row_tiles,
    streamed,
)
from clika_cpu.jit.target import Target
from clika_cpu.kernels.microsoft.bitsandbytes import CODE_BOOKS

# Up to this many rows decode the weights as they multiply. More rows share a decoded piece in scratch memory.
FEW_ROWS = 4
PIECE_DEPTH = 512
BLOCK_ROWS = 240

#: The number that each 4-bit code stands for, or empty if the codes are the numbers.
#: With a code book, the high half of a byte comes first.
CodeBook = tuple[float, ...]

lowering = KernelSet(domain="com.microsoft", family="kernel")


def _not_plain_constants(node: Node) -> str | None:
    weights, scales, zeros, groups = map(node.input, range(1, 5))
    if groups is not None or (zeros is not None and zeros.dtype != U8):
        return "no generated kernel for g_idx or float zero points"
    is_constant = all(part is None or part.constant is not None for part in (weights, scales, zeros))
    return None if is_constant else "its weights are not constants"


@lowering("MatMulNBits", declines=_not_plain_constants)
def matmul_nbits(
    b: Builder, x: Tensor, *others: Tensor | None, bits: int, block: int, code_book: CodeBook = ()
) -> Tensor:
    packed, scales, zeros = (None if part is None else part.constant for part in map(b.node.input, range(1, 4)))
    assert packed is not None and scales is not None
    columns, rows = dims.static(b.shape[-1]), dims.product(x.shape[:-1])
    scales = scales.reshape(columns, -1)
    if zeros is not None:
        fields = zeros.reshape(columns, -1, 1) >> np.arange(0, 8, bits, dtype=U8)
        zeros = (fields & (2**bits - 1)).reshape(columns, -1)[:, : scales.shape[1]].T
    a = b.operand(x.reshape((rows, x.shape[-1])), plain=[1], contiguous=1)
    words = np.ascontiguousarray(packed).reshape(columns, -1).view(U32)
    fields = {"a": a, "words": words.T, "scales": scales.T, "zeros": zeros, "bits": bits, "block": block}
    y = b.accumulate(BlockQuantizedMatMul, (rows, columns), F32, code_book=code_book, **fields).reshape(b.shape)
    return y + others[4] if others[4:] and others[4] is not None else y


@lowering("MatMulBnb4", declines=_not_plain_constants)
def matmul_bnb4(b: Builder, x: Tensor, *others: Tensor, block: int, quant_type: int) -> Tensor:
    return matmul_nbits(b, x, *others, bits=4, block=block, code_book=tuple(CODE_BOOKS[quant_type].tolist()))


@attrs.define(eq=False, kw_only=True)
class BlockQuantizedMatMul(LoopKernel):
    """`words` is [depth * bits / 32, columns]; `scales` and `zeros` are [blocks, columns]."""

    a: View
    words: Array
    scales: Array
    zeros: Array | None
    bits: int
    block: int
    code_book: CodeBook

    @property
    def flops(self) -> Dim:
        return 2 * dims.product(self.shape) * self.a.shape[1]

    def operands(self) -> list[View]:
        return [self.a, View.of(self.words), View.of(self.scales)]

    def step(self, weights: Weights, target: Target, threads: int) -> Step:
        vectors = next(iter(FLOATS.heights(target)))

        def panels(array: Array, dtype: np.dtype) -> View:
            return View.of(weights.pack("jit.panels", array, threads, 1, vectors, target.lanes, 1, dtype))

        parts = (
            panels(self.words, U32),
            panels(self.scales, F32),
            None if self.zeros is None else panels(self.zeros, U8),
        )
        tiling = vectors, target.product_type
        return BlockQuantizedStep(
            self.shape, self.stores, self.a, *parts, self.bits, self.block, self.code_book, *tiling
        )


@attrs.frozen
class BlockQuantizedStep(Step):
    shape: Shape
    stores: tuple[Store, ...]
    a: View
    words: View
    scales: View
    zeros: View | None
    bits: int
    block: int
    code_book: CodeBook
    vectors: int
    #: What the operands are rounded to, where many rows share the decoded weights.
    products: np.dtype

    @property
    def name(self) -> str:
        return f"matmul.{self.bits}bit"

    def emit(self, k: Kernel) -> None:
        _Emitter(self, k).emit()


class _Emitter:
    def __init__(self, step: BlockQuantizedStep, k: Kernel) -> None:
        self.step, self.k, self.lanes = step, k, k.target.lanes
        self.width, self.per_word = step.vectors * self.lanes, 32 // step.bits
        self.blocks = dims.static(step.a.shape[1]) // step.block
        self.sums = k.scratch(F32, BLOCK_ROWS * self.width)

    def emit(self) -> None:
        k, step = self.k, self.step
        rows, columns = k.dims(step.shape)
        panels = ceildiv(columns, self.width)
        cycles = (rows + 1) * columns * (self.blocks * step.block // self.lanes)
        pieces = k.max(ceildiv(rows, BLOCK_ROWS), k.min(ceildiv(k.threads_for(cycles), panels), rows // 16))
        piece, self.panel = k.task([pieces, panels], cycles)
        first, end = (rows * n // k.max(pieces, 1) for n in (piece, piece + 1))
        for are_few in k.cases(rows <= FEW_ROWS):
            (self._decode_in_place if are_few else self._decode_ahead)(first, end - first)
        for valid in panel_columns(k, self.panel, columns, self.width):
            for row in k.loop(0, end - first):
                for start, mask in panel_vectors(k, valid, self.lanes):
                    sums = (self.sums + (row * self.width + start)).load(self.lanes)
                    finish(step.stores, [first + row, self.panel * self.width + start], sums, mask)

    def _decode_in_place(self, first: Index, count: Index) -> None:
        k, step = self.k, self.step
        for row, height in row_tiles(k, count, 2):
            total = Tile(k, FLOATS, height, step.vectors)
            for block in k.loop(0, self.blocks):
                tile = Tile(k, FLOATS, height, step.vectors)
                for depth, levels in self._levels(block):
                    rows = [k.at(step.a, first + row + i, depth) for i in range(height)]
                    tile.add(0, len(levels), rows, 1, functools.partial(operator.getitem, levels))
                total.add_scaled(tile, self._of_block(step.scales, block))
            total.store(self.sums + row * self.width, self.width)

    def _decode_ahead(self, first: Index, count: Index) -> None:
        k, step = self.k, self.step
        arithmetic, together = Arithmetic(step.products, step.products), max(PIECE_DEPTH // step.block, 1)
        group, longest, tall = arithmetic.group, together * step.block, arithmetic.heights(k.target)[step.vectors]
        decoded, rounded = k.scratch(F32, longest // group * self.width), k.scratch(BF16, tall * longest)
        for begin in k.loop(0, self.blocks, together):
            end = k.min(begin + together, self.blocks)
            length = (end - begin) * step.block
            for block in k.loop(begin, end):
                self._decode(block, decoded + (block - begin) * (step.block // group * self.width), group)
            for row, height in row_tiles(k, count, tall):
                tile, sums = Tile(k, arithmetic, height, step.vectors), self.sums + row * self.width
                with k.when(begin > 0):
                    tile.load(sums, self.width)
                rows = [k.at(step.a, first + row + i, begin * step.block) for i in range(height)]
                if group > 1:
                    sources, rows = rows, [rounded + i * longest for i in range(height)]
                    for at in k.loop(0, length, self.lanes):
                        for source, copy in zip(sources, rows, strict=True):
                            (copy + at).store((source + at).load(self.lanes).cast(BF16))
                columns = streamed(arithmetic, decoded.to(step.products), step.vectors)
                tile.accumulate(length // group, rows, group, columns)
                tile.store(sums, self.width)

    def _decode(self, block: Index, panel: Pointer, group: int) -> None:
        scales = self._of_block(self.step.scales, block)
        for depth, levels in self._levels(block):
            for i in range(0, len(levels), group):
                place = panel + (depth - block * self.step.block + i) // group * self.width
                for j, scale in enumerate(scales):
                    (place + j * self.lanes).store(as_words([line[j] * scale for line in levels[i : i + group]]))

    def _of_block(self, view: View, block: Index) -> list[Value]:
        return self._vectors(self.k.start(view) + (self.panel * self.blocks + block) * self.width)

    def _vectors(self, place: Pointer) -> list[Value]:
        return [(place + j * self.lanes).load(self.lanes) for j in range(self.step.vectors)]

    def _levels(self, block: Index) -> Iterator[tuple[Index, Sequence[Sequence[Value]]]]:
        """Loop over a block's words, giving the depth of each and its weights less their zero points."""
        k, step, count = self.k, self.step, self.step.block // self.per_word
        zeros = (
            [None] * step.vectors if step.zeros is None else [z.cast(F32) for z in self._of_block(step.zeros, block)]
        )
        for word in k.loop(0, count):
            place = k.start(step.words) + ((self.panel * self.blocks + block) * count + word) * self.width
            for line in () if k.target.is_zen else range(0, 4 * self.width, CACHE_LINE):
                (place.to(U8) + (LONE_DISTANCE + line)).prefetch()
            words = self._vectors(place)
            shifts = [shift ^ 4 if step.code_book else shift for shift in range(0, 32, step.bits)]
            levels = [[self._level(w >> shift, zero) for w, zero in zip(words, zeros, strict=True)] for shift in shifts]
            yield (block * count + word) * self.per_word, levels

    def _level(self, field: Value, zero: Value | None) -> Value:
        """The weight in the low bits of `field`."""
        k, levels = self.k, 2**self.step.bits
        middle = levels // 2 if zero is None else 0
        if self.step.code_book:
            return _looked_up(k, self.step.code_book, field)
        if k.target.is_avx512 and levels <= self.lanes:
            level = _looked_up(k, [lane % levels - middle for lane in range(self.lanes)], field)
        else:
            level = ((field & (levels - 1)).bits_as(I32) - middle).cast(F32)
        return level if zero is None else level - zero


def _looked_up(k: Kernel, table: Sequence[float], field: Value) -> Value:
    """The entry that the low bits of each lane name, in a table whose length is a power of two."""
    if k.target.is_x86 and len(table) == field.lanes >= 8:
        # A permutation looks at the low bits only, so it masks and converts in one instruction.
        name = "llvm.x86.avx512.permvar.sf.512" if k.target.is_avx512 else "llvm.x86.avx2.permps"
        entries = k.vector(table, F32)
        return k.call(name, entries, entries, field, pure=True)
    if len(table) == 1:
        return k.vector([table[0]] * field.lanes, F32)
    half = len(table) // 2
    return k.select((field & half) > 0, _looked_up(k, table[half:], field), _looked_up(k, table[:half], field))
