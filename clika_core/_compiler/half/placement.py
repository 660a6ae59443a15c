"""Fits the float32 form of a half-precision graph to what the device's kernels take."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import attrs
import numpy as np

from clika_core._compiler.assignment import Assigner
from clika_core._compiler.half.declared import FLOAT, half_of, has_halves
from clika_core._compiler.half.widening import CONVERT, widen
from clika_core._compiler.half_weights import is_large, weights_behind
from clika_core._compiler.tracing import READ, Trace, Tracer
from clika_core._errors import ClikaError
from clika_core._ir.dims import TooComplex
from clika_core._ir.graph import FlatGraph, nodes_in_bodies, subgraphs
from clika_core._ir.nodes import Node, Value
from clika_core._plugins.kernels import Kernel
from clika_core.ops._context import Context

_FLOAT32 = np.dtype(np.float32)


def in_float32(graph: FlatGraph, assigner: Assigner) -> FlatGraph:
    """The graph to plan from. Widening never takes a node off a device that computes it in half precision."""
    if not has_halves(graph):
        return graph
    if assigner.device == assigner.host:
        return widen(graph)

    def takes(node: Node) -> bool:
        assignment = assigner.assign(node)
        return assignment.worker is not None and assignment.device == assigner.device

    nodes = _traced(graph, assigner)
    halves = {half for node in nodes for x in (*node.inputs, *node.outputs) if x and (half := half_of(x.dtype))}
    casts = all(takes(_cast(h.dtype, _FLOAT32, FLOAT)) and takes(_cast(_FLOAT32, h.dtype, h.code)) for h in halves)
    rounds_once = len(nodes) == 1 and takes(nodes[0])
    if not casts and (rounds_once or not assigner.falls_back):
        return graph
    wide = widen(graph, _only_in_half(nodes, takes, casts))
    needs_host = any(node.operator == f"clika.{CONVERT}" for node in (*wide.nodes, *nodes_in_bodies(wide)))
    return graph if needs_host and not assigner.falls_back else wide


def read_weights_as_stored(trace: Trace, assigner: Assigner) -> None:
    """Hand each large weight itself, in place of its Cast, to a worker that widens as it reads."""
    weights = weights_behind(trace.nodes)
    for node in trace.nodes if weights else ():
        if not any(value in weights for value in node.inputs):
            continue
        inputs = [weights.get(value, value) for value in node.inputs]
        worker = assigner.assign(attrs.evolve(node, inputs=inputs)).worker
        if isinstance(worker, Kernel):
            node.inputs = [inputs[i] if i in worker.half_weights else value for i, value in enumerate(node.inputs)]
        elif worker is not None and worker.half_weights:
            node.inputs = inputs


def _traced(graph: FlatGraph, assigner: Assigner) -> list[Node]:
    """The nodes with their declared types. An invalid graph has none: planning reports it."""
    try:
        nodes = Tracer(Context(), {}, assigner.expansion).trace(graph, graph.input_specs).nodes
    except (ClikaError, TooComplex):
        return []
    return [node for node in nodes if node.operator != f"clika.{READ}"]


def _only_in_half(nodes: Sequence[Node], takes: Callable[[Node], bool], casts: bool) -> set[int]:
    """The indices of the nodes that the device would lose in float32, or whose weights it could not widen."""

    def as_float32(value: Value | None) -> Value | None:
        if value is None or not half_of(value.dtype):
            return value
        blank = None if value.constant is None else np.broadcast_to(np.float32(0), value.constant.shape)
        return attrs.evolve(value, dtype=_FLOAT32, constant=blank)

    def is_lost(node: Node) -> bool:
        weights = (value.constant for value in node.inputs if value is not None and half_of(value.dtype))
        if not casts and any(array is not None and is_large(array) for array in weights):
            return True
        inputs, outputs = [*map(as_float32, node.inputs)], [*map(as_float32, node.outputs)]
        return not takes(attrs.evolve(node, inputs=inputs, outputs=outputs))

    computing = (node for node in nodes if node.operator not in ("Cast", "CastLike") and not subgraphs(node))
    return {node.index for node in computing if takes(node) and is_lost(node)}


def _cast(source: np.dtype, target: np.dtype, code: int) -> Node:
    return Node(
        "Cast", [Value("x", source, (2,))], [Value("y", target, (2,))], {"to": code}, resolved={"dtype": target}
    )
