"""A compiled partition: a table of steps that native code walks, with no Python between them."""

from __future__ import annotations

import array
import functools
import itertools
import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from clika_core import ClikaError, Status
from clika_core.backend import MAX_TENSOR_BYTES, Array, Node, Partition, StepTime, Weights, invalid
from clika_core.loops import Buffer, Dim, Signature, dims, plan_memory
from clika_cpu.jit.codegen.function import module_text
from clika_cpu.jit.codegen.kernel import SCRATCH_BYTES, Kernel, Outcome, Step
from clika_cpu.jit.runtime import linking
from clika_cpu.jit.runtime.memory import POOLED_BYTES, memory_of
from clika_cpu.jit.runtime.scheduler import MAX_ARGUMENTS, Header
from clika_cpu.jit.runtime.workers import Walk, usable_threads, walk_aside, workers
from clika_cpu.jit.target import Target

RESERVED_BYTES = 8 * Header.WORDS + SCRATCH_BYTES
MAX_BINDINGS = 64
#: A step of this many operations may take longer than Ctrl-C should. One element of a loop counts as several.
LONG_STEP = 1 << 34
ELEMENT_OPERATIONS = 64

#: How the scheduler makes one argument: the array that it points into, two positions in the values, and a constant.
Recipe = tuple[int, int, int, int]
_ARENA: Recipe = (0, 1, 1, 0)


def _number(value: int) -> Recipe:
    return -1, 1, 1, value


@attrs.frozen
class Entry:
    """Steps that run as one, with what a profile says about them."""

    steps: Sequence[Step]
    nodes: Sequence[Node]
    flops: Dim = 0
    bytes: Dim = 0
    #: Whether they have the same tasks, and each task does them in order. Otherwise they are independent.
    is_chain: bool = False

    def __add__(self, other: Entry) -> Entry:
        parts = (*self.steps, *other.steps), (*self.nodes, *other.nodes)
        return Entry(*parts, self.flops + other.flops, self.bytes + other.bytes)


@attrs.frozen
class Binding:
    """All that depends on the sizes. `values` is what the table refers to, and `address` is where it lies."""

    sizes: Mapping[str, int]
    values: array.array[int]
    address: int
    arena_bytes: int
    #: The shape, type and bytes of each output; `small` has the first two if numpy may allocate them all.
    outputs: Sequence[tuple[tuple[int, ...], np.dtype, int]]
    small: Sequence[tuple[tuple[int, ...], np.dtype]] | None
    walk: Walk


def source_of(step: Step, signature: Signature, target: Target) -> str:
    step.emit(kernel := Kernel(signature, target))
    text = module_text(kernel)
    # A kernel and its values form cycles, which would hold the step's weights after the graph is closed.
    vars(kernel).clear()
    return text


