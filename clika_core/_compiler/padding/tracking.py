"""Follows the texts and their positions through a graph, and refuses one in which padding could reach a real token."""

from __future__ import annotations

import enum
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

from clika_core._compiler.padding.routes import ELEMENTWISE, FUSED_ATTENTION, RESHAPES, Fate, Route, Weighed, routes_of
from clika_core._compiler.tracing import Tracer
from clika_core._errors import ClikaError, invalid
from clika_core._ir import dims
from clika_core._ir.dims import Dim, Shape
from clika_core._ir.graph import FlatGraph
from clika_core._ir.nodes import Node, Value
from clika_core.ops._context import Context

_LOOKUPS = ("Gather", "GatherBlockQuantized")
#: A value that is masked stays so through these.
_KEEP_MASKING = ELEMENTWISE | {"Softmax", "Transpose"}


class Counts(enum.IntEnum):
    """The mask's axes."""

    TEXTS = 0
    POSITIONS = 1


class Digit(NamedTuple):
    """Where a value counts the texts or the positions: along `axis`, in steps of `stride` places."""

    axis: int
    stride: Dim
    counts: Counts


#: A value's digits, each with whether the mask has been applied along it. Attention's scores have two for positions.
Digits: TypeAlias = dict[Digit, bool]


class Tokens:
    """The values that hold something for each token, from the embeddings on.

    What is computed from the token ids before that, such as position ids, is cheap and stays as it is.
    """

    def __init__(self, graph: FlatGraph, mask_name: str) -> None:
        self.mask = _mask_of(graph, mask_name)
        self.digits: dict[Value, Digits] = {}
        #: The nodes that choose some positions, such as the first, which may be padding.
        self.pickers: set[Node] = set()
        try:
            self._traced = Tracer(Context(), {}).trace(graph, graph.input_specs).values
        except dims.TooComplex:
            raise self.refusal("its shapes are too complex to follow") from None
        self.sizes = self.shape(self.mask)
        self._from_inputs, self._from_mask = set(graph.inputs), {self.mask}
        for value in graph.inputs:
            self._seed_input(value)
        for node in graph.nodes:
            self._visit(node)
        if not self.digits:
            raise self.refusal("no embeddings have its shape")

    def facts(self, value: Value) -> Value:
        return self._traced.get(value, value)

    def shape(self, value: Value) -> Shape:
        return self.facts(value).shape or ()

    def refusal(self, reason: str) -> ClikaError:
        return invalid(f"padding_mask={self.mask.name!r} cannot be used with this model: {reason}")

    def _seed_input(self, value: Value) -> None:
        shape, dtype = self.shape(value), self.facts(value).dtype
        if value is self.mask or dtype is None or dtype.kind in "biuO" or self.sizes[0] not in shape:
            return
        texts = shape.index(self.sizes[0])
        positions = [axis for axis, size in enumerate(shape) if size == self.sizes[1] and axis != texts]
        if positions:
            self._seed(value, texts, positions[0])

    def _seed(self, value: Value, *axes: int) -> None:
        pairs = zip(axes, Counts, strict=True)
        self.digits[value] = {Digit(axis, 1, counts): False for axis, counts in pairs if self.sizes[counts] != 1}

    def _visit(self, node: Node) -> None:
        results = [value for value in node.outputs if value is not None]
        if node.operator in ("Shape", "Size") or not results:
            return
        operands = [*filter(None, node.inputs), *node.captures]
        for sources in self._from_inputs, self._from_mask:
            if not sources.isdisjoint(operands):
                sources.update(results)
        if any(value in self.digits for value in operands):
            digits = self._reshaped(node) if node.op_type in RESHAPES else self._routed(node)
            if any(digit.counts is Counts.POSITIONS for digit in digits):
                self.digits.update(dict.fromkeys(results, digits))
            if node.operator in FUSED_ATTENTION and len(results) > 1:
                raise self.refusal(f"{node} also gives its keys or its scores")
        elif node.op_type == "EmbedLayerNormalization":
            for value in filter(None, (node.outputs[0], *node.outputs[2:])):
                self._seed(value, 0, 1)
        elif node.op_type in _LOOKUPS and not node.attributes.get(f"{'gather_' * bool(node.domain)}axis"):
            table, indices = operands[:2]
            if table not in self._from_inputs and indices in self._from_inputs:
                if self.shape(indices) == self.sizes:
                    self._seed(results[0], 0, 1)
                elif self.shape(indices) == self.sizes[::-1]:
                    self._seed(results[0], 1, 0)

    def _reshaped(self, node: Node) -> Digits:
        """A digit keeps its distance in the row-major order of the elements."""
        source, result = node.inputs[0], node.outputs[0]
        assert source is not None and result is not None
        old, new, digits = self.shape(source), self.shape(result), {}
        for digit, is_masked in self.digits.get(source, {}).items():
            distance = digit.stride * dims.product(old[digit.axis + 1 :])
            if (moved := next(self._digits_at(distance, digit.counts, new), None)) is None:
                raise self.refusal(f"{node} splits the {digit.counts.name.lower()} up")
            digits[moved] = is_masked
        return digits

    def _digits_at(self, distance: Dim, counts: Counts, shape: Shape) -> Iterator[Digit]:
        for axis, size in enumerate(shape):
            stride = dims.exact_quotient(distance, dims.product(shape[axis + 1 :]))
            if stride is not None and dims.exact_quotient(size, stride * self.sizes[counts]) is not None:
                yield Digit(axis, stride, counts)

    def _routed(self, node: Node) -> Digits:
        if node.op_type.startswith("DynamicQuantize"):
            raise self.refusal(f"{node} takes its scale from all positions, the padded ones too")
        routes = routes_of(node, self.facts, self.sizes[Counts.POSITIONS])
        if routes is None:
            raise self.refusal(f"the positions cannot be followed through {node}")
        if node.operator in FUSED_ATTENTION:
            if self._from_mask.isdisjoint(node.input(index) for index in FUSED_ATTENTION[node.operator]):
                raise self.refusal(f"{node} mixes positions without the mask")
            routes = [routes[0], *[()] * (len(routes) - 1)]
        masked = set(self._masked_places(node.inputs, routes))
        digits: Digits = {}
        for value, route in zip(node.inputs, routes, strict=True):
            for digit in self.digits.get(value, {}) if value is not None and route != () else ():
                place = Fate.MIXED if route is None else route[digit.axis]
                if isinstance(place, int | Weighed):
                    axis = place if isinstance(place, int) else place.axis
                    digits[digit._replace(axis=axis)] = place in masked and node.op_type in _KEEP_MASKING
                if place is Fate.PICKED:
                    self.pickers.add(node)
                elif not isinstance(place, int):
                    self._check_mixing(node, digit, is_masked=place in masked and place is not Fate.MIXED)
        return digits

    def _masked_places(self, inputs: Sequence[Value | None], routes: Sequence[Route | None]) -> Iterator[object]:
        """Those at which an operand is masked already, or is made from the mask and varies."""
        for value, route in zip(inputs, routes, strict=True):
            if value is None or not route:
                continue
            if value in self.digits:
                yield from (route[digit.axis] for digit, is_masked in self.digits[value].items() if is_masked)
            elif value in self._from_mask:
                yield from (place for place, size in zip(route, self.shape(value), strict=True) if size != 1)

    def _check_mixing(self, node: Node, digit: Digit, *, is_masked: bool) -> None:
        if digit.counts is Counts.POSITIONS and not is_masked:
            raise self.refusal(f"{node} mixes positions without the mask")
        if digit.counts is Counts.TEXTS and not is_masked:
            raise self.refusal(f"{node} mixes the texts of a batch")


def _mask_of(graph: FlatGraph, name: str) -> Value:
    for value, spec in zip(graph.inputs, graph.input_specs, strict=True):
        if value.name == name:
            if spec.kind != "tensor" or spec.dims is None or len(spec.dims) != 2 or spec.dtype in (None, object):
                raise invalid(f"padding_mask must name numbers of the shape [texts, positions], but it is {spec}")
            return value
    inputs = ", ".join(repr(value.name) for value in graph.inputs)
    raise invalid(f"padding_mask names {name!r}, which is none of the model's inputs: {inputs}")
