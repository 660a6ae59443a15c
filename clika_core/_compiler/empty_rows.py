"""Tells each Loop and Scan the types and shapes of its rows, which it cannot see for itself when it takes no trip.

The node gets two attributes. `row_shapes` has a type and a shape for each scan output, or None. `row_symbols` has, for
each of as many new last inputs, the symbols in those shapes that the input's elements give values to.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence

import attrs
import numpy as np

from clika_core._compiler.regions.draft import RegionTarget
from clika_core._compiler.tracing import Trace, Tracer
from clika_core._errors import ClikaError
from clika_core._ir import dims
from clika_core._ir.dims import Dim, Shape, Sym
from clika_core._ir.graph import FlatGraph, nodes_in_bodies, subgraphs
from clika_core._ir.nodes import Node, Value
from clika_core._types import TensorSpec
from clika_core.ops._context import Context

_ANY_BODY = RegionTarget(lambda node: True, room=1 << 62, is_trusting=True)


@attrs.frozen
class _Source:
    """The outer value behind an input of a body. A Scan takes `axis` away from it."""

    value: Value | None
    spec: TensorSpec
    axis: int | None = None


def describe_rows(graph: FlatGraph, specs: Sequence[TensorSpec], understands: Callable[[Node], bool]) -> None:
    """Add the attributes, at any depth, to the nodes whose kernel `understands` them."""
    if not any(_row_specs(node) for node in (*graph.nodes, *nodes_in_bodies(graph))):
        return
    trace, nodes = _traced(graph, specs, Context()), []
    for node in graph.nodes:
        for body in subgraphs(node).values():
            sources = _sources(node, body, trace.values if trace else {})
            if _row_specs(node) and understands(node):
                nodes += _describe(node, body, sources)
            describe_rows(body, [source.spec for source in sources], understands)
        nodes.append(node)
    graph.nodes = nodes


def _row_specs(node: Node) -> list[TensorSpec]:
    """What the body of a Loop or Scan declares for its scan outputs."""
    body, scanned = subgraphs(node).get("body"), node.attributes.get("num_scan_inputs", 1)
    if body is None or node.operator not in ("Loop", "Scan") or not isinstance(scanned, int):
        return []
    # A Loop's body has one input, the counter, that is not also an output.
    return body.output_specs[max(len(body.input_specs) - scanned, 0) :]


def _sources(node: Node, body: FlatGraph, facts: Mapping[Value, Value]) -> list[_Source]:
    def spec_of(value: Value | None, declared: TensorSpec) -> TensorSpec:
        known = value and facts.get(value, value)
        if known is None or known.dtype is None or known.shape is None:
            return TensorSpec("", declared.dtype, declared.dims, kind=declared.kind)
        return TensorSpec("", known.dtype, [dim if isinstance(dim, int) else -1 for dim in known.shape])

    declared, own = body.input_specs, list[_Source]()
    count = len(declared) - node.attributes["num_scan_inputs"] if _is_plain_scan(node, body) else len(declared)
    for position, spec in enumerate(declared):
        value = node.input(position) if node.operator == "Loop" or count < len(declared) else None
        found = spec_of(value, spec)
        if node.operator == "Loop" and position < 2:
            own.append(_Source(None, TensorSpec("", (np.int64, bool)[position], (1,) * len(spec.dims or ()))))
        elif position < count:
            own.append(_Source(value, _as_carried(found, spec)))
        elif value is None or facts.get(value, value).shape is None or not found.dims:
            own.append(_Source(None, spec_of(None, spec)))
        else:
            axis = (node.attributes.get("scan_input_axes") or [0] * len(declared))[position - count] % len(found.dims)
            own.append(_Source(value, TensorSpec("", found.dtype, found.dims[:axis] + found.dims[axis + 1 :]), axis))
    return own + [_Source(value, spec_of(value, TensorSpec("", None, None))) for value in body.captures]


def _is_plain_scan(node: Node, body: FlatGraph) -> bool:
    count, axes = node.attributes.get("num_scan_inputs"), node.attributes.get("scan_input_axes", ())
    is_valid = isinstance(count, int) and 0 < count <= len(body.input_specs) == len(node.inputs)
    has_axes = isinstance(axes, tuple) and len(axes) in (0, count) and all(isinstance(axis, int) for axis in axes)
    return node.operator == "Scan" and is_valid and has_axes


def _as_carried(first: TensorSpec, declared: TensorSpec) -> TensorSpec:
    """Later trips may see other sizes than the first, unless the body declares them."""
    if first.dims is None:
        return first
    promised = declared.dims if declared.dims and len(declared.dims) == len(first.dims) else (-1,) * len(first.dims)
    sizes = [size if size == other else -1 for size, other in zip(first.dims, promised, strict=True)]
    return TensorSpec("", first.dtype, sizes, kind=first.kind)


def _describe(node: Node, body: FlatGraph, sources: Sequence[_Source]) -> list[Node]:
    """Give the node its attributes and inputs. Returns the Shape nodes that must run before it."""
    declared, specs = _row_specs(node), [source.spec for source in sources]
    trace = _traced(body, specs, _ExactBroadcasts())
    if trace is None or any(row.shape is None for row in trace.outputs[-len(declared) :]):
        trace = _traced(body, specs, Context())
    if trace is None:
        return []
    vectors = _symbol_vectors(trace, sources)
    available = {name for *_, names in vectors for name in names}
    rows = [_row(*pair, available) for pair in zip(trace.outputs[-len(declared) :], declared, strict=True)]
    needed = {name for row in rows if row for dim in row[1] for name in dims.symbols_of(dim)}
    vectors = [vector for vector in vectors if needed.intersection(vector[2])]

    node.inputs += [None] * (2 - len(node.inputs)) if vectors and node.operator == "Loop" else []
    shapes = []
    for value, is_shape, _ in vectors:
        if is_shape:
            shapes.append(Node("Shape", [value], [Value(value.name)], name=node.name, precedence=node.precedence))
        node.inputs.append(shapes[-1].outputs[0] if is_shape else value)
    node.attributes |= {"row_shapes": tuple(rows), "row_symbols": tuple(names for *_, names in vectors)}
    return shapes


def _symbol_vectors(trace: Trace, sources: Sequence[_Source]) -> list[tuple[Value, bool, tuple[str, ...]]]:
    """Outer values, each with whether its shape or its elements give values to symbols, and the names of those."""
    source_of, vectors = dict(zip(trace.inputs, sources, strict=True)), []
    for probe in (probe for probes in trace.stages.values() for probe in probes):
        source = source_of.get(probe.value)
        if source is None or source.value is None:
            continue
        if probe.elements is None:
            cut = len(probe.sizes) if source.axis is None else source.axis
            vectors.append((source.value, True, (*probe.sizes[:cut], "", *probe.sizes[cut:])))
        elif source.axis is None:
            vectors.append((source.value, False, probe.elements))
    return vectors


def _row(row: Value, declared: TensorSpec, available: set[str]) -> tuple[np.dtype, Shape] | None:
    """Where a size depends on data, the declared one stands in, or else 0."""
    fallback = tuple(max(size, 0) for size in declared.dims or ())
    if row.dtype is None:
        return None
    if row.shape is None:
        return row.dtype, fallback
    pairs = zip(row.shape, fallback if len(fallback) == len(row.shape) else (0,) * len(row.shape), strict=True)
    return row.dtype, tuple(dim if dims.symbols_of(dim) <= available else other for dim, other in pairs)


def _traced(graph: FlatGraph, specs: Sequence[TensorSpec], context: Context) -> Trace | None:
    """Under the usual assumptions, whose guards nobody checks: all that rests on them is the shape of empty tensors."""
    try:
        return Tracer(context, {}, regions=_ANY_BODY).trace(graph, specs)
    except (ClikaError, dims.TooComplex):
        return None


class _ExactBroadcasts(Context):
    """Does not assume that two sizes that broadcast are equal, since one of them may be 1."""

    def __init__(self) -> None:
        super().__init__()
        self._joined: dict[Dim, set[Dim]] = {}

    def _broadcast(self, a: Dim, b: Dim) -> Dim | None:
        if not isinstance(a, Sym) or not isinstance(b, Sym):
            return b if a == 1 or (isinstance(a, Sym) and b != 1) else a
        parts = self._joined.get(a, {a}) | self._joined.get(b, {b})
        ordered = sorted(parts, key=str)
        joined = functools.reduce(dims.maximum, ordered) * functools.reduce(dims.minimum, [1, *ordered])
        self._joined[joined] = parts
        return a if len(parts) == 1 else joined
