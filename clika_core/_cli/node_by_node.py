"""Checks clika against ONNX Runtime, and tells a fault from rounding errors that grow on their way through a model.

ONNX Runtime computes every node again from the very values that clika gave that node, so no error is handed on.
"""

import functools
import math
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeGuard

import attrs
import numpy as np
import onnx_ir as ir

from clika_core._cli.differences import Comparison, Difference, Fetched, Findings, fetch
from clika_core._cli.options import RuntimeOptions
from clika_core._cli.peer import run_on_peer
from clika_core._cli.values import allowed_error, error_of, ir_graph_of, random_nodes, seeded
from clika_core._frontend.files.naming import FreshNames
from clika_core._frontend.files.traversal import graphs_within, nodes_within, values_of
from clika_core._onnx_model import OnnxModel
from clika_core._types import Array

#: One node in float32 or wider has only its own rounding, so it is held to less than a whole model is.
_ONE_NODE_TOLERANCE = 1e-4
#: An error counts as rounding up to this many times one that is known to be rounding.
_MARGIN = 4


def against_peer(
    source: str, model: OnnxModel, feeds: dict[str, Any], runtime: RuntimeOptions, tolerance: float | None
) -> Findings:
    """clika optimizes the model anew for each run, so that its transforms are checked too."""
    threads = runtime.threads or 0
    theirs, _ = run_on_peer(source, feeds, threads)
    model = seeded(model)
    clika = functools.partial(fetch, model, feeds, runtime)
    comparison = Comparison(model, [], tolerance)
    names = comparison.output_names
    fused, unfused = clika(names), clika(list(dict.fromkeys([*comparison.producers, *names])))
    # The two draw different random numbers, so then only single nodes can be compared.
    peer = unfused if random_nodes(comparison.graph) else Fetched(dict(zip(names, theirs, strict=True)), {})
    outputs = comparison.between(peer, fused, names)
    if first := _first_faulty_node(comparison, feeds, unfused, threads, runtime.precision == "exact"):
        return Findings(outputs, first)

    # Every node of the unfused run is right. So its distance from the peer is rounding, and it can be the reference.
    drift = _MARGIN * max(difference.error for difference in comparison.between(peer, unfused, names))
    checked = Fetched(unfused.values, {})
    fusion = Comparison(model, [lambda names: checked, clika], tolerance, drift)
    first = fusion.first_fused_parting(fusion.between(peer, fused, names))
    return Findings(outputs, first, only_when_fused=first is not None)


def _first_faulty_node(
    comparison: Comparison, feeds: dict[str, Any], ours: Fetched, threads: int, is_exact: bool
) -> Difference | None:
    names = [name for name, node in comparison.producers.items() if _can_be_checked(node, name, ours.values)]
    if not names:
        return None
    model, operands = _cut_apart(comparison.model, ours.values, names)
    with tempfile.TemporaryDirectory() as folder:
        model.save(path := str(Path(folder) / "nodes.onnx"))

        def on_peer(given: Mapping[str, Any]) -> dict[str, Any]:
            return dict(zip(names, run_on_peer(path, given, threads, optimize=False)[0], strict=True))

        theirs = on_peer(feeds | operands)
        limits = {name: _limit(theirs[name], comparison.tolerance, is_exact) for name in names}
        suspects = [d for d in comparison.between(Fetched(theirs, {}), ours, names) if d.error > limits[d.value]]
        # A sum that cancels, or a value right at a step, magnifies the last bit. This run shows by how much.
        rng = np.random.default_rng(0)
        shaken = on_peer({name: _shaken(x, rng) for name, x in (feeds | operands).items()}) if suspects else {}
    for suspect in suspects:
        sensitivity = error_of(shaken[suspect.value], theirs[suspect.value])
        if math.isinf(sensitivity) or suspect.error > _MARGIN * sensitivity:  # A change of shape excuses nothing.
            return attrs.evolve(suspect, parts=True)
    return None


def _limit(expected: Any, tolerance: float | None, is_exact: bool) -> float:
    is_wide_float = isinstance(expected, np.ndarray) and expected.dtype.kind == "f" and expected.itemsize >= 4
    is_strict = tolerance is None and is_exact and is_wide_float
    return _ONE_NODE_TOLERANCE if is_strict else allowed_error(expected, tolerance)


def _can_be_checked(node: ir.Node, name: str, values: Mapping[str, Any]) -> bool:
    """clika keeps a float16 value in float32 between nodes, so an infinity in the fetched copy says nothing."""
    operands = [values.get(value.name or "") for inner in nodes_within(node) for value in inner.inputs if value]
    overflowed = any(_is_array(x) and x.dtype == np.float16 and np.isinf(x).any() for x in operands)
    is_readable = _is_array(values[name]) or not isinstance(values[name], np.ndarray)
    return is_readable and not overflowed and not random_nodes([node])


def _is_array(value: Any) -> TypeGuard[Array]:
    """Of one of numpy's own types, which are those that ONNX Runtime takes and gives."""
    return isinstance(value, np.ndarray) and value.dtype.type.__module__ == "numpy"


def _cut_apart(model: OnnxModel, values: Mapping[str, Any], outputs: list[str]) -> tuple[OnnxModel, dict[str, Any]]:
    """A copy in which nodes read new inputs in the place of each other's results, and the values for those inputs."""
    copy = OnnxModel.from_graph(model.compile())
    graph, operands = ir_graph_of(copy), {}
    fresh = FreshNames({value.name for inner in graphs_within(graph) for value in values_of(inner)})
    results = {value.name: value for node in graph for value in node.outputs if value.name}
    for name, result in results.items():
        # Some kernels want certain inputs to be constants.
        is_constant = (producer := result.producer()) is not None and producer.op_type == "Constant"
        if result.uses() and _is_array(array := values[name]) and not is_constant:
            dtype = ir.TensorType(ir.DataType.from_numpy(array.dtype))
            stand_in = ir.Value(name=fresh.like(name), type=dtype, shape=ir.Shape(array.shape))
            for user, position in result.uses():
                user.replace_input_with(position, stand_in)
            graph.inputs.append(stand_in)
            operands[stand_in.name or ""] = array
    graph.outputs[:] = [results[name] for name in outputs]
    return copy, operands


def _shaken(value: Any, rng: np.random.Generator) -> Any:
    """With each fraction moved to a neighbouring float. Whole numbers are often exact, and stay."""
    if not _is_array(value) or value.dtype.kind != "f":
        return value
    directions = np.where(rng.random(value.shape) < 0.5, -np.inf, np.inf).astype(value.dtype)
    return np.where(value == np.round(value), value, np.nextafter(value, directions))
