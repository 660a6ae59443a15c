"""Matrices of codes with a scale for each block: as a file has them, and packed in panels of columns."""

from __future__ import annotations

from collections.abc import Sequence

import attrs
import numpy as np

from clika_core.backend import Array, Weights
from clika_core.loops import View
from clika_cpu.jit.arithmetic.floats import FLOATS
from clika_cpu.jit.codegen.step_function import StepFunction
from clika_cpu.jit.codegen.values import F32, I32, U8, U32, Index, Pointer, Value
from clika_cpu.jit.target import Target

#: The number that each 4-bit code stands for, or empty if the codes are the numbers.
#: With a code book, the high half of a byte comes first.
CodeBook = tuple[float, ...]


@attrs.frozen(eq=False)
class BlockMatrix:
    """Each array has a row for each column of the matrix. `words` and `zeros` hold fields, from the low bits up."""

    words: Array
    scales: Array
    zeros: Array | None
    bits: int
    code_book: CodeBook = ()

    @classmethod
    def of(
        cls, columns: int, codes: Array, scales: Array, zeros: Array | None, bits: int, code_book: CodeBook = ()
    ) -> BlockMatrix:
        """From arrays of any shape. Nothing is copied, so that two nodes with one table also share its panels."""
        words = np.ascontiguousarray(codes).reshape(columns, -1).view(U32)
        zeros = None if zeros is None else zeros.reshape(columns, -1)
        return cls(words, scales.reshape(columns, -1), zeros, bits, code_book)

    @property
    def depth(self) -> int:
        return self.words.shape[1] * 32 // self.bits

    def views(self) -> list[View]:
        return [View.of(self.words), View.of(self.scales)]

    def packed(self, weights: Weights, target: Target, groups: int) -> BlockPanels:
        """Each of `groups` equal runs of columns starts a new panel."""
        vectors, blocks = next(iter(FLOATS.heights(target))), self.scales.shape[1]
        layout = groups, vectors * target.lanes
        words = weights.pack("jit.word_panels", self.words, *layout)
        scales = weights.pack("jit.scale_panels", self.scales, *layout)
        zeros = None
        if self.zeros is not None:
            zeros = View.of(weights.pack("jit.field_panels", self.zeros, *layout, self.bits, blocks))
        block = self.depth // blocks
        return BlockPanels(View.of(words), View.of(scales), zeros, self.bits, block, blocks, self.code_book, vectors)


@attrs.frozen
class BlockPanels:
    """`words` is [panels, blocks, words of a block, width]. `scales` and `zeros` are [panels, blocks, width]."""

    words: View
    scales: View
    zeros: View | None
    bits: int
    block: int
    blocks: int
    code_book: CodeBook
    #: The width of a panel.
    vectors: int

    @property
    def depth(self) -> int:
        return self.blocks * self.block

    @property
    def per_word(self) -> int:
        return 32 // self.bits

    @property
    def middle(self) -> int:
        """The zero point, unless there are `zeros`."""
        return 2 ** (self.bits - 1)


class PanelReader:
    """Loads from packed panels. A `serial` counts blocks through all panels."""

    def __init__(self, k: StepFunction, panels: BlockPanels) -> None:
        self._k, self._panels, self._lanes = k, panels, k.target.lanes
        self.width = panels.vectors * self._lanes
        self.words_per_block = panels.block // panels.per_word

    def word_place(self, serial: Index, word: Index) -> Pointer:
        return self._k.start(self._panels.words) + (serial * self.words_per_block + word) * self.width

    def scale_place(self, serial: Index) -> Pointer:
        return self._k.start(self._panels.scales) + serial * self.width

    def vectors(self, place: Pointer) -> list[Value]:
        return [(place + start).load(self._lanes) for start in range(0, self.width, self._lanes)]

    def scales(self, serial: Index) -> list[Value]:
        return [scale.cast(F32) for scale in self.vectors(self.scale_place(serial))]

    def zeros(self, serial: Index) -> list[Value] | None:
        if self._panels.zeros is None:
            return None
        places = self._k.start(self._panels.zeros).to(U8) + serial * self.width
        return [zero.cast(I32) for zero in self.vectors(places)]

    def levels(self, words: Sequence[Value], zeros: Sequence[Value] | None, position: Index) -> list[Value]:
        """The weights at one position in their words, less their zero points, as floats."""
        shift = position * self._panels.bits
        shift = shift ^ 4 if self._panels.code_book else shift
        fields = [word >> (shift.cast(U32) if isinstance(shift, Value) else shift) for word in words]
        if zeros is None:
            return [self._number(field, self._panels.middle) for field in fields]
        return [self._number(field, 0) - zero.cast(F32) for field, zero in zip(fields, zeros, strict=True)]

    def _number(self, field: Value, zero: int) -> Value:
        k, count = self._k, 2**self._panels.bits
        if self._panels.code_book:
            return _looked_up(k, self._panels.code_book, field)
        if k.target.is_avx512 and count <= self._lanes:
            return _looked_up(k, [lane % count - zero for lane in range(self._lanes)], field)
        return ((field & (count - 1)).bits_as(I32) - zero).cast(F32)


def _looked_up(k: StepFunction, table: Sequence[float], field: Value) -> Value:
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
