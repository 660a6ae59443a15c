"""Writes the table that the scheduler walks. `loader/layout.py` has its format."""

from __future__ import annotations

import array
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from clika_core.backend import Array, Weights
from clika_core.loops import Buffer, Dim, MemoryPlan, Signature
from clika_cpu.jit.image.sizes import SizeWriter
from clika_cpu.loader.layout import ARENA, MAX_ARGUMENTS, NO_ARRAY, RESERVED_BYTES, Call, Origin, Table, Values

SLOT_ALIGNMENT = 64


class Argument(NamedTuple):
    """How the scheduler makes one argument of a kernel: it adds these up."""

    #: Which of the run's arrays gives its address.
    array: int = NO_ARRAY
    #: A position in the run's values.
    value: int = Values.ZERO
    constant: int = 0
    #: What the loader adds to the constant: the address of the code, or of a weight.
    origin: int | None = None
    #: Where runs go together, what `array` and `constant` grow by for each.
    array_increment: int = 0
    increment: int = 0


class TableWriter:
    """`external` has the buffers of the inputs, then those of the outputs. `plan` places the rest in the arena."""

    def __init__(self, external: Sequence[Buffer], plan: MemoryPlan, weights: Weights, sizes: SizeWriter) -> None:
        self._arrays = {buffer: position for position, buffer in enumerate(external, ARENA + 1)}
        self._slots, self._weights, self._sizes = plan.slots, weights, sizes
        self._words = [0] * Table.FIRST_ENTRY
        self._words[Table.ARRAYS] = 1 + len(external)
        self._relocations: list[int] = []
        #: The position of each step's entry, and by the position of its word, the step that each jump goes to.
        self._entries: list[int] = []
        self._jumps: dict[int, int] = {}
        #: By identity, each weight with its origin.
        self._residents: dict[int, tuple[Array, int]] = {}
        self._slot_starts = [Values.ZERO]
        for demands in plan.demands:
            room = sizes.rounded_up(sizes.largest(map(sizes.dim, demands)), SLOT_ALIGNMENT)
            self._slot_starts.append(sizes.sum([self._slot_starts[-1], room]))
        #: The value that tells the bytes of all slots.
        self.arena_bytes = self._slot_starts[-1]

    def call(self, step: int, kernel: int, signature: Signature, jump: int | None = None) -> None:
        """An entry for the kernel at that offset in the code. A `jump` counts steps from this one."""
        if jump is not None:
            self._jumps[len(self._words) + Call.JUMP] = step + jump
        self._entry(step, Origin.CODE, kernel, self._arguments(signature))

    def call_several(self, step: int, combiner: int, kernels: Sequence[tuple[int, Signature]]) -> None:
        """An entry for the scheduler's `together` or `chained`, whose offset `combiner` is."""
        arguments = [Argument(constant=len(kernels))]
        for kernel, signature in kernels:
            own = [Argument(ARENA), *self._arguments(signature)]
            arguments += [Argument(constant=kernel, origin=Origin.CODE), Argument(constant=len(own)), *own]
        self._entry(step, Origin.SCHEDULER, combiner, arguments)

    def contents(self) -> Mapping[str, Any]:
        self._words[Table.END] = len(self._words)
        for position, step in self._jumps.items():
            self._words[position] = self._entries[step] if step < len(self._entries) else len(self._words)
        return {
            "table": array.array("q", self._words).tobytes(),
            "relocations": array.array("q", self._relocations).tobytes(),
            "weights": [weight for weight, _ in self._residents.values()],
            "arena_bytes": self.arena_bytes,
        }

    def _entry(self, step: int, origin: int, kernel: int, arguments: Sequence[Argument]) -> None:
        assert len(arguments) < MAX_ARGUMENTS
        self._entries.append(len(self._words))
        self._words.append(step)
        self._append_relative(kernel, origin)
        self._words += len(arguments), 0
        for argument in arguments:
            self._append_argument(argument)

    def _append_argument(self, argument: Argument) -> None:
        self._words += argument.array, argument.value
        self._append_relative(argument.constant, argument.origin)

    def _append_relative(self, word: int, origin: int | None) -> None:
        if origin is not None:
            self._relocations += len(self._words), origin
        self._words.append(word)

    def _arguments(self, signature: Signature) -> list[Argument]:
        pointers = [self._pointer(buffer, offset) for buffer, offset in signature.pointers]
        return [*pointers, *map(self._symbol, signature.symbols), Argument(value=Values.THREADS)]

    def _symbol(self, name: str) -> Argument:
        return Argument(value=self._sizes.symbol(name))

    def _offset(self, buffer: Buffer, elements: Dim) -> tuple[int, int]:
        """In bytes, as a value and a constant."""
        offset = elements * buffer.dtype.itemsize
        return (Values.ZERO, offset) if isinstance(offset, int) else (self._sizes.dim(offset), 0)

    def _pointer(self, buffer: Buffer, elements: Dim) -> Argument:
        value, constant = self._offset(buffer, elements)
        if buffer.constant is not None:
            weight = self._weights.resident(buffer.constant)
            _, origin = self._residents.setdefault(id(weight), (weight, Origin.FIRST_WEIGHT + len(self._residents)))
            return Argument(NO_ARRAY, value, constant, origin)
        if buffer in self._arrays:
            return Argument(self._arrays[buffer], value, constant)
        start = self._slot_starts[self._slots[buffer]]
        return Argument(ARENA, self._sizes.sum([start, value]), RESERVED_BYTES + constant)
