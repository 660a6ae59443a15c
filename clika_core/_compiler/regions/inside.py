"""The tracer's state while it is inside a region."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from clika_core._compiler.regions.draft import RegionTarget
from clika_core._compiler.regions.slices import MovingSlice
from clika_core._ir.assumptions import Undecided
from clika_core._ir.dims import Shape
from clika_core._ir.graph import FlatGraph, Path
from clika_core._ir.nodes import Node, Value
from clika_core._ir.regions import REGION
from clika_core.ops._context import Context, Fact


class Inside:
    """The `BodyTracer` of the region at `path`, and of those nested in it.

    The rest is the tracer's own: the path of each value, the facts of a value if it has any, and the walk of a graph.
    """

    def __init__(
        self,
        path: Path,
        target: RegionTarget,
        context: Context,
        origins: dict[Value, Path],
        fact: Callable[[Value], Fact | None],
        walk: Callable[[FlatGraph, Sequence[Value], None, Path], dict[Value, Value]],
    ) -> None:
        self._path, self.target, self._context = path, target, context
        self._origins, self._fact, self._walk = origins, fact, walk
        #: What has been traced of each body that is being walked, the innermost last.
        self.bodies: list[FlatGraph] = []
        self.limits: dict[Value, Value] = {}
        self._stands_for: dict[Value, Value] = {}

    def new_value(self, name: str, dtype: np.dtype | None, shape: Shape | None) -> Value:
        value = Value(name, dtype, shape)
        self._origins[value] = (*self._path, REGION, len(self._origins))
        return value

    def stand_in(self, outer: Value) -> Value:
        x = self.known(outer)
        inner = self.new_value(outer.name, x.dtype, x.shape)
        inner.content, self._stands_for[inner] = outer.content, self._stands_for.get(outer, outer)
        return inner

    def known(self, value: Value | None) -> Fact:
        if value is None or (fact := self._fact(value)) is None:
            raise Undecided
        return fact

    def walk_body(self, body: FlatGraph, inputs: Sequence[Value]) -> tuple[list[Node], list[Value]]:
        self.bodies.append(FlatGraph(list(inputs)))
        values = self._walk(body, inputs, None, (*self._path, REGION))
        return self.bodies.pop().nodes, [values.get(output, output) for output in body.outputs]

    def moving_slice(self) -> MovingSlice:
        """For the body at hand, which must be that of a Loop with a trip count."""
        body = self.bodies[-1]
        if not body.inputs or (counter := body.inputs[0]) not in self.limits:
            raise Undecided
        return MovingSlice(self._context, self.known, body.nodes, counter, self.limits[counter])

    def outer_form(self, value: Value) -> Value:
        """The value as it exists ahead of the region, or `Undecided`."""
        outer = self._stands_for.get(value, value)
        if self._origins[outer][: len(self._path) + 1] == (*self._path, REGION):
            raise Undecided
        return outer
