"""The region of each control-flow operator."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import attrs
import numpy as np

from clika_core._compiler import schemas, shape_rules
from clika_core._compiler.regions.draft import Draft, require
from clika_core._compiler.regions.trips import Trip
from clika_core._ir import dims
from clika_core._ir.graph import FlatGraph, nodes_in_bodies
from clika_core._ir.nodes import Node, Value
from clika_core._ir.regions import Along, Choice, Repetition
from clika_core.ops._context import axis_of

# A body with more nodes hardly notices a call from Python, and is then planned only if it runs.
MAX_NODES = 1024
# These have no shape rule, but leave no node in a body that fits.
_VANISHING = {"Constant", "Shape", "Size", "SequenceInsert"}


def may_be_region(node: Node) -> bool:
    """A quick look at the operators, which saves tracing most of the bodies that do not fit."""
    if node.operator not in FORMS:
        return False
    inner = list(nodes_in_bodies(FlatGraph(nodes=[node])))
    lacking_rules = (n for n in inner if shape_rules.rule_of(n) is None and n.operator not in {*FORMS, *_VANISHING})
    return len(inner) <= MAX_NODES and all(map(schemas.has_function_body, lacking_rules))


def operands_of(node: Node) -> list[Value | None]:
    """The inputs of a Loop or Scan, without the last ones that only describe its rows."""
    return node.inputs[: len(node.inputs) - len(node.attributes.get("row_symbols", ()))]


def _if(draft: Draft) -> Choice:
    draft.add_input(draft.scalar(draft.original.input(0), bool))
    then, otherwise = (draft.body(draft.subgraph(name), [], {}) for name in ("then_branch", "else_branch"))
    require(len(then.outputs) == len(otherwise.outputs))
    for pair in zip(then.outputs, otherwise.outputs, strict=True):
        x = draft.alike(*pair)
        draft.results.append(draft.add_output(x.dtype, x.shape))
    return Choice(then, otherwise)


def _loop(draft: Draft) -> Repetition:
    operands, specs = operands_of(draft.original), draft.subgraph("body").input_specs
    limit, condition, *initial = operands + [None] * (2 - len(operands))
    require(len(specs) >= 2)
    limit_at = None if limit is None else draft.add_input(draft.scalar(limit, np.int64))
    condition_at = None if condition is None or _is_true(condition) else draft.add_input(draft.scalar(condition, bool))
    counter = draft.tracer.new_value(specs[0].name, np.dtype(np.int64), (1,) * len(specs[0].dims or ()))
    condition_shape = specs[1].dims if specs[1].dims is not None or condition is None else condition.shape
    going = Value.of(np.ones((1,) * len(condition_shape or ()), bool))  # The body runs only while it holds.
    if limit is not None:
        draft.tracer.limits[counter] = limit

    trip = Trip(draft, [counter, going], initial, [])
    may_exit = not _is_true(draft.scalar(trip.body.outputs[-1], bool))
    stacked, trips = [Along()] * len(trip.rows), None
    if stacked and limit is not None and condition_at is None and not may_exit:
        trips = dims.maximum(draft.context.scalar(draft.tracer.known(limit)), 0)
    trip.add_results(stacked, trips)
    body = trip.body if may_exit else attrs.evolve(trip.body, outputs=trip.body.outputs[:-1])
    return Repetition(body, trip.carried, {}, stacked, trips, counter, limit_at, condition_at, may_exit)


def _scan(draft: Draft) -> Repetition:
    operands, attributes = operands_of(draft.original), draft.original.attributes
    count = attributes.get("num_scan_inputs", 0)
    require(isinstance(count, int) and 1 <= count <= len(operands))
    require(not attributes.get("batched") and "directions" not in attributes)
    scanned, lengths = {}, []
    for whole, along in zip(operands[-count:], _layouts(attributes, "scan_input", count), strict=True):
        x = draft.tracer.known(whole)
        axis = axis_of(along.axis, x.rank)
        row = draft.tracer.new_value(x.value.name, x.dtype, x.shape[:axis] + x.shape[axis + 1 :])
        scanned[row] = draft.add_input(x.value), Along(axis, along.backwards)
        lengths.append(x.shape[axis])
    require(all(draft.context.equal(length, lengths[0]) for length in lengths))

    trip = Trip(draft, [], operands[:-count], [*scanned])
    require(len(trip.rows) == trip.scan_output_count)
    stacked = [
        Along(axis_of(along.axis, draft.tracer.known(row).rank + 1), along.backwards)
        for row, along in zip(trip.rows, _layouts(attributes, "scan_output", len(trip.rows)), strict=True)
    ]
    trip.add_results(stacked, lengths[0])
    return Repetition(trip.body, trip.carried, scanned, stacked, lengths[0])


FORMS: Mapping[str, Callable[[Draft], Choice | Repetition]] = {"If": _if, "Loop": _loop, "Scan": _scan}


def _layouts(attributes: Mapping[str, Any], side: str, count: int) -> list[Along]:
    axes, directions = (attributes.get(f"{side}_{what}") or (0,) * count for what in ("axes", "directions"))
    require(all(isinstance(items, tuple) and len(items) == count for items in (axes, directions)))
    require(all(isinstance(item, int) for item in axes + directions) and set(directions) <= {0, 1})
    return [Along(axis, bool(direction)) for axis, direction in zip(axes, directions, strict=True)]


def _is_true(value: Value) -> bool:
    array = value.constant
    return array is not None and array.dtype == bool and array.size == 1 and bool(array.item())
