"""A loaded image: a table of steps that native code walks, with no Python between them."""

from __future__ import annotations

import array
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from clika_core.backend import Array, LoadContext, Node, ProgramImage, StepTime, invalid, raise_if_stopped
from clika_cpu.loader import interpreter
from clika_cpu.loader.code import MappedCode
from clika_cpu.loader.joint import spread_table
from clika_cpu.loader.layout import MAX_JOINT_RUNS, RESERVED_BYTES, Header, Log, Outcome, Table, Values
from clika_cpu.loader.memory import REUSED_BYTES, Memory
from clika_cpu.loader.regions import resize_stacks, with_whole_regions
from clika_cpu.loader.sizes import SizeProgram
from clika_cpu.loader.workers import MAX_THREADS, WORKERS, Walk, scheduler_of, usable_threads, walk_aside

MAX_KEPT_SIZES = 64
#: A step of this many operations may take longer than a stop or Ctrl-C should.
LONG_STEP = 1 << 34


class SizedCall:
    """All that a call needs which depends on the sizes."""

    __slots__ = ("address", "arena_bytes", "outputs", "sizes", "small_outputs", "values", "walk")

    sizes: Mapping[str, int]
    values: array.array[int]
    #: Of the values.
    address: int
    arena_bytes: int
    #: The shape, type and bytes of each.
    outputs: Sequence[tuple[tuple[int, ...], np.dtype, int]]
    #: The shape and type of each, if numpy may allocate them all.
    small_outputs: Sequence[tuple[tuple[int, ...], np.dtype]] | None
    walk: Walk


def relocated_table(contents: Mapping[str, Any], origins: Sequence[int], board: int, threads: int) -> Array:
    """An image's table as a walk reads it. `origins` has the addresses that `layout.Origin` numbers."""
    table = np.frombuffer(contents["table"], np.int64).copy()
    positions, relative_to = np.frombuffer(contents["relocations"], np.int64).reshape(-1, 2).T
    table[positions] += np.array(origins, np.int64)[relative_to]
    table[Table.BOARD], table[Table.THREADS] = board, threads
    table[Table.TUPLE_ITEMS] = interpreter.TUPLE_ITEMS
    table[Table.ARRAY_DATA], table[Table.ARRAY_FLAGS] = interpreter.ARRAY_DATA, interpreter.ARRAY_FLAGS
    return table


