"""Runs an image's size program, which computes all the numbers that depend on the sizes of a run."""

from __future__ import annotations

import array
import operator
from collections.abc import Callable, Mapping
from typing import Any

from clika_core import ClikaError, Status
from clika_core.backend import MAX_TENSOR_BYTES
from clika_cpu.loader.layout import Operation, Values
from clika_cpu.loader.workers import Scheduler

_LARGEST = 2**63 - 1
_EXACT: dict[int, Callable[[int, int], int]] = {
    Operation.ADD: operator.add,
    Operation.MULTIPLY: operator.mul,
    Operation.FLOOR_DIVIDE: lambda a, b: a // max(b, 1),
    Operation.MIN: min,
    Operation.MAX: max,
}


class SizeProgram:
    def __init__(self, contents: Mapping[str, Any], table: int, threads: int, scheduler: Scheduler) -> None:
        self._symbols, self._instructions = contents["symbols"], contents["instructions"]
        self._total_bytes: int = contents["total_bytes"]
        self._initial = array.array("q", contents["values"])
        self._initial[Values.TABLE], self._initial[Values.THREADS] = table, threads
        self._evaluate = scheduler.evaluate

    def values(self, sizes: Mapping[str, int]) -> array.array[int]:
        """Refuses sizes at which a run would need more memory than any model may."""
        values = self._initial[:]
        for name, position in self._symbols.items():
            values[position] = sizes[name]
        overflowed = self._evaluate(values.buffer_info()[0], self._instructions, len(self._instructions) // 8)
        exact = self._without_overflow(values) if overflowed else values
        if (total := exact[self._total_bytes]) > MAX_TENSOR_BYTES:
            message = f"this run needs {total} bytes, and the limit is {MAX_TENSOR_BYTES}"
            raise ClikaError(Status.RESOURCE_EXHAUSTED, message)
        return array.array("q", [max(min(x, _LARGEST), -_LARGEST - 1) for x in exact]) if overflowed else values

    def _without_overflow(self, values: array.array[int]) -> list[int]:
        """An overflow need not be an error: a Slice that ends at the largest integer has a modest result."""
        exact, words = values.tolist(), iter(array.array("q", self._instructions))
        for operation, result, a, b in zip(words, words, words, words, strict=True):
            exact[result] = _EXACT[operation](exact[a], exact[b])
        return exact