class NativeProgram:
    def __init__(
        self, partition: Partition, entries: Sequence[Entry], external: Sequence[Buffer], target: Target
    ) -> None:
        """`external` has the buffers of the partition's inputs, then those of its outputs."""
        self._memory, self._workers = memory_of(partition.weights), workers()
        self._walk = self._workers.walk
        self._threads = usable_threads(partition.options.threads or 1)
        self._outputs = [(len(value.shape or ()), np.dtype(value.dtype)) for value in partition.outputs]
        self._steps = [(entry.steps[0].name, entry.nodes) for entry in entries]
        self._costs = [cost for entry in entries for cost in (entry.flops, entry.bytes)]
        self._held: list[Any] = []
        self._positions: dict[Dim, int] = {}
        self._bindings: dict[int, Binding] = {}
        signatures = [[Signature(step) for step in entry.steps] for entry in entries]
        arrays = {buffer: position for position, buffer in enumerate(external, 1)}
        used = ([buffer for signature in group for buffer, _ in signature.pointers] for group in signatures)
        self._plan = plan_memory([[b for b in buffers if b not in arrays and b.constant is None] for buffers in used])
        self._table = array.array("q", [self._workers.address, self._threads, len(entries)])
        generators = {
            signature.text: functools.partial(source_of, step, signature, target)
            for entry, group in zip(entries, signatures, strict=True)
            for step, signature in zip(entry.steps, group, strict=True)
        }
        self._held.append(code := linking.load(generators, target, ["kernel"], self._threads))
        for entry, group in zip(entries, signatures, strict=True):
            kernels = [code[signature.text]["kernel"] for signature in group]
            self._add(entry, kernels, [self._recipes(signature, arrays, partition.weights) for signature in group])
        extents = [dim for value in partition.outputs for dim in value.shape or ()]
        work = {entry.flops for entry in entries if entry.flops != 0}
        shapes = {getattr(step, "shape", ()) for entry in entries if entry.flops == 0 for step in entry.steps}
        work.update(dims.product(shape) * ELEMENT_OPERATIONS for shape in shapes)
        self._evaluate = dims.evaluator([*self._positions, *itertools.chain(*self._plan.demands), *extents, *work])
        self._memory.programs += 1

    def _add(self, entry: Entry, kernels: Sequence[int], arguments: Sequence[list[Recipe]]) -> None:
        kernel, recipes = kernels[0], arguments[0]
        if len(kernels) > 1:
            kernel, recipes = (
                self._workers.chained if entry.is_chain else self._workers.together,
                [_number(len(kernels))],
            )
            for part, own in zip(kernels, arguments, strict=True):
                recipes += [_number(part), _number(1 + len(own)), _ARENA, *own]
        assert len(recipes) < MAX_ARGUMENTS
        self._table.extend([kernel, len(recipes), *itertools.chain(*recipes)])

    def _recipes(self, signature: Signature, arrays: Mapping[Buffer, int], weights: Weights) -> list[Recipe]:
        recipes = []
        for buffer, offset in signature.pointers:
            if buffer.constant is not None:
                self._held.append(resident := weights.resident(buffer.constant))
                home, slot, base = -1, 1, resident.ctypes.data
            elif buffer in arrays:
                home, slot, base = arrays[buffer], 1, 0
            else:
                home, slot, base = 0, 2 + self._plan.slots[buffer], RESERVED_BYTES
            recipes.append((home, slot, *self._term(offset * buffer.dtype.itemsize, base)))
        return recipes + [(-1, 1, *self._term(dims.symbol(name, -(2**63)), 0)) for name in signature.symbols]

    def _term(self, dim: Dim, constant: int) -> tuple[int, int]:
        """A position in the values, and a constant. The values are the table, a zero, the slots, then dimensions."""
        if isinstance(dim, int):
            return 1, constant + dim
        return 3 + len(self._plan.demands) + self._positions.setdefault(dim, len(self._positions)), constant

    def steps(self) -> Sequence[tuple[str, Sequence[Node]]]:
        """Copies and casts come first, since a node is reported by the last step that has it."""
        return sorted(self._steps, key=lambda step: {"elementwise": 0, "reduce": 1}.get(step[0], 2))

    def memory_needed(self, sizes: Mapping[str, int]) -> int:
        binding = self._bindings.get(id(sizes)) or self._bind(sizes)
        return binding.arena_bytes - RESERVED_BYTES + sum(size for *_, size in binding.outputs)

    def __call__(self, inputs: Sequence[Any], sizes: Mapping[str, int], times: list[StepTime] | None) -> list[Any]:
        binding = self._bindings.get(id(sizes)) or self._bind(sizes)
        memory, needed = self._memory, binding.arena_bytes
        if binding.small is None:
            outputs = list(itertools.starmap(memory.output, binding.outputs))
        else:
            outputs = list(itertools.starmap(np.empty, binding.small))
        try:
            arena = memory.arenas.pop()
        except IndexError:
            arena = None
        if arena is None or len(arena) < needed:
            del arena
            arena = memory.new_arena(needed, RESERVED_BYTES)
        if self._workers.threads < self._threads:
            self._workers.grow(self._threads)
        arrays = (arena, *inputs, *outputs)
        if times is not None:
            self._measure(binding, arrays, times)
        elif outcome := binding.walk(binding.address, arrays, 0, 0):
            self._carry_on(outcome, binding, arrays, 0)
        memory.arenas.append(arena)
        if needed > memory.peak:
            memory.raise_peak(needed)
        memory.countdown -= 1
        if memory.countdown < 0:
            memory.review()
        return outputs

    def _bind(self, sizes: Mapping[str, int]) -> Binding:
        numbers = iter(self._evaluate(sizes))
        positions = list(itertools.islice(numbers, len(self._positions)))
        offsets = self._plan.offsets(numbers, 64)
        shapes = [(tuple(itertools.islice(numbers, rank)), dtype) for rank, dtype in self._outputs]
        outputs = [(shape, dtype, math.prod(shape) * dtype.itemsize) for shape, dtype in shapes]
        total = offsets[-1] + sum(size for *_, size in outputs)
        if total > MAX_TENSOR_BYTES:
            message = f"this run needs {total} bytes, and the limit is {MAX_TENSOR_BYTES}"
            raise ClikaError(Status.RESOURCE_EXHAUSTED, message)
        values = array.array("q", [self._table.buffer_info()[0], 0, *offsets, *positions])
        small = shapes if all(size < POOLED_BYTES for *_, size in outputs) else None
        walk = self._walk
        if max(numbers, default=0) >= LONG_STEP:
            walk = functools.partial(walk_aside, walk, (values, self._table, self._held))
        binding = Binding(sizes, values, values.buffer_info()[0], RESERVED_BYTES + offsets[-1], outputs, small, walk)
        if len(self._bindings) >= MAX_BINDINGS:
            self._bindings.clear()
        self._bindings[id(sizes)] = binding  # The binding holds `sizes`, so its id stays its own.
        return binding

    def _carry_on(self, outcome: int, binding: Binding, arrays: tuple[Array, ...], clock: int) -> None:
        header = arrays[0][: 8 * Header.WORDS].view(np.int64)
        if outcome == Outcome.NOT_CONTIGUOUS:
            arrays = tuple(np.asarray(x, order="C") for x in arrays)
            outcome = binding.walk(binding.address, arrays, 0, clock)
        while outcome == Outcome.PAUSED:
            outcome = binding.walk(binding.address, arrays, int(header[Header.STEP]) + 1, clock)
        if outcome == Outcome.BAD_INDEX:
            nodes = self._steps[header[Header.STEP]][1]
            readers = [node for node in nodes if "Gather" in node.op_type or "Embed" in node.op_type] or nodes
            index, size = header[Header.REPORT + 1 : Header.REPORT + 3]
            raise invalid(f"{' or '.join(map(str, readers))}: index {index} is out of range for a size of {size}")

    def _measure(self, binding: Binding, arrays: tuple[Array, ...], times: list[StepTime]) -> None:
        stamps = np.zeros((len(self._steps), 2), np.int64)
        origin = time.perf_counter() - time.clock_gettime(time.CLOCK_MONOTONIC)
        clock = stamps.ctypes.data
        self._carry_on(binding.walk(binding.address, arrays, 0, clock), binding, arrays, clock)
        costs = iter(dims.evaluator(self._costs)(binding.sizes))
        for (name, nodes), (start, end) in zip(self._steps, (stamps / 1e9).tolist(), strict=True):
            times.append(StepTime(f"jit:{name}", nodes, origin + start, end - start, next(costs), next(costs)))
