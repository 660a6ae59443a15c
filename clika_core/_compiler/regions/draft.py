"""A region under construction: its node, its bodies, and what the node that it replaces results in."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import attrs
import numpy as np

from clika_core._compiler.schemas import Claim
from clika_core._ir import dims
from clika_core._ir.assumptions import Undecided
from clika_core._ir.dims import Dim, Shape, Sym
from clika_core._ir.graph import FlatGraph
from clika_core._ir.nodes import Node, Value, sizes_in
from clika_core._ir.regions import REGION, Body, Choice, Repetition
from clika_core.ops._contents import as_content
from clika_core.ops._context import Context, Fact

#: A body whose values add up to more hardly notices a call from Python, and then takes memory only if it runs.
MAX_BODY_BYTES = 1 << 30


@attrs.frozen
class RegionTarget:
    """Who compiles regions: the nodes that it takes, and the bytes that the values of one body may add up to."""

    takes: Callable[[Node], bool]
    room: int = MAX_BODY_BYTES
    #: Whether to take for granted that carried values keep their sizes, and that both branches give the same.
    is_trusting: bool = False
    #: As in `PartitionCompiler`.
    half_weights: bool = False


class BodyTracer(Protocol):
    #: The trip count of each Loop that has one, by its body's counter.
    limits: dict[Value, Value]

    def new_value(self, name: str, dtype: np.dtype | None, shape: Shape | None) -> Value: ...

    def stand_in(self, outer: Value) -> Value:
        """A value with the same facts, which a body may refine without changing the outer one."""

    def known(self, value: Value | None) -> Fact:
        """The value's type and shape, or `Undecided`."""

    def walk_body(self, body: FlatGraph, inputs: Sequence[Value]) -> tuple[list[Node], list[Value]]:
        """The body's nodes and outputs."""


class Draft:
    """`outer` has the traced form of each value that the subgraphs of the `original` node capture."""

    def __init__(
        self, tracer: BodyTracer, c: Context, original: Node, outer: Mapping[Value, Value], target: RegionTarget
    ) -> None:
        self.tracer, self.context, self.original = tracer, c, original
        self.node = attrs.evolve(original, inputs=[], outputs=[], attributes={}, captures=[])
        #: The nodes for plain kernels that follow the region, with what is expected of the result of each.
        self.epilogue: list[tuple[Node, Claim]] = []
        #: What stands for each of the original's outputs.
        self.results: list[Value] = []
        self._outer, self._target = outer, target
        self._sizes: dict[Dim, None] = {}

    def complete(self, region: Choice | Repetition) -> None:
        require(len(self.results) == len(self.original.outputs))
        for result, output in zip(self.results, self.original.outputs, strict=True):
            if output is not None and result in self.node.outputs:
                result.name = output.name
        self.node.resolved = {REGION: region}
        # As the last input, the sizes inside make the region wait for their symbols, and are checked for overflow.
        sizes = [dim for dim in self._sizes if isinstance(dim, Sym)]
        self.add_input(Value("", np.dtype(np.int64), (len(sizes),), content=as_content(sizes, [len(sizes)])))

    def subgraph(self, name: str) -> FlatGraph:
        graph = self.original.attributes.get(name)
        if not isinstance(graph, FlatGraph):
            raise Undecided
        return graph

    def body(self, graph: FlatGraph, inputs: Sequence[Value], captured: dict[Value, int]) -> Body:
        """`captured` has those of the `inputs` that `capture` made."""
        require(len(inputs) + len(graph.captures) == len(graph.inputs))
        inputs = [*inputs, *(self.capture(self._outer[value], captured) for value in graph.captures)]
        nodes, outputs = self.tracer.walk_body(graph, inputs)
        made = [value for node in nodes for value in node.outputs if value is not None]
        facts = [self.tracer.known(value) for value in dict.fromkeys((*made, *outputs))]
        # An empty tensor counts too, since generated code may loop over its other axes.
        sizes = (dims.product(dims.maximum(dim, 1) for dim in x.shape) * x.dtype.itemsize for x in facts)
        require(self.context.at_most(sum(sizes), self._target.room))
        read = (value for node in nodes for value in node.inputs if value is not None)
        self._sizes.update((dim, None) for value in (*read, *made, *outputs) for dim in sizes_in(value))
        return Body(nodes, outputs, captured)

    def capture(self, outer: Value, captured: dict[Value, int]) -> Value:
        """What stands for an outer value in a body."""
        if outer.constant is not None:
            return outer
        inner = self.tracer.stand_in(outer)
        if inner.content is None:
            captured[inner] = self.add_input(outer)
        return inner

    def add_input(self, value: Value) -> int:
        self.node.inputs.append(value)
        return len(self.node.inputs) - 1

    def add_output(self, dtype: np.dtype, shape: Shape) -> Value:
        self.node.outputs.append(value := self.tracer.new_value(self.original.name, dtype, shape))
        return value

    def add_result_of(self, follower: Node, claim: Claim) -> None:
        """The next result comes from a plain kernel. It is the original's output, by whose path hints are kept."""
        require(len(self.results) < len(self.original.outputs))
        result = self.original.outputs[len(self.results)] or self.tracer.new_value("", None, None)
        follower.outputs, follower.name, follower.precedence = [result], self.node.name, self.node.precedence
        self.epilogue.append((follower, claim))
        self.results.append(result)

    def scalar(self, value: Value | None, dtype: type) -> Value:
        x = self.tracer.known(value)
        require(x.dtype == dtype and all(self.context.try_equal(dim, 1) for dim in x.shape))
        return x.value

    def alike(self, first: Value, second: Value) -> Fact:
        """The type and shape of both. Sizes that differ in form often differ in value, so a run must vouch for them."""
        a, b, c = self.tracer.known(first), self.tracer.known(second), self.context
        require(a.dtype == b.dtype and a.rank == b.rank)
        for left, right in zip(a.shape, b.shape, strict=True):
            if c.hint(c.resolve(left) - c.resolve(right)) is None and not self._target.is_trusting:
                c.wants_hints = True
                raise Undecided
            require(c.equal(left, right) and c.resolve(left) == c.resolve(right))
        return a


def require(condition: bool) -> None:
    if not condition:
        raise Undecided
