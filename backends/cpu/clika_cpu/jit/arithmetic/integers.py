"""Products of integers: unsigned bytes by signed ones, and int16 by int16. All of them are exact."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

import attrs
import numpy as np

from clika_core.loops import Dim
from clika_cpu.jit.arithmetic.family import Arithmetic, Sums
from clika_cpu.jit.codegen.values import I8, I16, I32, I64, U8, U16, Pointer, Value
from clika_cpu.jit.target import Target


@attrs.frozen
class Integers(Arithmetic):
    #: What is taken from each element of a row before it is multiplied. The caller adds its share back.
    row_offset: ClassVar[int] = 0

    @property
    def sums(self) -> np.dtype:
        return I32


@attrs.frozen
class ShortPairs(Integers):
    """x86's `vpdpwssd`, or without VNNI `vpmaddwd` and an addition."""

    def heights(self, target: Target) -> dict[int, int]:
        return {2: 6, 1: 10} if target.registers == 16 and not target.has_byte_dot else super().heights(target)

    def multiply_add(self, row: Value, column: Value, total: Value) -> Value:
        f, left, right = total.f, row.bits_as(I16), column.bits_as(I16)
        if f.target.has_byte_dot:
            return f.call(f"llvm.x86.avx512.vpdpwssd.{32 * total.lanes}", total, total, left, right)
        return f.pinned(total + short_products(left, right))


SHORTS = ShortPairs(I16, I16)


@attrs.frozen
class ByteDots(Integers):
    """VNNI's `vpdpbusd`, and NEON's `usdot`."""

    def multiply_add(self, row: Value, column: Value, total: Value) -> Value:
        f = total.f
        name = f"x86.avx512.vpdpbusd.{32 * total.lanes}" if f.target.is_x86 else "aarch64.neon.usdot.v4i32.v16i8"
        return f.call(f"llvm.{name}", total, total, row.bits_as(U8), column.bits_as(I8))


@attrs.frozen
class SaturatingBytes(Integers):
    """x86's `vpmaddubsw`, which is exact only for weights that `packing.byte_panels` has laid out."""

    def heights(self, target: Target) -> dict[int, int]:
        return {2: 5, 1: 10} if target.registers == 16 else {4: 6, 3: 8, 2: 12, 1: 12}

    def multiply_add(self, row: Value, column: Value, total: Value) -> Value:
        return total + widened_pairs(pair_products(row, column))


@attrs.frozen
class SignedByteDots(Integers):
    """NEON's `sdot`, which needs signed rows."""

    row_offset = 128

    def row_value(self, place: Pointer, lanes: int) -> Value:
        return super().row_value(place, lanes) ^ 0x80808080

    def multiply_add(self, row: Value, column: Value, total: Value) -> Value:
        return total.f.call("llvm.aarch64.neon.sdot.v4i32.v16i8", total, total, row.bits_as(I8), column.bits_as(I8))


@attrs.frozen
class ByteMatrices(Integers):
    """NEON's `usmmla`, the form of `smmla` for unsigned rows: two rows of eight bytes by two such columns.

    A register holds a 2 by 2 square of sums. So the two registers that would hold four columns of two rows, one row
    each, hold the left square and the right one.
    """

    rows_together = 2

    @property
    def group(self) -> int:
        return 8

    def heights(self, target: Target) -> dict[int, int]:
        return {2: 12, 3: 8, 1: 12}

    def columns(self, place: Pointer, vectors: int, lanes: int) -> list[Value]:
        return super().columns(place, 2 * vectors, lanes)

    def add_step(self, sums: Sums, rows: Sequence[Pointer], columns: Sequence[Value]) -> Sums:
        added = []
        for upper in range(0, len(sums), 2):
            first, second = (row.to(I32).load(2) for row in rows[upper : upper + 2])
            both = first.pick(range(4), second)
            for side in (0, 1):
                pairs = zip(columns[side::2], sums[upper + side], strict=True)
                added.append([self.multiply_add(both, column, total) for column, total in pairs])
        return added

    def multiply_add(self, row: Value, column: Value, total: Value) -> Value:
        return total.f.call("llvm.aarch64.neon.usmmla.v4i32.v16i8", total, total, row.bits_as(U8), column.bits_as(I8))

    def from_registers(self, sums: Sums) -> Sums:
        return [
            [
                a.bits_as(I64).pick([half, 2 + half], b.bits_as(I64)).bits_as(I32)
                for a, b in zip(*sums[upper : upper + 2], strict=True)
            ]
            for upper in range(0, len(sums), 2)
            for half in (0, 1)
        ]

    def to_registers(self, sums: Sums) -> Sums:
        """The exchange of halves is its own inverse."""
        return self.from_registers(sums)


@attrs.frozen
class WidenedBytes(Integers):
    """For NEON without dot products."""

    def heights(self, target: Target) -> dict[int, int]:
        return {3: 6, 2: 8, 1: 12}

    def multiply_add(self, row: Value, column: Value, total: Value) -> Value:
        unsigned, signed = row.bits_as(U16), column.bits_as(I16)
        even, odd = (unsigned & 0xFF).bits_as(I16) * ((signed << 8) >> 8), (unsigned >> 8).bits_as(I16) * (signed >> 8)
        return total + pair_sums(even) + pair_sums(odd)


def byte_arithmetic(target: Target, rows: Dim, depth: Dim) -> Integers:
    """The quickest family that this processor has."""
    if target.is_x86:
        return (ByteDots if target.has_byte_dot else SaturatingBytes)(U8, I8)
    if target.has_byte_dot:
        return (ByteMatrices if depth % 8 == 0 and rows != 1 else ByteDots)(U8, I8)
    return (SignedByteDots if target.has("dotprod") else WidenedBytes)(U8, I8)


def pair_products(unsigned: Value, signed: Value) -> Value:
    """On x86, the 16-bit sums of neighbouring products of bytes. They saturate."""
    f, left, right = unsigned.f, unsigned.bits_as(U8), signed.bits_as(I8)
    name = "avx512.pmaddubs.w.512" if f.target.is_avx512 else "avx2.pmadd.ub.sw"
    return f.call(f"llvm.x86.{name}", f.constant(0, I16, left.lanes // 2), left, right, pure=True)


def short_products(a: Value, b: Value) -> Value:
    """On x86, the int32 sums of neighbouring products of int16."""
    name = "avx512.pmaddw.d.512" if a.f.target.is_avx512 else "avx2.pmadd.wd"
    return a.f.call(f"llvm.x86.{name}", a.f.constant(0, I32, a.lanes // 2), a, b, pure=True)


def widened_pairs(x: Value) -> Value:
    """`pair_sums`, in one instruction of x86."""
    return short_products(x, x.f.constant(1, I16, x.lanes))


def pair_sums(x: Value) -> Value:
    """The int32 sums of neighbouring lanes."""
    wide = x.cast(I32)
    return wide.pick(range(0, x.lanes, 2)) + wide.pick(range(1, x.lanes, 2))
