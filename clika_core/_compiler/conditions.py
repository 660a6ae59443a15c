"""Works out what each run must check: the guards, and the sizes that generated code could not take."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator, Sequence

from clika_core._compiler.tracing import Probe, Trace
from clika_core._ir import dims
from clika_core._ir.dims import Dim
from clika_core._ir.growth import APPENDING
from clika_core._ir.nodes import Node, Value, sizes_in
from clika_core._ir.plan import Conditions, Formula, Measurement
from clika_core._limits import INT64, MAX_TENSOR_BYTES, is_hollow


def conditions_by_stage(trace: Trace, order: Sequence[Node], byte_limit: int) -> dict[Node | None, Conditions]:
    """The conditions on the inputs, under None, and on the results of each node that gives symbols their values.

    Whatever depends on several stages is checked at the one that runs last.
    """
    binders = list(trace.stages)
    position = {node: i for i, node in enumerate([None, *order])}

    def last_binder(*sizes: Dim) -> Node | None:
        stages = (binders[trace.context.stages[name]] for dim in sizes for name in dims.symbols_of(dim))
        return max(stages, key=position.__getitem__, default=None)

    drafts = {binder: _Draft() for binder in binders}
    for guarded, relation in trace.context.guards:
        drafts[last_binder(guarded)].guards.append(f"{guarded}{relation}0")
    for length, capacity in _room_needed(order):
        drafts[last_binder(length, capacity)].room.add((str(length), str(capacity)))
    results = _one_of_each_form(order)
    for value in results:
        assert value.shape is not None and value.dtype is not None
        count = dims.product(value.shape) * value.dtype.itemsize
        drafts[last_binder(*value.shape)].byte_counts.setdefault(str(count), value.name)
    values = [*results, *(value for node in order for value in node.inputs if value is not None)]
    for shape in dict.fromkeys(value.shape for value in values if value.shape):
        drafts[last_binder(*shape)].shapes.append(formulas(shape))
    for dim in dict.fromkeys(dim for value in values for dim in sizes_in(value)):
        for operand in _wide_operands(dim):
            drafts[last_binder(operand)].wide_operands.add(str(operand))
    return {binder: draft.finish(trace.stages[binder], byte_limit) for binder, draft in drafts.items()}


def is_hopeless(order: Sequence[Node], byte_limit: int) -> bool:
    """Whether some result's fixed sizes alone fail the checks in every run, so that compiling is of no use."""
    for value in _one_of_each_form(order):
        assert value.shape is not None and value.dtype is not None
        fixed = [dim for dim in value.shape if isinstance(dim, int)]
        limit = byte_limit if len(fixed) == len(value.shape) else MAX_TENSOR_BYTES  # Else the check may come later.
        if is_hollow(fixed) or math.prod(fixed) * value.dtype.itemsize > limit:
            return True
    return False


def formulas(sizes: Iterable[Dim]) -> tuple[Formula, ...]:
    return tuple(map(str, sizes))


class _Draft:
    def __init__(self) -> None:
        self.guards: list[Formula] = []
        self.byte_counts: dict[Formula, str] = {}
        self.wide_operands: set[Formula] = set()
        self.room: set[tuple[Formula, Formula]] = set()
        self.shapes: list[tuple[Formula, ...]] = []

    def finish(self, probes: Sequence[Probe], byte_limit: int) -> Conditions:
        return Conditions(
            measurements=tuple(map(_measurement, probes)),
            guards=tuple(self.guards),
            byte_counts=self.byte_counts,
            byte_limit=byte_limit,
            wide_operands=tuple(sorted(self.wide_operands)),
            shapes=tuple(self.shapes),
            room=tuple(sorted(self.room)),
        )


def _measurement(probe: Probe) -> Measurement:
    if probe.elements is not None:
        return Measurement(probe.origin, None, None, probe.elements)
    has_shape = probe.value.dtype is not None and probe.value.shape is not None
    return Measurement(probe.origin, probe.value.dtype, probe.sizes if has_shape else None, None)


def _room_needed(order: Sequence[Node]) -> Iterator[tuple[Dim, Dim]]:
    for node in (node for node in order if node.operator == f"clika.{APPENDING}"):
        for extension in node.attributes["extensions"]:
            length, pool = node.outputs[0], node.inputs[2 + extension.input]
            assert length is not None and length.shape and pool is not None and pool.shape
            yield length.shape[0], pool.shape[1 + extension.slot.axis]


def _one_of_each_form(order: Sequence[Node]) -> list[Value]:
    results = (value for node in order for value in node.outputs if value is not None)
    return [*{(value.shape, value.dtype): value for value in results if value.shape}.values()]


@functools.lru_cache(1 << 10)
def _wide_operands(dim: Dim) -> frozenset[Dim]:
    """What must fit 64 bits. Wrapping around leaves a sum or a product right, but not a quotient or a minimum."""
    found: set[Dim] = set()
    for atom in (atom for term in (dim.terms if isinstance(dim, dims.Sym) else ()) for atom in term):
        for operand in (operand for operand in atom.operands if isinstance(operand, dims.Sym)):
            is_given = operand.atom is not None and atom.kind != "floordiv"
            room = 2 if atom.kind == "floordiv" else 1  # Rounding a quotient down takes a subtraction first.
            if not is_given and not INT64.start <= room * operand.low <= room * operand.high < INT64.stop:
                found.add(room * operand)
            found |= _wide_operands(operand)
    return frozenset(found)
