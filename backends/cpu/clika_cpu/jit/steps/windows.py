"""Depthwise convolution and pooling: each channel or small group on its own, vectors across the channels."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import attrs
import numpy as np

from clika_core.loops import Shape, Store, View, Window, dims
from clika_cpu.jit.codegen import operations
from clika_cpu.jit.codegen.step_function import Step, StepFunction, ceildiv, finish
from clika_cpu.jit.codegen.values import Index, Pointer, Value

# Neighbouring outputs that are computed together, sharing their loads and hiding each other's latency.
STRIP = 4
MAX_UNROLLED_TAPS = 11
PIECE_POSITIONS = 256


@attrs.frozen
class WindowStep(Step):
    """`x` is contiguous along the channels. `op` joins the taps: "max", or "add" with or without `weights`.

    The weights are [taps, channels], in the type of the `sums`. Taps outside `x` are left out, and for integers
    `padding` is first taken off those inside.
    """

    shape: Shape
    stores: tuple[Store, ...]
    x: View
    windows: tuple[Window, ...]
    op: str
    sums: np.dtype
    weights: View | None = None
    padding: int = 0
    #: The channels in a group, which lies within one vector. Each tap has a line of weights for each of them.
    members: int = 1

    @property
    def name(self) -> str:
        return "pool" if self.weights is None else "depthwise" if self.members == 1 else "grouped"

    def emit(self, k: StepFunction) -> None:
        *lines, width, channels = k.dims(self.shape)
        taps = self.members * math.prod(window.size for window in self.windows)
        cycles = k.dim(dims.product(self.shape)) * (taps + 2) // k.target.lanes
        for *line, piece in k.units([*lines, ceildiv(width, PIECE_POSITIONS)], cycles):
            self._line(k, line, piece * PIECE_POSITIONS, k.min((piece + 1) * PIECE_POSITIONS, width), channels)

    def _line(self, k: StepFunction, line: Sequence[Index], start: Index, stop: Index, channels: Index) -> None:
        window, size, position = self.windows[-1], k.dim(self.x.shape[-2]), k.variable(start)
        with k.repeat() as leave_if:
            at = position.get()
            leave_if(at >= stop)
            left = at * window.stride - k.dim(window.before)
            is_inside = (
                (left >= 0) & (left + ((STRIP - 1) * window.stride + window.span) <= size) & (at + STRIP <= stop)
            )
            for whole_strip in k.cases(is_inside):
                count = STRIP if whole_strip else 1
                lanes = k.target.lanes * (4 // self.sums.itemsize if self.op == "max" and self.sums.itemsize < 4 else 1)
                for channel, mask in k.vectors(0, channels, lanes):
                    results = self._strip(k, line, left, count, channel, lanes, mask)
                    for i, result in enumerate(results):
                        finish(self.stores, [*line, at + i, channel], result, mask)
                position.set(at + count)

    def _strip(
        self,
        k: StepFunction,
        line: Sequence[Index],
        left: Value,
        count: int,
        channel: Index,
        lanes: int,
        mask: Value | None,
    ) -> list[Value]:
        window, neutral = self.windows[-1], k.constant(operations.neutral(self.op, self.sums), self.sums, lanes)
        totals = [k.variable(neutral) for _ in range(count)]
        corner = k.at(self.x, line[0], *(0 for _ in line[1:]), left, channel)
        for row, row_taps in self._rows(k, line[1:], corner, 0, 0):
            low, high = (0, window.size) if count > 1 else _taps_inside(k, window, left, k.dim(self.x.shape[-2]))
            for member in range(self.members):
                loaded: dict[object, Value] = {}
                for tap in k.loop(low, high, unroll=max(MAX_UNROLLED_TAPS // self.members, 3)):
                    serial = (row_taps * window.size + tap) * self.members + member
                    weight = None if self.weights is None else k.at(self.weights, serial, channel).load(lanes, mask)
                    for i, total in enumerate(totals):
                        shift = tap * window.dilation + i * window.stride
                        key = shift if isinstance(shift, int) else i
                        if key not in loaded:
                            place = row + k.offset(self.x.strides.axes[-2:], [shift])
                            loaded[key] = self._spread(place.load(lanes, mask).cast(self.sums), member)
                        total.set(self._join(total.get(), loaded[key], weight))
        return [total.get() for total in totals]

    def _rows(
        self, k: StepFunction, line: Sequence[Index], row: Pointer, taps: Index, axis: int
    ) -> Iterator[tuple[Pointer, Index]]:
        """Loop over the taps of all axes but the last that lie inside, giving each one's row and serial number."""
        if axis == len(line):
            yield row, taps
            return
        window = self.windows[axis]
        top = line[axis] * window.stride - k.dim(window.before)
        for tap in k.loop(*_taps_inside(k, window, k.value(top), k.dim(self.x.shape[axis + 1]))):
            moved = row + k.offset(self.x.strides.axes[axis + 1 :], [top + tap * window.dilation])
            yield from self._rows(k, line, moved, taps * window.size + tap, axis + 1)

    def _spread(self, x: Value, member: int) -> Value:
        """One channel of each group, in all of that group's lanes."""
        return x if self.members == 1 else x.pick([lane - lane % self.members + member for lane in range(x.lanes)])

    def _join(self, total: Value, x: Value, weight: Value | None) -> Value:
        if weight is None:
            return operations.apply(self.op, total, x)
        return total.f.fma(x, weight, total) if self.sums.kind == "f" else total + (x - self.padding) * weight


def _taps_inside(k: StepFunction, window: Window, first: Value, size: Index) -> tuple[Index, Index]:
    low, high = (k.min(ceildiv(k.max(edge - first, 0), window.dilation), window.size) for edge in (0, size))
    return low, high