class NativeProgram:
    """`jit/image/writer.py` describes the image. A call holds the program, so its code is never freed under a run."""

    def __init__(self, image: ProgramImage, context: LoadContext) -> None:
        self._contents = contents = image.contents
        self._steps = image.steps
        self._regions, self._stacks = dict(contents["regions"]), dict(contents["stacks"])
        self._memory: Memory = context.shared.setdefault("cpu.memory", Memory())
        self._threads = usable_threads(context.threads)
        self._scheduler, self._code = scheduler_of(contents["scheduler"]), MappedCode(contents["code"])
        self._walk = self._scheduler.walk
        self._table = self._relocated(contents)
        #: By the number of runs.
        self._joint_tables: dict[int, Array] = {}
        threads = min(context.threads, MAX_THREADS)
        self._size_program = SizeProgram(contents["sizes"], self._table.ctypes.data, threads, self._scheduler)
        self._calls: dict[int, SizedCall] = {}
        self._memory.programs += 1

    def steps(self) -> Sequence[tuple[str, Sequence[Node]]]:
        return self._steps

    def memory_needed(self, sizes: Mapping[str, int]) -> int:
        call = self._calls.get(id(sizes)) or self._sized_call(sizes)
        return call.arena_bytes - RESERVED_BYTES + sum(size for *_, size in call.outputs)

    def run_into(
        self,
        inputs: Sequence[Any],
        sizes: Mapping[str, int],
        times: list[StepTime] | None,
        buffers: Sequence[Any] | None = None,
    ) -> list[Any]:
        call = self._calls.get(id(sizes)) or self._sized_call(sizes)
        memory, needed = self._memory, call.arena_bytes
        # A walk that Ctrl-C abandons goes on for a while, and must not write to the caller's memory meanwhile.
        if buffers is not None and call.walk is self._walk:
            outputs = self._outputs_in(buffers, call)
        elif call.small_outputs is None:
            outputs = list(itertools.starmap(memory.output, call.outputs))
        else:
            outputs = list(itertools.starmap(np.empty, call.small_outputs))
        arena = memory.take_arena(needed, RESERVED_BYTES)
        if WORKERS.threads < self._threads:
            WORKERS.grow(self._threads, self._scheduler)
        arrays = (arena, *inputs, *outputs)
        if times is not None:
            self._measure(call, arrays, outputs, times)
        elif outcome := call.walk(call.address, arrays, Table.FIRST_ENTRY, 0):
            self._carry_on(outcome, call, arrays, outputs, call.walk)
        memory.give_back(arena, needed)
        return outputs

    __call__ = run_into

    def run_together(self, inputs: Sequence[Sequence[Any]], sizes: Sequence[Mapping[str, int]]) -> list[list[Any]]:
        """The runs of one token each go through the weights together."""
        joint = self._contents["joint"]
        singles = [run for run, own in enumerate(sizes) if joint and all(own[name] == 1 for name in joint["symbols"])]
        results: dict[int, list[Any]] = {}
        for start in range(0, len(singles) - 1, MAX_JOINT_RUNS):
            runs = singles[start : start + MAX_JOINT_RUNS]
            calls = [self._calls.get(id(sizes[run])) or self._sized_call(sizes[run]) for run in runs]
            results.update(zip(runs, self._run_jointly([inputs[run] for run in runs], calls), strict=True))
        return [results[run] if run in results else self(given, sizes[run], None) for run, given in enumerate(inputs)]

    def _run_jointly(self, inputs: Sequence[Sequence[Any]], calls: Sequence[SizedCall]) -> list[list[Any]]:
        joint, memory, count = self._contents["joint"], self._memory, len(calls)
        first_output = 1 + len(inputs[0])
        stacked = {at: np.array([given[at - 1] for given in inputs]) for at in joint["stacked"] if at < first_output}
        for at in joint["stacked"][len(stacked) :]:
            shape, dtype, size = calls[0].outputs[at - first_output]
            stacked[at] = memory.output((count, *shape), dtype, count * size)
        outputs = [
            [
                stacked[at][run, ...] if at in stacked else memory.output(*form)
                for at, form in enumerate(call.outputs, first_output)
            ]
            for run, call in enumerate(calls)
        ]
        own_bytes = (call.arena_bytes - RESERVED_BYTES for call in calls)
        starts = [*itertools.accumulate(own_bytes, initial=RESERVED_BYTES + joint["stacked_bytes"])]
        arena = memory.take_arena(starts[-1], RESERVED_BYTES)
        own = ((arena[starts[run] :], *inputs[run], *outputs[run]) for run in range(count))
        arrays = (arena, *stacked.values(), *itertools.chain(*own))
        whole = SizedCall()
        whole.values = array.array("q", b"".join([call.values for call in calls]))
        whole.values[Values.TABLE] = self._joint_table(count, len(calls[0].values)).ctypes.data
        whole.address = whole.values.buffer_info()[0]
        if WORKERS.threads < self._threads:
            WORKERS.grow(self._threads, self._scheduler)
        if outcome := self._walk(whole.address, arrays, Table.FIRST_ENTRY, 0):
            self._carry_on(outcome, whole, arrays, [], self._walk)
        memory.give_back(arena, starts[-1])
        return outputs

    def _joint_table(self, runs: int, values_per_run: int) -> Array:
        if runs not in self._joint_tables:
            joint = self._contents["joint"]
            table = spread_table(self._relocated(joint), joint, runs, values_per_run, self._scheduler.together)
            self._joint_tables.setdefault(runs, table)
        return self._joint_tables[runs]

    def _relocated(self, contents: Mapping[str, Any]) -> Array:
        origins = [self._code.address, self._scheduler.address, *(x.ctypes.data for x in contents["weights"])]
        return relocated_table(contents, origins, WORKERS.board, self._threads)

    def _outputs_in(self, buffers: Sequence[Any], call: SizedCall) -> list[Array]:
        """The buffers that fit, and fresh arrays for the rest. None fits an output that a loop may yet resize."""
        if self._stacks:
            resized = set(itertools.chain(*self._stacks.values()))
            buffers = [None if position in resized else x for position, x in enumerate(buffers)]
        # With many small outputs the checks outweigh the kernels, and one comparison of lists is the quickest.
        if [None if x is None else (x.shape, x.dtype) for x in buffers] == call.small_outputs:
            return list(buffers)
        return [
            x if x is not None and x.shape == shape and x.dtype == dtype else self._memory.output(shape, dtype, size)
            for x, (shape, dtype, size) in zip(buffers, call.outputs, strict=True)
        ]

    def _sized_call(self, sizes: Mapping[str, int]) -> SizedCall:
        contents, call = self._contents, SizedCall()
        call.sizes = sizes
        call.values = values = self._size_program.values(sizes)
        call.address = values.buffer_info()[0]
        call.arena_bytes = RESERVED_BYTES + values[contents["arena_bytes"]]
        value_at = values.__getitem__
        forms = [(tuple(map(value_at, shape)), dtype, values[size]) for shape, dtype, size in contents["output_forms"]]
        call.outputs, call.small_outputs = list(map(forms.__getitem__, contents["outputs"])), None
        if values[contents["largest_output_bytes"]] < REUSED_BYTES:
            call.small_outputs = list(map([form[:2] for form in forms].__getitem__, contents["outputs"]))
        call.walk = self._walk
        if values[contents["most_operations"]] >= LONG_STEP:
            call.walk = functools.partial(walk_aside, self._walk, (values, self._table, self._code, contents))
        if len(self._calls) >= MAX_KEPT_SIZES:
            self._calls.clear()
        self._calls[id(sizes)] = call  # The call holds `sizes`, so its id stays its own.
        return call

    def _carry_on(
        self, outcome: int, call: SizedCall, arrays: tuple[Array, ...], outputs: list[Array], walk: Walk
    ) -> None:
        """Finish a walk that has stopped early. `outputs` are the last of the arrays, and a loop may replace some."""
        header = arrays[0][: 8 * Header.WORDS].view(np.int64)
        if outcome == Outcome.NOT_CONTIGUOUS:
            arrays = tuple(np.asarray(x, order="C") for x in arrays)
            outcome = walk(call.address, arrays, Table.FIRST_ENTRY, 0)
        while outcome in (Outcome.PAUSED, Outcome.RESIZE):
            raise_if_stopped()
            if outcome == Outcome.RESIZE:
                positions, rows = self._stacks[int(header[Header.STEP])], int(header[Header.REPORT + 1])
                resize_stacks(outputs, positions, rows, call.arena_bytes - RESERVED_BYTES, self._contents["byte_limit"])
                arrays = (*arrays[: -len(outputs)], *outputs)
            outcome = walk(call.address, arrays, int(header[Header.RESUME]), 0)
        if outcome == Outcome.BAD_INDEX:
            step = int(header[Header.STEP])
            nodes = self._step(step)[1]
            readers = [node for node in nodes if "Gather" in node.op_type or "Embed" in node.op_type] or nodes
            around = "".join(
                f"{self._step(first)[1][0]}: " for first, end in self._regions.items() if first < step < end
            )
            index, size = header[Header.REPORT + 1 : Header.REPORT + 3]
            raise invalid(
                f"{around}{' or '.join(map(str, readers))}: index {index} is out of range for a size of {size}"
            )

    def _measure(self, call: SizedCall, arrays: tuple[Array, ...], outputs: list[Array], times: list[StepTime]) -> None:
        log = np.zeros(Log.FIRST_RECORD + (Log.FULL + len(self._steps)) * Log.RECORD_WORDS, np.int64)
        records, kept = log[Log.FIRST_RECORD :].reshape(-1, Log.RECORD_WORDS), []

        def logging_walk(values: int, arrays: tuple[Array, ...], first: int, _: int) -> int:
            log[Log.COUNT] = 0
            outcome = call.walk(values, arrays, first, log.ctypes.data)
            kept.append(records[: log[Log.COUNT]].copy())
            return outcome

        self._carry_on(logging_walk(call.address, arrays, Table.FIRST_ENTRY, 0), call, arrays, outputs, logging_walk)
        costs = np.frombuffer(self._contents["costs"], np.int64).reshape(-1, 2).tolist()
        for step, start, end in with_whole_regions(np.concatenate(kept).tolist(), self._regions):
            name, nodes = self._step(step)
            if nodes:  # The others are part of their region's time.
                flops, moved = map(call.values.__getitem__, costs[step])
                times.append(StepTime(f"jit:{name}", nodes, start / 1e9, (end - start) / 1e9, flops, moved))

    def _step(self, number: int) -> tuple[str, Sequence[Node]]:
        """Its name and nodes, by its number in the table."""
        return self._steps[self._contents["order"][number]]
