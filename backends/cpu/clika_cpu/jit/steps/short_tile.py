"""The register tile for records of int16: one run's exact sums, scaled into float32 sums in memory."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from clika_cpu.jit.arithmetic.integers import SHORTS
from clika_cpu.jit.codegen.function import Function
from clika_cpu.jit.codegen.values import BF16, F32, I16, I32, I64, Index, Pointer, Value
from clika_cpu.jit.steps.microkernel import Columns, Fetching, Tile
from clika_cpu.jit.steps.short_rows import is_not_finite, scale_of


class ShortTile:
    """`rows` are records of `length` values. The step of `columns` that follows those holds the columns' scales."""

    def __init__(self, f: Function, rows: Sequence[Pointer], columns: Columns, vectors: int, length: int) -> None:
        self._f, self._rows, self._columns, self._length = f, rows, columns, length
        self._steps, self._lanes = length // SHORTS.group, f.target.lanes
        self._tile = Tile(f, SHORTS, len(rows), vectors)

    def add_product(self, sums: Pointer, pitch: Index, adds: Value | bool, ahead: Fetching | None) -> None:
        """Unless it `adds` to the sums, it replaces them."""
        self.multiply(ahead)
        self.store(sums, pitch, adds=adds)
        self._add_rows_that_are_not_finite(sums, pitch)

    def multiply(self, ahead: Fetching | None = None) -> None:
        self._tile.accumulate(self._steps, self._rows, SHORTS.group, self._columns, ahead)

    def store(self, sums: Pointer, pitch: Index, *, adds: Value | bool) -> None:
        """The columns' scales come first, so that a huge row overflows only where its true sums do."""
        f = self._f
        for is_added in f.cases(adds):
            column_scales = [word.bits_as(F32) for word in self._columns(self._steps)]
            for i, (line, row) in enumerate(zip(self._tile.values(), self._rows, strict=True)):
                row_scale = scale_of(row, self._length)
                for j, (total, column_scale) in enumerate(zip(line, column_scales, strict=True)):
                    place, part = sums + (i * pitch + j * self._lanes), total.cast(F32) * column_scale
                    place.store(f.fma(part, row_scale, place.load(self._lanes)) if is_added else part * row_scale)

    def _add_rows_that_are_not_finite(self, sums: Pointer, pitch: Index) -> None:
        f = self._f
        scale_bits = [scale_of(row, self._length).bits_as(I32) for row in self._rows]
        with f.when(is_not_finite(functools.reduce(operator.or_, scale_bits))):
            addresses = f.local(I64, len(self._rows))
            for i, row in enumerate(self._rows):
                addresses[i] = row.address
            for number in f.loop(0, len(self._rows)):
                row = f.pointer(addresses[number], I16)
                with f.when(is_not_finite(scale_of(row, self._length).bits_as(I32))):
                    self._add_in_floats(row.to(BF16), sums + number * pitch)

    def _add_in_floats(self, row: Pointer, sums: Pointer) -> None:
        """No weight is rounded to zero, so an infinity gives what it gives in float32. Finite terms do not matter."""
        f = self._f
        for at in f.loop(0, self._length):
            x = row[at].cast(F32)
            with f.when((x * 0.0).differs(0.0)):
                shift = (16 - 16 * (f.value(at) % 2)).cast(I32)
                for j, words in enumerate(self._columns(at // 2)):
                    place = sums + j * self._lanes
                    place.store(f.fma(x, ((words << shift) >> 16).cast(F32), place.load(self._lanes)))
