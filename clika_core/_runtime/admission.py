"""Checks a run against a plan's conditions, with a function that is generated for them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from clika_core._errors import ClikaError, Status
from clika_core._ir.graph import Path
from clika_core._ir.growth import NeedsRoom
from clika_core._ir.observation import Observation
from clika_core._ir.plan import Conditions
from clika_core._limits import INT64, is_hollow
from clika_core._runtime import formulas

#: From the measured tensors and the symbols known so far, gives the new symbols, or None if a guard fails.
Admit = Callable[[Sequence[Any], Mapping[str, int]], dict[str, int] | None]


class WrongPlan(Exception):
    """The run does not meet the plan's assumptions. `observations` tell the next plan what it found."""

    def __init__(self, observations: Mapping[Path, Observation]) -> None:
        self.observations = observations


class NeedsPlainKernels(WrongPlan):
    """The run has sizes that generated code cannot take, so another plan with shapes would not help."""

    def __init__(self) -> None:
        super().__init__({})


def admission(conditions: Conditions) -> Admit:
    """Straight-line code with a variable for each symbol, since a decoder comes here for every token."""
    names: dict[str, Any] = {"int": int, "map": map, "Unmeasurable": (AttributeError, ValueError)}
    measuring, sizes, elements = ["pass"], list[str](), list[str]()
    for position, measurement in enumerate(conditions.measurements):
        tensor = f"tensors[{position}]"
        if measurement.elements is not None:
            measuring.append(f"{formulas.listing(measurement.elements)} = map(int, {tensor}.flat)")
            elements += measurement.elements
        if measurement.dtype is not None:
            names[dtype := f"type{position}"] = measurement.dtype
            measuring.append(f"if (found := {tensor}.dtype) is not {dtype} and found != {dtype}: return None")
        if measurement.sizes is not None:
            measuring.append(f"{formulas.listing(measurement.sizes)} = {tensor}.shape")
            sizes += measurement.sizes
    guards, counts = formulas.listing(conditions.guards), formulas.listing([*conditions.byte_counts] or ["1"])
    own, room = [*sizes, *elements], [formulas.listing(pair) for pair in conditions.room]
    # Anything empty, too large or perhaps too wide gets a closer look.
    is_unusual = f"min(counts) <= 0 or max(counts) > {int(conditions.byte_limit)} or 0 in {formulas.listing(sizes)}"
    lines = [
        "try:",
        *(f" {line}" for line in measuring),
        "except Unmeasurable: return None",
        *(f"{name} = known[{name!r}]" for name in formulas.symbols_in(guards + counts + "".join(room)).difference(own)),
        f"if False in {guards}: return None",
        f"found = {{{', '.join(f'{name!r}: {name}' for name in own)}}}",
        f"counts = {counts}",
        f"if {bool(conditions.wide_operands) or is_unusual}: check_closely({{**known, **found}})",
        *(f"if (room := {pair})[0] > room[1]: raise NeedsRoom(room[0])" for pair in room),
        "return found",
    ]
    return formulas.function(
        "tensors, known", lines, names | {"check_closely": _CloseCheck(conditions), "NeedsRoom": NeedsRoom}
    )


class _CloseCheck:
    """Refuses sizes that nobody could hold, and keeps from generated code those that it cannot count or loop over."""

    def __init__(self, conditions: Conditions) -> None:
        self._conditions = conditions

    @functools.cached_property
    def _evaluate(self) -> list[formulas.Evaluator]:
        conditions = self._conditions
        sizes = (size for shape in conditions.shapes for size in shape)
        return [*map(formulas.evaluator, (conditions.byte_counts, conditions.wide_operands, sizes))]

    def __call__(self, sizes: Mapping[str, int]) -> None:
        conditions, (byte_counts, wide_operands, shapes) = self._conditions, self._evaluate
        counts, limit = byte_counts(sizes), conditions.byte_limit
        if max(counts, default=0) > limit:
            count, name = max(zip(counts, conditions.byte_counts.values(), strict=True))
            message = f"value {name!r} would take {count} bytes, and the limit is {limit}"
            raise ClikaError(Status.RESOURCE_EXHAUSTED, message)
        if not all(operand in INT64 for operand in wide_operands(sizes)):
            raise NeedsPlainKernels
        if all(counts) and all(sizes.values()):
            return
        numbers = iter(shapes(sizes))
        hollow = [*filter(is_hollow, ([next(numbers) for _ in shape] for shape in conditions.shapes))]
        for shape in hollow:
            if math.prod(filter(None, shape)) > limit:
                message = f"the other sizes of the empty shape {shape} multiply past the limit of {limit}"
                raise ClikaError(Status.RESOURCE_EXHAUSTED, message)
        if hollow:
            raise NeedsPlainKernels
