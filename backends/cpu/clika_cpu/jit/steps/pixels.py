"""Finds the rows of a convolution as a matrix product, through a table of pointers and with no copy."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import attrs

from clika_core.loops import Shape, View, Window
from clika_cpu.jit.codegen.step_function import StepFunction
from clika_cpu.jit.codegen.values import I64, U64, Index, Pointer, Value


@attrs.frozen
class Pixels:
    """The rows of a convolution: one for each output position, reading `x` through `windows`."""

    windows: tuple[Window, ...]
    #: The batch, then the output's spatial extents.
    grid: Shape
    groups: int
    #: One tap's worth of the padding value, if any window reaches outside.
    outside: View | None

    @property
    def taps(self) -> int:
        return math.prod(window.size for window in self.windows)

    @property
    def row_pointers(self) -> int:
        """Where every window lies inside, its taps are at fixed distances from its corner."""
        return self.taps if self.outside else 1


class PixelTable:
    """The pointers of up to `rows` rows, tap after tap."""

    def __init__(self, k: StepFunction, pixels: Pixels, x: View, rows: int) -> None:
        self._k, self._pixels, self._x = k, pixels, x
        self._lanes = k.target.lanes // 2
        # The last vector of a line is stored whole, and the next line overwrites its surplus.
        self._pitch = rows + self._lanes
        self._table = k.scratch(I64, self._pitch * pixels.row_pointers)

    def fill(self, first: Index, count: Index, channel: Index) -> None:
        k, grid = self._k, self._k.dims(self._pixels.grid)
        done = k.variable(0)
        with k.repeat() as leave_if:
            row = done.get()
            leave_if(row >= count)
            image, *position = k.unravel(first + row, grid)
            length = k.min(count - row, grid[-1] - position[-1])
            corner = [at * w.stride - k.dim(w.before) for at, w in zip(position, self._pixels.windows, strict=True)]
            self._fill_line(self._table + row, k.at(self._x, image, *corner, channel), corner, length)
            done.set(row + length)

    def rows(self, first: Index, count: int, tap: Index, offset: Index) -> list[Pointer]:
        if self._pixels.outside is None:
            tap, offset = 0, offset + self._offset(self._shifts(tap))
        entries = self._table + (tap * self._pitch + first)
        return [self._k.pointer(entries[i], self._x.dtype) + offset for i in range(count)]

    def _fill_line(self, entries: Pointer, origin: Pointer, corner: Sequence[Index], length: Index) -> None:
        k, x, outside = self._k, self._x, self._pixels.outside
        pixel_bytes = k.dim(x.strides.plain()[-2]) * x.dtype.itemsize
        for tap in k.loop(0, self._pixels.row_pointers):
            shifts = self._shifts(tap)
            for i in k.loop(0, length, self._lanes):
                along = (k.vector(range(self._lanes), I64) + i) * self._pixels.windows[-1].stride
                addresses = along * pixel_bytes + (origin + self._offset(shifts)).address
                if outside is not None:
                    places = zip([*corner[:-1], along + corner[-1]], shifts, k.dims(x.shape[1:]), strict=False)
                    tests = (k.value(at + shift).bits_as(U64) < size for at, shift, size in places)
                    addresses = k.select(functools.reduce(Value.__and__, tests), addresses, k.start(outside).address)
                (entries + (tap * self._pitch + i)).store(addresses)

    def _shifts(self, tap: Index) -> list[Index]:
        windows = self._pixels.windows
        digits = self._k.unravel(tap, [window.size for window in windows])
        return [digit * window.dilation for digit, window in zip(digits, windows, strict=True)]

    def _offset(self, shifts: Sequence[Index]) -> Index:
        return self._k.offset(self._x.strides.axes[1:], shifts)
