"""Keeps from generated code the sizes that it cannot hold in memory, count in 64 bits, or loop over in vain."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping

from clika_core._errors import ClikaError, Status
from clika_core._ir import dims
from clika_core._ir.dims import Dim, Shape
from clika_core._ir.nodes import Value
from clika_core._limits import MAX_TENSOR_BYTES

#: An empty tensor whose other sizes multiply to more than this is left to plain kernels.
MAX_HOLLOW = 1 << 22
_INT64 = range(-(1 << 63), 1 << 63)


class Extents:
    """The sizes that become known at one checkpoint."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        #: Each count of bytes, with the name of a value that has it.
        self.counts: dict[Dim, str] = {}
        self.shapes: list[Shape] = []
        self.operands: dict[Dim, None] = {}
        self._compiled: dict[str, Callable[[Mapping[str, int]], tuple[int, ...]]] = {}

    def admit(self, sizes: Mapping[str, int], has_empty: bool) -> bool:
        """Whether generated code can take these sizes. Those that nobody could hold are refused."""
        counts = self._evaluate("counts", self.counts, sizes)
        if max(counts, default=0) > self._limit:
            count, name = max(zip(counts, self.counts.values(), strict=True))
            message = f"value {name!r} would take {count} bytes, and the limit is {self._limit}"
            raise ClikaError(Status.RESOURCE_EXHAUSTED, message)
        if self.operands and not all(n in _INT64 for n in self._evaluate("operands", self.operands, sizes)):
            return False
        if all(counts) and not has_empty:
            return True
        numbers = iter(self._evaluate("shapes", (dim for shape in self.shapes for dim in shape), sizes))
        hollow = [*filter(_is_hollow, ([next(numbers) for _ in shape] for shape in self.shapes))]
        for shape in hollow:
            if math.prod(filter(None, shape)) > self._limit:
                message = f"the other sizes of the empty shape {shape} multiply past the limit of {self._limit}"
                raise ClikaError(Status.RESOURCE_EXHAUSTED, message)
        return not hollow

    def _evaluate(self, what: str, items: Iterable[Dim], sizes: Mapping[str, int]) -> tuple[int, ...]:
        if what not in self._compiled:
            self._compiled[what] = dims.evaluator(items)
        return self._compiled[what](sizes)


def _is_hollow(shape: list[int]) -> bool:
    return 0 in shape and math.prod(filter(None, shape)) > MAX_HOLLOW


def is_hopeless(value: Value, limit: int) -> bool:
    """Whether its fixed sizes alone fail the check in every run, so that compiling is of no use."""
    assert value.shape is not None and value.dtype is not None
    fixed = [dim for dim in value.shape if isinstance(dim, int)]
    limit = limit if len(fixed) == len(value.shape) else MAX_TENSOR_BYTES  # Else the checkpoint may come later.
    return _is_hollow(fixed) or math.prod(fixed) * value.dtype.itemsize > limit


@functools.lru_cache(1 << 10)
def wide_operands(dim: Dim) -> frozenset[Dim]:
    """What must fit 64 bits. Wrapping around leaves a sum or a product right, but not a quotient or a minimum."""
    found: set[Dim] = set()
    for atom in (atom for term in (dim.terms if isinstance(dim, dims.Sym) else ()) for atom in term):
        for operand in (operand for operand in atom.operands if isinstance(operand, dims.Sym)):
            is_given = operand.atom is not None and atom.kind != "floordiv"
            room = 2 if atom.kind == "floordiv" else 1  # Rounding a quotient down takes a subtraction first.
            if not is_given and not _INT64.start <= room * operand.low <= room * operand.high < _INT64.stop:
                found.add(room * operand)
            found |= wide_operands(operand)
    return frozenset(found)
