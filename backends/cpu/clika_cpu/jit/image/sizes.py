"""Writes an image's size program: a list of integer instructions that the scheduler's `evaluate` runs.

One generated interpreter serves every program, so that no partition's sizes have to go through LLVM.
"""

from __future__ import annotations

import array
import functools
from collections.abc import Iterable
from typing import Any

from clika_core.loops import Dim, Sym
from clika_cpu.jit.codegen.function import Function
from clika_cpu.jit.codegen.values import BOOL, I64, Value
from clika_cpu.jit.target import Target
from clika_cpu.loader.layout import Operation, Values

_OF_ATOM = {"floordiv": Operation.FLOOR_DIVIDE, "min": Operation.MIN, "max": Operation.MAX}


class SizeWriter:
    """Each method gives the position of its result among a run's values. Nothing is computed twice."""

    def __init__(self) -> None:
        self._values = [0] * Values.FIRST_COMPUTED
        self._symbols: dict[str, int] = {}
        self._dims: dict[Dim, int] = {0: Values.ZERO}
        self._results: dict[tuple[int, int, int], int] = {}

    def symbol(self, name: str) -> int:
        if name not in self._symbols:
            self._symbols[name] = self._new_value(0)
        return self._symbols[name]

    def dim(self, dim: Dim) -> int:
        if dim not in self._dims:
            self._dims[dim] = self._polynomial(dim) if isinstance(dim, Sym) else self._constant(int(dim))
        return self._dims[dim]

    def apply(self, operation: int, a: int, b: int) -> int:
        if operation == Operation.ADD and Values.ZERO in (a, b):
            return b if a == Values.ZERO else a
        if (operation, a, b) not in self._results:
            self._results[operation, a, b] = self._new_value(0)
        return self._results[operation, a, b]

    def sum(self, positions: Iterable[int]) -> int:
        return functools.reduce(functools.partial(self.apply, Operation.ADD), positions, Values.ZERO)

    def product(self, positions: Iterable[int]) -> int:
        """Of one factor or more."""
        return functools.reduce(functools.partial(self.apply, Operation.MULTIPLY), positions)

    def largest(self, positions: Iterable[int]) -> int:
        """Or zero, if that is more."""
        return functools.reduce(functools.partial(self.apply, Operation.MAX), dict.fromkeys(positions), Values.ZERO)

    def rounded_up(self, position: int, multiple: int) -> int:
        raised = self.apply(Operation.ADD, position, self.dim(multiple - 1))
        return self.product([self.apply(Operation.FLOOR_DIVIDE, raised, self.dim(multiple)), self.dim(multiple)])

    def contents(self, total_bytes: int) -> dict[str, Any]:
        """`total_bytes` is the value that the limit on a run's memory applies to."""
        words = [word for (operation, a, b), result in self._results.items() for word in (operation, result, a, b)]
        return {
            "symbols": self._symbols,
            "values": array.array("q", self._values).tobytes(),
            "instructions": array.array("q", words).tobytes(),
            "total_bytes": total_bytes,
        }

    def _polynomial(self, dim: Sym) -> int:
        terms = []
        for atoms, scale in dim.terms.items():
            factors = [
                self.apply(_OF_ATOM[atom.kind], *map(self.dim, atom.operands))
                if atom.operands
                else self.symbol(atom.text)
                for atom in atoms
            ]
            terms.append(self.product(factors if factors and scale == 1 else [*factors, self.dim(scale)]))
        return self.sum(terms)

    def _constant(self, number: int) -> int:
        if -(2**63) <= number < 2**63:
            return self._new_value(number)
        high, low = divmod(number, 2**62)
        return self.sum([self.product([self.dim(high), self.dim(2**62)]), self.dim(low)])

    def _new_value(self, number: int) -> int:
        self._values.append(number)
        return len(self._values) - 1


def evaluate(target: Target) -> Function:
    """evaluate(values, instructions, words) runs a size program. It stops, and gives 1, at an overflow."""
    f = Function("evaluate", 3, target, entry=True)
    values, instructions = f.pointer(f.parameters[0]), f.pointer(f.parameters[1])
    for at in f.loop(0, f.parameters[2], 4):
        operation, result = instructions[at], instructions[at + 1]
        a, b = values[instructions[at + 2]], values[instructions[at + 3]]
        with f.when(operation.equals(Operation.ADD)):
            values[result] = _unless_overflow(f, "sadd", a, b)
        with f.when(operation.equals(Operation.MULTIPLY)):
            values[result] = _unless_overflow(f, "smul", a, b)
        with f.when(operation.equals(Operation.FLOOR_DIVIDE)):
            divisor = f.max(b, 1)
            values[result] = f.select(a < 0, ~(~a / divisor), a / divisor)
        with f.when(operation >= Operation.MIN):
            values[result] = f.select(operation.equals(Operation.MIN), f.min(a, b), f.max(a, b))
    return f


def _unless_overflow(f: Function, operation: str, a: Value, b: Value) -> Value:
    name = f"llvm.{operation}.with.overflow.i64"
    f.declarations[name] = f"declare {{i64, i1}} @{name}(i64, i64)"
    pair = f.emit(I64, 1, f"call {{i64, i1}} @{name}({a}, {b})")
    with f.when(f.emit(BOOL, 1, f"extractvalue {{i64, i1}} {pair.name}, 1")):
        f.give(1)
    return f.emit(I64, 1, f"extractvalue {{i64, i1}} {pair.name}, 0")
