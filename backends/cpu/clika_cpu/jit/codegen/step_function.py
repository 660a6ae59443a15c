"""The frame of every generated step: its arguments, its tasks, and the evaluation of expressions at a point."""

from __future__ import annotations

import abc
from collections.abc import Iterable, Iterator, Sequence

import attrs
import numpy as np

from clika_core.loops import Dim, Expr, Factor, Signature, Store, Strides, Sym, View, accumulator, const, dims, expr
from clika_cpu.jit.codegen import functions, operations
from clika_cpu.jit.codegen.function import Function
from clika_cpu.jit.codegen.values import BOOL, F32, I64, U8, Index, Pointer, Value
from clika_cpu.jit.target import Target
from clika_cpu.loader.layout import SCRATCH_BYTES, Header, Outcome

#: A step of fewer cycles stays on one thread, since sharing it would cost more than it saves.
SHARED_CYCLES = 4000
#: Enough to even out the threads, and few enough to stay cheap.
TASKS_PER_THREAD = 4
#: A run can be stopped between tasks, so none should take much longer than this.
LONGEST_TASK_CYCLES = 1 << 25
#: At these, whole vectors and a shuffle are quicker than a gather.
NEAR_STRIDES = (-1, 2, 3, 4)


class Step(abc.ABC):
    """An attrs class whose fields determine its code; steps that differ only in their buffers share it."""

    @property
    @abc.abstractmethod
    def name(self) -> str: ...

    @abc.abstractmethod
    def emit(self, k: StepFunction) -> None: ...


