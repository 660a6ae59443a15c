"""Writes the table through which several runs go together. `loader/joint.py` describes it, and spreads it over them."""

from __future__ import annotations

import array
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from clika_core.backend import Weights
from clika_core.loops import Buffer, Dim, MemoryPlan, Signature, dims, plan_memory
from clika_cpu.jit.image import row_steps
from clika_cpu.jit.image.entries import Entry
from clika_cpu.jit.image.sizes import SizeWriter
from clika_cpu.jit.image.table import SLOT_ALIGNMENT, Argument, TableWriter
from clika_cpu.loader.layout import ARENA, MAX_JOINT_RUNS, RESERVED_BYTES, ArgumentField


def joint_contents(
    entries: Sequence[Entry],
    signatures: Sequence[Sequence[Signature]],
    external: Sequence[Buffer],
    own_plan: MemoryPlan,
    weights: Weights,
    sizes: SizeWriter,
    write_entry: Callable[[TableWriter, int], None],
) -> Mapping[str, Any] | None:
    """None if the runs would share nothing."""
    symbols = row_steps.row_symbols(entries)
    chosen = {} if any(entry.jump is not None for entry in entries) else row_steps.joint_entries(entries, symbols)
    if not chosen:
        return None
    used = [[b for signature in group for b, _ in signature.pointers if b.constant is None] for group in signatures]
    stacked = {buffer: row_steps.bytes_per_run(buffer, symbols) for number in chosen for buffer in used[number]}
    table = _JointTableWriter(external, own_plan, weights, sizes, stacked, used)
    for number in range(len(entries)):
        table.symbol = chosen.get(number)
        write_entry(table, number)
    return {**table.contents(), "symbols": symbols, "is_joint": [number in chosen for number in range(len(entries))]}


class _JointTableWriter(TableWriter):
    """Writes the first run's entries. `stacked` has the buffers that hold all the runs, with the bytes of one."""

    def __init__(
        self,
        external: Sequence[Buffer],
        own_plan: MemoryPlan,
        weights: Weights,
        sizes: SizeWriter,
        stacked: Mapping[Buffer, int],
        used: Sequence[Sequence[Buffer]],
    ) -> None:
        super().__init__(external, own_plan, weights, sizes)
        #: In a joint entry, the symbol that counts the runs.
        self.symbol: str | None = None
        self._stacked, self._arrays_per_run = stacked, 1 + len(external)
        self._stacked_external = [buffer for buffer in external if buffer in stacked]
        inner = {b: Buffer(b.dtype, MAX_JOINT_RUNS * n // b.dtype.itemsize) for b, n in stacked.items()}
        plan = plan_memory([[inner[b] for b in own if b in inner and b not in self._arrays] for own in used])
        self._starts = plan.offsets((dims.static(size) for demands in plan.demands for size in demands), SLOT_ALIGNMENT)
        self._places = {b: self._starts[plan.slots[whole]] for b, whole in inner.items() if whole in plan.slots}
        #: Pairs of a word's position and what it grows by: from one run to the next, or with each run in a joint entry.
        self._increments: list[int] = []

    def contents(self) -> Mapping[str, Any]:
        return {
            **super().contents(),
            "increments": array.array("q", self._increments).tobytes(),
            "stacked": [self._arrays[buffer] for buffer in self._stacked_external],
            "stacked_bytes": self._starts[-1],
        }

    def _append_argument(self, argument: Argument) -> None:
        self._increments += len(self._words) + ArgumentField.ARRAY, argument.array_increment
        self._increments += len(self._words) + ArgumentField.CONSTANT, argument.increment
        super()._append_argument(argument)

    def _symbol(self, name: str) -> Argument:
        return Argument(increment=1) if name == self.symbol else super()._symbol(name)

    def _pointer(self, buffer: Buffer, elements: Dim) -> Argument:
        if buffer.constant is not None:
            return super()._pointer(buffer, elements)
        if buffer not in self._stacked:
            own = super()._pointer(buffer, elements)
            # A run's own part of the arena has no header or scratch memory before it.
            constant = own.constant - RESERVED_BYTES * (own.array == ARENA)
            position = 1 + len(self._stacked_external) + own.array
            return Argument(position, own.value, constant, array_increment=self._arrays_per_run)
        value, constant = self._offset(buffer, elements)
        increment = 0 if self.symbol else self._stacked[buffer]
        if buffer in self._places:
            return Argument(ARENA, value, RESERVED_BYTES + self._places[buffer] + constant, increment=increment)
        return Argument(1 + self._stacked_external.index(buffer), value, constant, increment=increment)
