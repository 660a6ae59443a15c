"""Turns a Slice whose window moves with a Loop's counter, such as `x[i : i + 1]`, into gathers of a fixed shape."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from clika_core._compiler.regions.draft import require
from clika_core._ir import dims
from clika_core._ir.assumptions import Undecided
from clika_core._ir.dims import Dim
from clika_core._ir.graph import FlatGraph
from clika_core._ir.nodes import Node, Value
from clika_core.ops._contents import as_content
from clika_core.ops._context import Context, Fact, axis_of

# These keep the order of the elements.
_RESHAPES = {"Cast", "Flatten", "Reshape", "Squeeze", "Unsqueeze"}
_MAX_NODES = 32
_INT64 = np.dtype(np.int64)


class Line(NamedTuple):
    """`slope * counter + base`"""

    slope: Dim
    base: Dim


class MovingSlice:
    """`nodes` are those of the body so far, and `limit` is the Loop's trip count."""

    def __init__(
        self, c: Context, known: Callable[[Value | None], Fact], nodes: Sequence[Node], counter: Value, limit: Value
    ) -> None:
        self._c, self._known, self._counter, self._limit = c, known, counter, limit
        self._producers = {value: node for node in nodes for value in node.outputs}
        self._visited = 0

    def as_gathers(self, node: Node) -> tuple[FlatGraph, list[Value]]:
        """A graph that computes the Slice, and its inputs. Guards keep the window inside the data on every trip."""
        c, x = self._c, self._known(node.input(0))
        require(not node.attributes and len(node.outputs) == 1)
        starts, ends = (self._lines(node.input(position)) for position in (1, 2))
        axes = c.integers(self._known(node.input(3))) if node.input(3) else list(range(len(starts)))
        steps = c.integers(self._known(node.input(4))) if node.input(4) else [1] * len(starts)
        require(len(starts) == len(ends) == len(steps) == len(axes) == len({axis_of(axis, x.rank) for axis in axes}))
        require(any(line.slope != 0 for line in starts))
        last = dims.maximum(c.scalar(self._known(self._limit)) - 1, 0)
        graph = FlatGraph([Value(x.value.name), Value(self._counter.name)])

        def add(op_type: str, *inputs: Value, **attributes: int) -> Value:
            graph.nodes.append(Node(op_type, list(inputs), [result := Value(x.value.name)], attributes))
            return result

        data, counter = graph.inputs
        for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
            if start.slope == 0 and end.slope == 0:
                data = add("Slice", data, *(_sizes(dim, [1]) for dim in (start.base, end.base, axis, step)))
                continue
            require(step > 0 and start.slope == end.slope and c.at_most(start.base, end.base))
            for moved in (0, start.slope * last):
                require(c.at_most(0, start.base + moved) and c.at_most(end.base + moved, x.shape[axis]))
            window = add("Range", *(_sizes(dim, []) for dim in (start.base, end.base, step)))
            shift = add("Mul", add("Reshape", counter, _sizes(1, [1])), _sizes(start.slope, []))
            data = add("Gather", data, add("Add", window, shift), axis=axis)
        graph.outputs = [data]
        return graph, [x.value, self._counter]

    def _lines(self, value: Value | None) -> list[Line]:
        """The elements of a small int64 vector."""
        x, node = self._known(value), self._producers.get(value)
        self._visited += 1
        require(x.dtype == _INT64 and x.rank <= 1 and self._visited <= _MAX_NODES)
        if value is self._counter:
            return [Line(1, 0)]
        if node is None:
            return [Line(0, element) for element in self._c.elements(x)]
        if node.operator in _RESHAPES:
            return self._lines(node.input(0))
        if node.operator == "Concat":
            return [line for part in node.inputs for line in self._lines(part)]
        require(node.operator in ("Add", "Sub", "Mul"))
        left, right = map(self._lines, node.inputs)
        count = max(len(left), len(right))
        left, right = (lines * count if len(lines) == 1 else lines for lines in (left, right))
        return [_combined(node.op_type, *pair) for pair in zip(left, right, strict=False)]


def _combined(op_type: str, a: Line, b: Line) -> Line:
    if op_type != "Mul":
        sign = 1 if op_type == "Add" else -1
        return Line(a.slope + sign * b.slope, a.base + sign * b.base)
    if a.slope != 0 and b.slope != 0:
        raise Undecided
    return Line(a.slope * b.base + b.slope * a.base, a.base * b.base)


def _sizes(dim: Dim, shape: list[int]) -> Value:
    """An int64 tensor of one element."""
    if isinstance(dim, int):
        require(abs(dim) < 2**63 or dim == -(2**63))
        return Value.of(np.full(shape, dim, _INT64))
    return Value("", _INT64, tuple(shape), content=as_content([dim], shape))
