"""The register tile at the heart of every matrix product: a few rows times a few vectors of columns."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import attrs
import numpy as np

from clika_cpu.jit.codegen import operations
from clika_cpu.jit.codegen.function import Function
from clika_cpu.jit.codegen.values import BF16, F16, F32, I8, I16, I32, U8, U16, Index, Pointer, Value
from clika_cpu.jit.target import Target

# Unrolling further gains nothing and takes longer to compile, but a depth of a few steps needs no loop at all.
UNROLL = 2
FEW_STEPS = 4

#: The vectors of the right operand at a step along the depth.
Columns = Callable[[Index], Sequence[Value]]


class Fetching(Protocol):
    """Fetches a little from memory as a tile takes some steps along the depth."""

    def advance(self, steps: int) -> None: ...


@attrs.frozen
class Arithmetic:
    """How one multiply-add is done. `left` is the rows' type, and `right` the type that the columns are stored in."""

    left: np.dtype
    right: np.dtype
    #: For a few columns of floats: a vector of this many lanes runs along the depth, and so holds a single column.
    dot_lanes: int = 0

    @property
    def sums(self) -> np.dtype:
        return I32 if self.left == U8 else F32 if self.left == BF16 else self.left

    @property
    def group(self) -> int:
        """How many neighbours along the depth one instruction multiplies."""
        return self.dot_lanes or max(4 // self.left.itemsize, 1)

    def lanes(self, target: Target) -> int:
        """The columns in a vector."""
        return 1 if self.dot_lanes else target.lanes * 4 // self.sums.itemsize

    def heights(self, target: Target) -> dict[int, int]:
        """For each width of a tile in vectors, its rows: as many as the registers hold beside the operands."""
        if self.left == U8 and target.byte_pairs_saturate:
            return {2: 5, 1: 10} if target.registers == 16 else {4: 6, 3: 8, 2: 12, 1: 12}
        if self.left == U8 and not target.has_byte_dot:
            return {3: 6, 2: 8, 1: 12}
        if target.registers == 16:
            return {2: 6, 3: 4, 1: 10}
        return {4: 6, 3: 8, 5: 5, 2: 12, 1: 12} if target.is_x86 else {4: 5, 3: 7, 2: 8, 1: 12}

    def row_value(self, place: Pointer, lanes: int) -> Value:
        if self.dot_lanes:
            return place.load(self.dot_lanes)
        return (place.load().cast(self.left) if self.group == 1 else place.to(I32).load()).spread(lanes)

    def columns(self, place: Pointer, vectors: int, lanes: int) -> list[Value]:
        """One step along the depth of a packed panel."""
        if self.dot_lanes:
            return [(place + j * self.dot_lanes).load(self.dot_lanes) for j in range(vectors)]
        if self.group > 1:
            return [(place.to(I32) + j * lanes).load(lanes) for j in range(vectors)]
        if self.right != BF16:
            return [(place + j * lanes).load(lanes).cast(self.sums) for j in range(vectors)]
        # Two vectors share each word, so that a shift or a mask widens them.
        words = [(place.to(I32) + j * lanes).load(lanes) for j in range(vectors // 2)]
        paired = [half.bits_as(F32) for word in words for half in (word << 16, word & -0x10000)]
        return paired + [(place + (vectors - 1) * lanes).load(lanes).cast(F32)] * (vectors % 2)

    def multiply_add(self, row: Value, column: Value, total: Value) -> Value:
        f, bits = total.f, 32 * total.lanes
        if self.left == self.sums:
            return f.fma(row, column, total)
        if self.left == BF16:
            halves = f"<{2 * total.lanes} x bfloat>"
            a, b = (f"{halves} {f.compute(F16, 1, f'bitcast {x} to {halves}').name}" for x in (column, row))
            return f.call(f"llvm.x86.avx512bf16.dpbf16ps.{bits}", total, total, a, b)
        if f.target.has_byte_dot:
            name = f"llvm.x86.avx512.vpdpbusd.{bits}" if f.target.is_x86 else "llvm.aarch64.neon.usdot.v4i32.v16i8"
            return f.call(name, total, total, row.bits_as(U8), column.bits_as(I8))
        if f.target.byte_pairs_saturate:
            # This is exact for weights that `packing.byte_panels` has laid out.
            return total + widened_pairs(pair_products(row, column))
        unsigned, signed = row.bits_as(U16), column.bits_as(I16)
        even, odd = (unsigned & 0xFF).bits_as(I16) * ((signed << 8) >> 8), (unsigned >> 8).bits_as(I16) * (signed >> 8)
        return total + pair_sums(even) + pair_sums(odd)


FLOATS = Arithmetic(F32, F32)


def as_words(vectors: Sequence[Value]) -> Value:
    """Neighbours along the depth as one multiplication takes them: one as it is, or two in bfloat16, interleaved."""
    if len(vectors) == 1:
        return vectors[0]
    even, odd = (vector.cast(BF16) for vector in vectors)
    return even.pick([lane + half for lane in range(even.lanes) for half in (0, even.lanes)], odd).bits_as(F32)


def streamed(arithmetic: Arithmetic, panel: Pointer, vectors: int) -> Columns:
    """The columns of a packed panel."""
    lanes = arithmetic.lanes(panel.f.target)
    return lambda step: arithmetic.columns(panel + step * (vectors * lanes * arithmetic.group), vectors, lanes)


def pair_products(unsigned: Value, signed: Value) -> Value:
    """On x86, the 16-bit sums of neighbouring products of bytes. They saturate."""
    f, left, right = unsigned.f, unsigned.bits_as(U8), signed.bits_as(I8)
    name = "avx512.pmaddubs.w.512" if f.target.is_avx512 else "avx2.pmadd.ub.sw"
    return f.call(f"llvm.x86.{name}", f.constant(0, I16, left.lanes // 2), left, right, pure=True)


def widened_pairs(x: Value) -> Value:
    """`pair_sums`, in one instruction of x86."""
    f = x.f
    name = "avx512.pmaddw.d.512" if f.target.is_avx512 else "avx2.pmadd.wd"
    return f.call(f"llvm.x86.{name}", f.constant(0, I32, x.lanes // 2), x, f.constant(1, I16, x.lanes), pure=True)


def pair_sums(x: Value) -> Value:
    """The int32 sums of neighbouring lanes."""
    wide = x.cast(I32)
    return wide.pick(range(0, x.lanes, 2)) + wide.pick(range(1, x.lanes, 2))


class Tile:
    """The sums of `rows` by `vectors`, in registers."""

    def __init__(self, f: Function, arithmetic: Arithmetic, rows: int, vectors: int) -> None:
        self._f, self._arithmetic, self._vectors = f, arithmetic, vectors
        self.lanes = arithmetic.lanes(f.target)
        zero = f.constant(0, arithmetic.sums, arithmetic.dot_lanes or self.lanes)
        self._sums = [[f.variable(zero) for _ in range(vectors)] for _ in range(rows)]

    def accumulate(
        self, steps: Index, rows: Sequence[Pointer], stride: Index, columns: Columns, ahead: Fetching | None = None
    ) -> None:
        """Add `steps` outer products. The rows advance by `stride` elements at each."""
        f = self._f
        unroll = steps if isinstance(steps, int) and 0 < steps <= FEW_STEPS else UNROLL
        whole = steps - steps % unroll
        for start, stop, count in (0, whole, unroll), (whole, steps, 1):
            for first in f.loop(start, stop, count):
                if ahead is not None:
                    ahead.advance(count)
                self.add(first, count, rows, stride, columns)

    def add(self, first: Index, count: int, rows: Sequence[Pointer], stride: Index, columns: Columns) -> None:
        sums = [[total.get() for total in line] for line in self._sums]
        starts = [row + first * stride for row in rows]
        for step in range(count):
            vectors = columns(first + step)
            for line, start in zip(sums, starts, strict=True):
                value = self._arithmetic.row_value(start + step * stride, self.lanes)
                line[:] = (self._arithmetic.multiply_add(value, *pair) for pair in zip(vectors, line, strict=True))
        for variables, line in zip(self._sums, sums, strict=True):
            for variable, total in zip(variables, line, strict=True):
                variable.set(total)

    def add_to_vector(self, vector: int, rows: Sequence[Pointer], column: Value) -> None:
        """Add one outer product to a single vector of columns."""
        for line, row in zip(self._sums, rows, strict=True):
            value = self._arithmetic.row_value(row, self.lanes)
            line[vector].set(self._arithmetic.multiply_add(value, column, line[vector].get()))

    def add_scaled_to(self, memory: Pointer, pitch: Index, factors: Sequence[Value]) -> None:
        """Add the sums to those in memory, with a factor for each column."""
        for i, line in enumerate(self._sums):
            for j, (variable, factor) in enumerate(zip(line, factors, strict=True)):
                place = memory + i * pitch + j * self.lanes
                place.store(self._f.fma(variable.get(), factor, place.load(self.lanes)))

    def load(self, memory: Pointer, pitch: Index, factors: Sequence[Value] | None = None) -> None:
        for i, line in enumerate(self._sums):
            for j, variable in enumerate(line):
                total = (memory + i * pitch + j * self.lanes).load(self.lanes)
                variable.set(total if factors is None else total * factors[j])

    def values(self) -> list[list[Value]]:
        return [[variable.get() for variable in line] for line in self._sums]

    def store(self, memory: Pointer, pitch: Index) -> None:
        for i, line in enumerate(self._sums):
            for j, variable in enumerate(line):
                total = operations.across("add", variable.get()) if self._arithmetic.dot_lanes else variable.get()
                (memory + i * pitch + j * self.lanes).store(total)


def row_tiles(f: Function, count: Index, height: int, total: Index | None = None) -> Iterator[tuple[Index, int]]:
    """Cover `count` rows with tiles, giving the first row and the height of each. No tile reaches past the end.

    Where `count` is a piece of a known `total`, cut at multiples of `height`, only one short tile can occur.
    """
    total = count if total is None else total
    whole = count - count % height
    if not isinstance(total, int) or total >= height:
        yield from ((row, height) for row in f.loop(0, whole, height))
    if isinstance(total, int):
        for is_ragged in f.cases(bool(total % height) and whole < count):
            if is_ragged:
                yield whole, total % height
        return
    row = f.variable(whole)
    for short in (size for size in (8, 4, 2, 1) if size < height):
        with f.when(count - row.get() >= short):
            yield row.get(), short
            row.set(row.get() + short)


def panel_columns(f: Function, panel: Index, columns: Index, width: int) -> Iterator[Index]:
    """How many of a panel's columns exist; a known last panel gets code of its own."""
    if not isinstance(columns, int):
        yield f.min(columns - panel * width, width)
        return
    rest = columns % width
    for is_full in f.cases(not rest or (columns > rest and panel < columns // width)):
        yield width if is_full else rest


def panel_vectors(f: Function, count: Index, lanes: int) -> Iterator[tuple[Index, Value | None]]:
    """The vectors of a row of results, written out if their number is known."""
    starts = range(0, count, lanes) if isinstance(count, int) else f.loop(0, count, lanes)
    return ((start, f.first_lanes(count - start, lanes)) for start in starts)
