"""Rounds activations to int16, for `precision="tf32"`.

A row is cut into runs. A *record* holds one run's integers, then their float32 scale. The integers are scaled by their
L2 norm, and so are those that they will meet. By Cauchy-Schwarz no dot product of two records then overflows int32.

A run that is not finite has the scale -0.0, which makes its integers count for nothing. In their place it holds its
values as bfloat16, which is all that an infinite result needs.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import attrs

from clika_core.loops import View, dims
from clika_cpu.jit.codegen import operations
from clika_cpu.jit.codegen.step_function import Step, StepFunction, ceildiv
from clika_cpu.jit.codegen.values import BF16, F32, I16, I32, Index, Pointer, Value

#: The norms of a record of activations, and of one of weights. Rounding adds at most 20 to either.
ROW_NORM, COLUMN_NORM = 32700, 65500
#: In a longer run, the integers would be smaller, and so less accurate than TF32.
LONGEST_RUN = 384
#: A scale takes the room of this many integers.
SCALE_WIDTH = 2
#: Adding this to a small float rounds it, and leaves the integer in the low bits.
ROUNDER = 1.5 * 2**23
#: Between these, a sum of squares has neither overflowed nor lost a square that matters.
ORDINARY_SQUARES = 1e-28, 1e28
#: A power of two that brings a run from beyond those bounds to where its squares are safe.
RESCALE = 2.0**90
ROWS_TOGETHER = 16
VECTOR_CYCLES, RUN_CYCLES = 3, 16


@attrs.frozen
class Runs:
    """A depth as `count` runs of `length`, which is even. Zeros fill the last run."""

    count: int
    length: int

    @classmethod
    def of(cls, depth: int, longest: int = LONGEST_RUN) -> Runs:
        least = -(-depth // longest)
        whole_vectors = (count for count in range(least, 2 * least) if depth % (16 * count) == 0)
        count = next(whole_vectors, least)
        return cls(count, -(-depth // (2 * count)) * 2)

    @property
    def record_width(self) -> int:
        return self.length + SCALE_WIDTH


@attrs.frozen
class ShortRowsStep(Step):
    """From `x`, [batch, rows, depth], to `records`. Each row is first multiplied by `gains`, if there are any."""

    x: View
    records: View
    runs: Runs
    gains: View | None
    norm: int

    @classmethod
    def of(cls, x: View, runs: Runs, gains: View | None = None, norm: int = ROW_NORM) -> ShortRowsStep:
        return cls(x, View.new(I16, (*x.shape[:2], runs.count * runs.record_width)), runs, gains, norm)

    @property
    def name(self) -> str:
        return "round"

    def emit(self, k: StepFunction) -> None:
        batches, rows, depth = *k.dims(self.x.shape[:2]), dims.static(self.x.shape[2])
        cycles = batches * rows * (depth // k.target.lanes * VECTOR_CYCLES + self.runs.count * RUN_CYCLES)
        whole, rest = divmod(depth, self.runs.length)
        for batch, group in k.units([batches, ceildiv(rows, ROWS_TOGETHER)], cycles):
            first = group * ROWS_TOGETHER
            for row in k.loop(first, k.min(first + ROWS_TOGETHER, rows)):
                source, records = k.at(self.x, batch, row), k.at(self.records, batch, row)
                for run in k.loop(0, whole):
                    _Run(self, k, source, records, run, self.runs.length).write()
                if rest:
                    _Run(self, k, source, records, whole, rest).write()


class _Run:
    """The `length` values that one run of a row really has."""

    def __init__(
        self, step: ShortRowsStep, k: StepFunction, row: Pointer, records: Pointer, run: Index, length: int
    ) -> None:
        self._step, self._k, self._length, self._lanes = step, k, length, k.target.lanes
        self._source, self._record = row + run * step.runs.length, records + run * step.runs.record_width
        self._gains = None if step.gains is None else k.start(step.gains) + run * step.runs.length

    def write(self) -> None:
        k, (least, most) = self._k, ORDINARY_SQUARES
        for at in k.loop(self._length, self._step.runs.length):
            self._record[at] = 0
        squares = self._sum_of_squares(lambda x: x)
        for is_ordinary in k.cases((squares > least) & (squares < most)):
            if is_ordinary:
                scale = k.intrinsic("sqrt", squares) * (1 / self._step.norm)
                self._store(_rounding(1.0 / scale), scale)
            else:
                self._write_extreme(k.select(squares < 1.0, RESCALE, k.constant(1 / RESCALE, F32)))

    def _write_extreme(self, rescale: Value) -> None:
        k = self._k
        norm = k.intrinsic("sqrt", self._sum_of_squares(lambda x: x * rescale))
        for is_finite in k.cases(norm < math.inf):
            if not is_finite:
                self._store(lambda x: x.cast(BF16).bits_as(I16), k.constant(-0.0, F32))
                continue
            # A subnormal scale is inexact. So it is rounded up, and the integers are those of the scale as stored.
            below = norm * (1 / self._step.norm) / rescale
            scale = k.select(norm > 0.0, (below.bits_as(I32) + 1).bits_as(F32), 0.0)
            inverse = k.select(norm > 0.0, 1.0 / (scale * rescale), 0.0)
            self._store(_rounding(inverse, rescale), scale)

    def _sum_of_squares(self, change: Callable[[Value], Value]) -> Value:
        total = self._k.variable(self._k.constant(0, F32, self._lanes))
        for _, x, _ in self._vectors():
            total.set(self._k.fma(change(x), change(x), total.get()))
        return operations.across("add", total.get())

    def _store(self, convert: Callable[[Value], Value], scale: Value) -> None:
        for at, x, mask in self._vectors():
            (self._record + at).store(convert(x), mask)
        (self._record + self._step.runs.length).to(F32).store(scale)

    def _vectors(self) -> Iterator[tuple[Index, Value, Value | None]]:
        for at, mask in self._k.vectors(0, self._length, self._lanes):
            x = (self._source + at).load(self._lanes, mask)
            yield at, x if self._gains is None else x * (self._gains + at).load(self._lanes, mask), mask


def _rounding(inverse: Value, rescale: Value | None = None) -> Callable[[Value], Value]:
    return lambda x: x.f.fma(x if rescale is None else x * rescale, inverse, ROUNDER).bits_as(I32).cast(I16)


def scale_of(record: Pointer, length: int) -> Value:
    return (record + length).to(F32).load()


def is_not_finite(scale_bits: Value) -> Value:
    """From a record's scale as an int32, or from the bitwise or of several."""
    return scale_bits < 0