class StepFunction(Function):
    """`kernel(arguments, task, scratch)` does one task.

    Task -1 asks for their count, which is negated if they are not worth sharing among threads.
    The arguments are the address for reports, the signature's pointers, its symbols, and the run's threads.
    """

    def __init__(self, signature: Signature, target: Target) -> None:
        super().__init__("kernel", 3, target)
        arguments = self.pointer(self.parameters[0])
        self._signature, self._arguments, self._scratch_used = signature, arguments, 0
        self._addresses = [arguments[1 + i] for i in range(len(signature.pointers))]
        self._symbols = {name: arguments[1 + len(self._addresses) + i] for i, name in enumerate(signature.symbols)}

    def threads_for(self, cycles: Index) -> Index:
        """The threads that will share a step of this cost. Its results must not depend on their number."""
        if isinstance(cycles, int) and cycles < SHARED_CYCLES:
            return 1
        threads = self._arguments[1 + len(self._addresses) + len(self._symbols)]
        return self.select(cycles < SHARED_CYCLES, 1, threads)

    def tasks_for(self, cycles: Index) -> Index:
        """How many tasks a step of this cost is best cut into."""
        threads = self.threads_for(cycles)
        return threads if isinstance(threads, int) else self.select(threads > 1, TASKS_PER_THREAD * threads, 1)

    def task(self, counts: Sequence[Index], cycles: Index) -> list[Index]:
        """Declare a grid of tasks and their total cost, and return this task's place in it."""
        count = product(counts)
        with self.when(self.parameters[1] < 0):
            self.give(self.select(cycles < SHARED_CYCLES, -count, count))
        return self.unravel(self.parameters[1], counts)

    def units(self, counts: Sequence[Index], cycles: Index) -> Iterator[list[Index]]:
        """Share a grid of small units among the tasks, and loop over this task's."""
        units = product(counts)
        wanted = self.max(self.tasks_for(cycles), cycles // LONGEST_TASK_CYCLES)
        tasks = units if _is(units, 1) else self.min(units, wanted)
        (task,) = self.task([tasks], cycles)
        for unit in self.loop(*(units * n // self.max(tasks, 1) for n in (task, task + 1))):
            yield self.unravel(unit, counts)

    def unravel(self, position: Index, extents: Sequence[Index]) -> list[Index]:
        coordinates: list[Index] = []
        for axis in reversed(range(len(extents))):
            if _is(extents[axis], 1) or all(_is(outer, 1) for outer in extents[:axis]):
                coordinates.append(0 if _is(extents[axis], 1) else position)
                continue
            divisor = self.max(extents[axis], 1)
            quotient = position // divisor
            coordinates.append(position - quotient * divisor)
            position = quotient
        return coordinates[::-1]

    def dim(self, dim: Dim) -> Index:
        if not isinstance(dim, Sym):
            return dim
        total: Index = 0
        for term, scale in dim.terms.items():
            part: Index = scale
            for atom in term:
                operands = [self.dim(operand) for operand in atom.operands]
                if atom.kind == "floordiv":
                    a, b = self.matched(*operands)
                    part = part * (a // b if atom.low >= 0 else self.select(a < 0, (a - b + 1) / b, a / b))
                else:
                    part = part * (getattr(self, atom.kind)(*operands) if operands else self._symbols[atom.text])
            total = total + part
        return total

    def dims(self, dims: Iterable[Dim]) -> list[Index]:
        return [self.dim(dim) for dim in dims]

    def start(self, view: View) -> Pointer:
        """The view's first element."""
        return self.pointer(self._addresses[self._signature.position(view)], view.dtype)

    def offset(self, axes: Sequence[Sequence[Factor]], coordinates: Sequence[Index]) -> Index:
        total: Index = 0
        for factors, coordinate in zip(axes, coordinates, strict=False):
            if any(factor.stride != 0 for factor in factors) and not _is(coordinate, 0):
                digits = self.unravel(coordinate, self.dims(factor.extent for factor in factors))
                moving = ((digit, f.stride) for digit, f in zip(digits, factors, strict=True) if f.stride != 0)
                total = sum((digit * self.dim(stride) for digit, stride in moving), total)
        return total

    def at(self, view: View, *coordinates: Index) -> Pointer:
        """The element at the leading coordinates."""
        return self.start(view) + self.offset(view.strides.axes, coordinates)

    def scratch(self, dtype: np.dtype, count: int) -> Pointer:
        start = self._scratch_used
        self._scratch_used += -(-count * dtype.itemsize // 64) * 64
        assert self._scratch_used <= SCRATCH_BYTES
        return (self.pointer(self.parameters[2], U8) + start).to(dtype)

    def vectors(
        self, start: Index, stop: Index, lanes: int, *, whole: bool = False
    ) -> Iterator[tuple[Index, Value | None]]:
        """A loop over vectors, with the mask of each. `whole` promises that the last one is full."""
        if whole or lanes == 1:
            yield from ((i, None) for i in self.loop(start, stop, lanes))
            return
        full = stop - (stop - start) % lanes
        yield from ((i, None) for i in self.loop(start, full, lanes))
        for is_ragged in self.cases(full < stop):
            if is_ragged:
                yield full, self.first_lanes(stop - full, lanes)

    def give_up_if_stopped(self) -> None:
        """For a task that cannot be cut into short ones."""
        with self.when((self.pointer(self._arguments[0]) + Header.STOP).atomic_load().differs(0)):
            self.give(0)

    def report(self, outcome: int, *details: Value) -> None:
        """For a step without tasks, which no other thread can be in."""
        status = self.pointer(self._arguments[0])
        status[0] = outcome
        for position, word in enumerate(details, 1):
            status[position] = word

    def report_bad_index(self, index: Value, size: Value) -> None:
        status = self.pointer(self._arguments[0])
        with self.when(status.compare_exchange(0, Outcome.BAD_INDEX)):
            status[1], status[2] = index, size


def _is(value: Index, number: int) -> bool:
    return isinstance(value, int) and value == number


def product(extents: Iterable[Index]) -> Index:
    total: Index = 1
    for extent in extents:
        total = total * extent
    return total


def ceildiv(a: Index, b: Index) -> Index:
    return (a + (b - 1)) // b


def _own_copy(known: dict[Expr, Value]) -> dict[Expr, Value]:
    """What a point evaluates inside a loop must not become known to the point that it was made from."""
    return dict(known)


@attrs.define
class Point:
    """A vector of `lanes` positions along `axis`, from `coordinates` on. What does not vary along it stays scalar."""

    k: StepFunction
    coordinates: Sequence[Index]
    axis: int
    lanes: int
    mask: Value | None = None
    #: Values that the caller has already, such as accumulators; it grows with all that is evaluated.
    known: dict[Expr, Value] = attrs.field(factory=dict, converter=_own_copy)
    #: Whether the coordinate along `axis` is a multiple of `lanes`.
    aligned: bool = True

    def store(self, stores: Sequence[Store]) -> None:
        # Every load comes first, since LLVM cannot know that the stores leave them alone.
        for store, value in [(store, self.value(store.value)) for store in stores]:
            offset, is_run = self._locate(store.target.strides)
            place = self.k.start(store.target) + offset
            lanes = self.lanes if is_run else place.lanes
            # Along an axis of size 1, only the first lane exists.
            place.store(value.pick([0]) if lanes < value.lanes else value.spread(lanes), self.mask)

    def value(self, node: Expr) -> Value:
        if node not in self.known:
            if (inner := _inside_erf_plus_one(node)) is not None:
                self.known[node] = functions.erf_plus_one(self.value(without_division(inner)))
            else:
                self.known[node] = self._evaluate(node, [self.value(arg) for arg in node.args])
        return self.known[node]

    def _evaluate(self, node: Expr, args: list[Value]) -> Value:
        k = self.k
        if node.op == "const":
            return k.constant(node.payload, node.dtype)
        if node.op == "cast":
            return args[0].cast(node.dtype)
        if node.op == "checked":
            return self._checked(*args, from_end=node.payload)
        if node.op in ("min", "max") and node.args[1].op == "const" and node.args[1].payload == node.args[1].payload:
            return getattr(k, node.op)(*args)
        if node.strides is None:
            return operations.apply(node.op, *args)
        if node.view is not None and self.mask is None and self.lanes > 1:
            stride = node.strides.stride(self.axis)
            if stride in NEAR_STRIDES:
                return k.at(node.view, *self.coordinates).load_every(dims.static(stride), self.lanes)
        offset, is_run = self._locate(node.strides)
        offset = sum(args, offset)
        if is_run and (node.op == "index" or k.value(offset).lanes > 1):
            offset, is_run = self._steps + offset, False
        if node.op == "index":
            return k.value(offset + k.dim(node.strides.offset))
        return (k.start(node.payload) + offset).load(self.lanes if is_run else 1, self.mask)

    @property
    def _steps(self) -> Value:
        return self.k.vector(range(self.lanes), I64)

    def _locate(self, strides: Strides) -> tuple[Index, bool]:
        """The offset, and whether the lanes follow it one by one. If not, it is a scalar for all, or a vector."""
        k, factors = self.k, strides.axes[self.axis]
        if self.lanes == 1 or not strides.varies(self.axis):
            return k.offset(strides.axes, self.coordinates), False
        extent, stride = factors[-1]
        if len(factors) == 1 or (self.aligned and isinstance(extent, int) and extent % self.lanes == 0):
            first = k.offset(strides.axes, self.coordinates)
            return (first, stride == 1) if stride in (0, 1) else (self._steps * k.dim(stride) + first, False)
        coordinates = list(self.coordinates)
        coordinates[self.axis] = self._steps + coordinates[self.axis]
        return k.offset(strides.axes, coordinates), False

    def _checked(self, index: Value, size: Value, *, from_end: bool) -> Value:
        k = self.k
        position = k.select(index < 0, index + size, index) if from_end else index
        is_outside = (position < 0) | (position >= size)
        is_bad = is_outside & self.mask if self.mask is not None and index.lanes > 1 else is_outside
        with k.when(operations.across("or", is_bad.cast(U8)).cast(BOOL)):
            k.report_bad_index(operations.across("max", k.select(is_bad, index, -(2**63))), size)
        return k.select(is_outside, 0, position)


def without_division(node: Expr) -> Expr:
    """A product for a division by a number. It rounds once more, so it is only for what goes into an approximation."""
    if node.op != "div" or node.dtype != F32 or node.args[1].op != "const":
        return node
    dividend, divisor = node.args[0], node.args[1].payload
    return expr("mul", F32, dividend, const(1 / divisor, F32)) if 1e-6 < abs(divisor) < 1e6 else node


def _inside_erf_plus_one(node: Expr) -> Expr | None:
    if node.op == "add" and node.dtype == F32:
        for term, other in (node.args, node.args[::-1]):
            if term.op == "erf" and other is const(1, F32):
                return term.args[0]
    return None


def finish(
    stores: Sequence[Store], coordinates: Sequence[Index], result: Value, mask: Value | None, aligned: bool = True
) -> None:
    """Apply a kernel's epilogue to one vector of its results along the last axis."""
    assert isinstance(result.f, StepFunction)
    known = {accumulator(result.dtype): result}
    Point(result.f, coordinates, len(coordinates) - 1, result.lanes, mask, known, aligned).store(stores)
