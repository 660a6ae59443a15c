"""Writes the nodes that work out, from the mask, where the real tokens are."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from clika_core._compiler.padding.tracking import Counts, Digit, Tokens
from clika_core._ir import dims
from clika_core._ir.nodes import Node, Value

_INT64, _BOOL = 7, 9
_FIRST = 1 << 30


class Tables:
    """Appends to `nodes`. Each table is written when it is first asked for, and has the mask's shape unless it says."""

    def __init__(self, tokens: Tokens, nodes: list[Node]) -> None:
        self._tokens, self._nodes = tokens, nodes
        #: The model's node that the new ones are reported under.
        self.serving = Node("", [], [])

    def emit(self, op_type: str, *inputs: Any, name: str = "", **attributes: Any) -> Value:
        """A Python number or list among the inputs is an int64 constant."""
        operands = [
            x if isinstance(x, Value) else Value.of(x if isinstance(x, np.generic) else np.array(x, np.int64))
            for x in inputs
        ]
        result, serving = Value(name or f"padding_mask/{len(self._nodes)}"), self.serving
        origin: dict[str, Any] = {"name": serving.name, "index": serving.index, "precedence": serving.precedence}
        self._nodes.append(Node(op_type, [*operands], [result], attributes, **origin))
        return result

    def count_tokens_first(self) -> None:
        """A plan stops to measure their number. If that comes first, all the rest is compiled as one program."""
        needed = {vars(self).get("places")}
        for node in reversed(self._nodes):
            if not needed.isdisjoint(filter(None, node.outputs)):
                node.precedence = _FIRST
                needed.update(node.inputs)

    def joined(self, *sizes: Value | int) -> Value:
        return self.emit("Concat", *([size] if isinstance(size, int) else size for size in sizes), axis=0)

    @functools.cached_property
    def sizes(self) -> list[Value]:
        """The numbers of texts and of positions, each as a vector."""
        return [self.emit("Shape", self._tokens.mask, start=axis, end=axis + 1) for axis in Counts]

    def positions(self) -> Value:
        """[positions]. A new node each time stays an index in the kernel that reads it."""
        return self.emit("Range", 0, self.emit("Squeeze", self.sizes[Counts.POSITIONS]), 1)

    @functools.cached_property
    def is_real(self) -> Value:
        return self.emit("Cast", self._tokens.mask, to=_BOOL)

    @functools.cached_property
    def is_kept(self) -> Value:
        """An empty text keeps its first position, so that its padding has a row of its own to stand in for it."""
        count = self.emit("ReduceSum", self.emit("Cast", self.is_real, to=_INT64), [1])
        is_spare = self.emit("Equal", self.emit("Add", count, self.positions()), 0)
        return self.emit("Or", self.is_real, is_spare)

    @functools.cached_property
    def places(self) -> Value:
        """[tokens]: where each packed row lies among all the positions of the batch."""
        return self.emit("Reshape", self.emit("NonZero", self.emit("Reshape", self.is_kept, [-1])), [-1])

    @functools.cached_property
    def rows(self) -> Value:
        """Each position's packed row. Padding repeats a row of its own text, so no text can spoil another."""
        kept = self.emit("Cast", self.is_kept, to=_INT64)
        before = self.emit("CumSum", self.emit("ReduceSum", kept, [1]), 0, exclusive=1)
        within = self.emit("Max", self.emit("Sub", self.emit("CumSum", kept, 1), 1), 0)
        return self.emit("Add", before, within)

    @functools.cached_property
    def key_bounds(self) -> tuple[Value, Value]:
        """The first and the last key that each query needs. Padding needs none."""
        count = self.sizes[Counts.POSITIONS]
        first = self.emit("ReduceMin", self.emit("Where", self.is_kept, self.positions(), count), [1])
        last = self.emit("ReduceMax", self.emit("Where", self.is_kept, self.positions(), -1), [1])
        return self.emit("Where", self.is_kept, first, 0), self.emit("Where", self.is_kept, last, -1)

    def spread(self, table: Value, like: Value, digits: Sequence[Digit]) -> Value:
        """A table, in a shape that broadcasts to `like`, where `digits` count its texts and positions."""
        shape, extents = self._tokens.shape(like), self._tokens.sizes
        digits = sorted(digits, key=lambda digit: (digit.axis, -dims.nominal(digit.stride)))
        if digits[0].counts is Counts.POSITIONS:
            table = self.emit("Transpose", table)
        apart: list[Value | int] = []
        repeats: list[int] = []
        merged: list[Value | int] = []
        for axis, outer in enumerate(shape):
            size: Value | int = 1
            for digit in (digit for digit in digits if digit.axis == axis):
                # What else shares the axis, such as the heads, repeats the table.
                around = dims.exact_quotient(outer, digit.stride * extents[digit.counts])
                is_last = digit == [other for other in digits if other.axis == axis][-1]
                within = digit.stride if is_last else 1
                if not isinstance(around, int) or not isinstance(within, int):
                    raise self._tokens.refusal(f"the positions of {like.name!r} share an axis with a size that varies")
                apart += [1, self.sizes[digit.counts], 1]
                repeats += [around, 1, within]
                size = self.emit("Mul", self.emit("Mul", self.sizes[digit.counts], around * within), size)
                outer = digit.stride
            merged.append(size)
        repeated = self.emit("Expand", self.emit("Reshape", table, self.joined(*apart), allowzero=1), repeats)
        return self.emit("Reshape", repeated, self.joined(*merged), allowzero=1)
