"""Rounds activations to int8, with a scale for each short run of a row."""

from __future__ import annotations

import attrs

from clika_core.loops import View
from clika_cpu.jit.codegen import operations
from clika_cpu.jit.codegen.step_function import Step, StepFunction, ceildiv
from clika_cpu.jit.codegen.values import F32, I8, I32, U8, Pointer
from clika_cpu.jit.subnormals import SMALLEST_NORMAL

#: The most activations that share a scale. `ByteDot` takes this many in one sum.
LONGEST_RUN = 32
#: The records of this many rows fill whole cache lines.
ROWS_TOGETHER = 8
RUN_CYCLES = 24
#: Adding this to a small float rounds it, and leaves the integer in the low bits.
ROUNDER = 1.5 * 2**23
ROUNDER_BITS = 0x4B400000


@attrs.frozen
class RecordFormat:
    """A record has the `run` bytes of its activations, their float32 scale, and their int32 sum times `sum_factor`.

    The bytes are in the order in which the fields of `bits`-wide codes come out of their words.
    """

    run: int
    bits: int
    sum_factor: int

    @property
    def size(self) -> int:
        return self.run + 8

    def scale(self, record: Pointer) -> Pointer:
        return (record + self.run).to(F32)

    def sum(self, record: Pointer) -> Pointer:
        return (record + (self.run + 4)).to(I32)

    def order(self) -> list[int]:
        per_byte = 8 // self.bits
        words = range(0, self.run, 4 * per_byte)
        return [word + byte * per_byte + field for word in words for field in range(per_byte) for byte in range(4)]


@attrs.frozen
class ByteRowsStep(Step):
    """From `x`, [rows, depth], to `records`, [runs, rows, bytes]. A run that is not finite gets such a scale too."""

    x: View
    records: View
    format: RecordFormat

    @classmethod
    def of(cls, x: View, format: RecordFormat) -> ByteRowsStep:
        rows, depth = x.shape
        return cls(x, View.new(U8, (depth // format.run, rows, format.size)), format)

    @property
    def name(self) -> str:
        return "quantize"

    def emit(self, k: StepFunction) -> None:
        runs, rows, _ = k.dims(self.records.shape)
        for (group,) in k.units([ceildiv(rows, ROWS_TOGETHER)], rows * runs * RUN_CYCLES):
            first = group * ROWS_TOGETHER
            for run in k.loop(0, runs):
                for row in k.loop(first, k.min(first + ROWS_TOGETHER, rows)):
                    self._round(k, k.at(self.x, row, run * self.format.run), k.at(self.records, run, row))

    def _round(self, k: StepFunction, source: Pointer, record: Pointer) -> None:
        x = source.load(self.format.run)
        # As integers, infinities and NaN are the largest magnitudes.
        largest = operations.across("max", x.bits_as(I32) & 0x7FFFFFFF).bits_as(F32)
        scale = largest * (1 / 127)
        # The reciprocal of a subnormal scale may overflow.
        scale = k.select((scale < SMALLEST_NORMAL) & (largest > 0.0), SMALLEST_NORMAL, scale)
        whole = k.fma(x, 1.0 / k.max(scale, SMALLEST_NORMAL), ROUNDER).bits_as(I32) - ROUNDER_BITS
        # The bounds change nothing, but let LLVM narrow with its saturating instructions.
        record.to(I8).store(k.min(k.max(whole, -128), 127).cast(I8).pick(self.format.order()))
        self.format.scale(record).store(scale)
        self.format.sum(record).store(operations.across("add", whole) * self.format.sum_factor)
