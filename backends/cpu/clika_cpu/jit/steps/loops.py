"""Elementwise loops and reductions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import attrs

from clika_core.loops import REDUCTIONS, Expr, Loop, Shape, Store, Strides, canonical, dims, strides_in, walk
from clika_cpu.jit.codegen import operations
from clika_cpu.jit.codegen.step_function import Point, Step, StepFunction, ceildiv
from clika_cpu.jit.codegen.values import F32, F64, Index, Value

# Elements in one piece of a long row.
CHUNK = 2048
# A float32 sum loses a little with every term, so a lane that may get more terms adds in float64.
LONGEST_FLOAT_SUM = 1024


def loop_step(loop: Loop) -> LoopStep:
    loop = canonical(loop)
    return LoopStep(loop.shape, loop.stores, len(loop.shape) - len(loop.reduced), loop.collapsed)


@attrs.frozen
class LoopStep(Step):
    """The axes from `kept` on are reduced."""

    shape: Shape
    stores: tuple[Store, ...]
    kept: int
    collapsed: bool

    @property
    def name(self) -> str:
        return "elementwise" if self.kept == len(self.shape) else "reduce"

    def emit(self, k: StepFunction) -> None:
        _Emitter(self, k).emit()


class _Emitter:
    def __init__(self, step: LoopStep, k: StepFunction) -> None:
        self.step, self.k = step, k
        self.extents = k.dims(step.shape)
        self.parts = walk(store.value for store in step.stores)
        self.reduced = range(step.kept, len(step.shape))
        self.axis = self._vector_axis()
        self.lanes = self._lanes()

    def emit(self) -> None:
        k, step, axis = self.k, self.step, self.axis
        if (turned := self._turned_loads()) is not None:
            self._tiles(*turned)
        elif axis in self.reduced:
            for coordinates in self._units(self.extents[: step.kept]):
                self._row(Point(k, [*coordinates, *(0 for _ in self.reduced)], axis, self.lanes))
        else:
            chunk = self.lanes if self.reduced else CHUNK
            counts = [ceildiv(n, chunk) if i == axis else n for i, n in enumerate(self.extents[: step.kept])]
            for coordinates in self._units(counts):
                self._chunk(coordinates, chunk)

    def _vector_axis(self) -> int:
        """The one along which most of the memory is contiguous; the last of those that tie."""
        views = strides_in(self.step.stores)
        count = len(self.step.stores)
        candidates = {self.step.kept - 1, len(self.step.shape) - 1}
        read = views[count:] if self.step.collapsed else views

        def merit(axis: int) -> tuple[int, int]:
            return sum(_is_contiguous(view, axis) for view in read), axis

        return max(candidates, key=merit)

    def _lanes(self) -> int:
        """A sum gets two vectors, to hide the latency of adding."""
        lanes, extent = self.k.target.lanes, self.extents[self.axis]
        is_light = all(part.op not in ("exp", "erf", "tanh", "log") for part in self.parts)
        if self.reduced and is_light and (not isinstance(extent, int) or extent >= 4 * lanes):
            lanes *= 2
        if isinstance(extent, int):
            lanes = min(lanes, 1 << max(extent - 1, 0).bit_length())
        return lanes

    def _units(self, counts: Sequence[Index]) -> Iterator[list[Index]]:
        elements = self.k.dim(dims.product(self.step.shape))
        return self.k.units(counts, elements * (2 + len(self.parts) // 3) // self.lanes)

    def _chunk(self, coordinates: list[Index], chunk: int) -> None:
        k, axis, extent = self.k, self.axis, self.extents[self.axis]
        is_single = isinstance(extent, int) and extent <= chunk
        start = 0 if is_single else coordinates[axis] * chunk
        stop = extent if is_single else k.min(start + chunk, extent)
        point = Point(k, [*coordinates, *(0 for _ in self.reduced)], axis, self.lanes)
        if self.reduced:
            mask = None if self._is_whole else k.first_lanes(stop - start, self.lanes)
            self._row(attrs.evolve(self._moved(point, [axis], [start]), mask=mask))
            return
        self._hoist(point, self.parts, [axis])
        for position, mask in k.vectors(start, stop, self.lanes, whole=self._is_whole):
            attrs.evolve(self._moved(point, [axis], [position]), mask=mask).store(self.step.stores)

    def _row(self, point: Point) -> None:
        """Reductions that do not wait for each other share one pass."""
        levels: dict[Expr, int] = {}
        for part in self.parts:
            levels[part] = max((levels[arg] for arg in part.args), default=0) + (part.op in REDUCTIONS)
        for level in range(1, max(levels.values()) + 1):
            self._reduce(point, [part for part in self.parts if part.op in REDUCTIONS and levels[part] == level])
        if self.step.collapsed:
            point.store(self.step.stores)
            return
        self._hoist(point, self.parts, self.reduced)
        for inner in self._sweep(point):
            inner.store(self.step.stores)

    def _reduce(self, point: Point, reductions: Sequence[Expr]) -> None:
        k, along = self.k, self.axis in self.reduced
        terms = dims.product(self.step.shape[self.step.kept :]) // (self.lanes if along else 1)
        totals = {}
        for reduction in reductions:
            is_long_sum = reduction.op == "reduce_sum" and not dims.at_most(terms, LONGEST_FLOAT_SUM)
            dtype = F64 if is_long_sum and reduction.dtype == F32 else reduction.dtype
            neutral = k.constant(operations.neutral(REDUCTIONS[reduction.op], dtype), dtype, self.lanes)
            totals[reduction] = REDUCTIONS[reduction.op], neutral, k.variable(neutral)
        self._hoist(point, walk(reduction.args[0] for reduction in reductions), self.reduced)
        for inner in self._sweep(point):
            for reduction, (op, neutral, total) in totals.items():
                term = inner.value(reduction.args[0]).cast(neutral.dtype)
                if inner.mask is not None and along:
                    term = k.select(inner.mask, term, neutral)
                total.set(operations.apply(op, total.get(), term))
        for reduction, (op, _, total) in totals.items():
            point.known[reduction] = (operations.across(op, total.get()) if along else total.get()).cast(
                reduction.dtype
            )

    def _sweep(self, point: Point) -> Iterator[Point]:
        k, along = self.k, self.axis in self.reduced
        outer = self.reduced[:-1] if along else self.reduced
        extents = [self.extents[axis] for axis in outer]
        for position in k.loop(0, k.dim(dims.product(self.step.shape[axis] for axis in outer))):
            moved = self._moved(point, outer, k.unravel(position, extents))
            if not along:
                yield moved
                continue
            for start, mask in k.vectors(0, self.extents[self.axis], self.lanes):
                yield attrs.evolve(self._moved(moved, [self.axis], [start]), mask=mask)

    def _hoist(self, point: Point, parts: Sequence[Expr], axes: Sequence[int]) -> None:
        """Evaluate ahead of a loop over `axes` what stays the same in it, unless the loop may be empty."""
        varying: set[Expr] = set()
        may_be_empty = self.reduced and any(not isinstance(self.extents[a], int) or not self.extents[a] for a in axes)
        for part in (part for part in parts if part not in point.known):
            moves = part.strides is not None and any(map(part.strides.varies, axes))
            if (
                moves
                or part.op in REDUCTIONS
                or not varying.isdisjoint(part.args)
                or (may_be_empty and part.op == "load")
            ):
                varying.add(part)
            else:
                point.value(part)

    def _turned_loads(self) -> tuple[int, list[Expr]] | None:
        """Another axis, and the loads that run along it where the stores run along the vector axis."""
        if self.reduced or self.lanes < self.k.target.lanes:
            return None
        loads = [part for part in self.parts if part.op == "load" and part.dtype.itemsize == 4]
        strided = [
            load for load in loads if load.payload.strides.stride(self.axis) not in (0, 1) or _gathers(load, self.axis)
        ]
        for other in reversed(range(self.axis)):
            turned = [load for load in strided if load.payload.strides.stride(other) == 1 and not _gathers(load, other)]
            if turned and dims.nominal(self.step.shape[other]) >= self.lanes // 2:
                return other, turned
        return None

    def _tiles(self, other: int, loads: Sequence[Expr]) -> None:
        """Transposes square tiles in registers, which is several times faster than gathering."""
        k, axis, lanes = self.k, self.axis, self.lanes
        counts = [ceildiv(n, lanes) if i in (axis, other) else n for i, n in enumerate(self.extents)]
        for tile in self._units(counts):
            top, left = tile[other] * lanes, tile[axis] * lanes
            corner = self._moved(Point(k, tile, other, lanes), [other, axis], [top, left])
            corner.mask = self._mask(other, top)
            columns = [
                k.min(left + i, self.extents[axis] - 1) if not self._is_whole else left + i for i in range(lanes)
            ]
            spilled = {load: k.local(load.dtype, lanes * lanes) for load in loads}
            for load, memory in spilled.items():
                vectors = [self._moved(corner, [axis], [column]).value(load) for column in columns]
                for i, vector in enumerate(operations.transposed(vectors)):
                    (memory + i * lanes).store(vector)
            for row in k.loop(0, k.min(self.extents[other] - top, lanes)):
                known = {load: (memory + row * lanes).load(lanes) for load, memory in spilled.items()}
                coordinates = self._moved(corner, [other], [top + row]).coordinates
                Point(k, coordinates, axis, lanes, self._mask(axis, left), known).store(self.step.stores)

    def _mask(self, axis: int, start: Index) -> Value | None:
        extent = self.extents[axis]
        is_whole = isinstance(extent, int) and extent % self.lanes == 0
        return None if is_whole else self.k.first_lanes(extent - start, self.lanes)

    @property
    def _is_whole(self) -> bool:
        extent = self.extents[self.axis]
        return isinstance(extent, int) and extent % self.lanes == 0

    @staticmethod
    def _moved(point: Point, axes: Sequence[int], positions: Sequence[Index]) -> Point:
        changes = dict(zip(axes, positions, strict=True))
        return attrs.evolve(point, coordinates=[changes.get(axis, at) for axis, at in enumerate(point.coordinates)])


def _gathers(load: Expr, axis: int) -> bool:
    return any(part.strides is not None and part.strides.varies(axis) for part in walk(load.args))


def _is_contiguous(strides: Strides, axis: int) -> bool:
    return bool(strides.axes[axis]) and strides.axes[axis][-1].stride == 1
