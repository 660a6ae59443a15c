"""Describes and compares the values that a graph takes and gives."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir

from clika_core._errors import invalid
from clika_core._frontend.files.traversal import nodes_within
from clika_core._onnx_model import OnnxModel
from clika_core._types import Array

_TOLERANCE = 1e-3
_RANDOM = {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli", "Multinomial"}


def type_of(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"{'string' if value.dtype.kind in 'OSU' else value.dtype.name}{list(value.shape)}"
    return "none" if value is None else f"{'map' if isinstance(value, dict) else 'sequence'} of {len(value)}"


def summary_of(feeds: Mapping[str, Any], most: int = 4) -> str:
    named = [f"{name}: {type_of(value)}" for name, value in feeds.items()]
    return ", ".join(named[:most]) + (f" and {len(named) - most} more" if named[most:] else "") or "none"


def to_python(value: Any) -> Any:
    if isinstance(value, dict):
        return {to_python(key): to_python(item) for key, item in value.items()}
    if isinstance(value, list):
        return [to_python(item) for item in value]
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def is_float(array: Array) -> bool:
    return "float" in array.dtype.name or array.dtype.kind == "c"


def error_of(found: Any, expected: Any) -> float:
    """The relative L2 error of floats, or the share of other elements that differ.

    It is infinite if the types, the shapes or the places of NaNs and infinities differ.
    """
    if type_of(found) != type_of(expected) or (isinstance(found, dict) and found.keys() != expected.keys()):
        return math.inf
    if isinstance(found, dict):
        return error_of(np.array([found[key] for key in expected]), np.array(list(expected.values())))
    if isinstance(found, list):
        return max(map(error_of, found, expected), default=0.0)
    if found is None or not found.size:
        return 0.0
    return _relative_error(found, expected) if is_float(expected) else float(np.mean(found != expected))


def _relative_error(found: Array, expected: Array) -> float:
    wide = np.complex128 if expected.dtype.kind == "c" else np.float64
    found, expected = found.astype(wide), expected.astype(wide)
    finite = np.isfinite(found) & np.isfinite(expected)
    if not np.array_equal(found[~finite], expected[~finite], equal_nan=True):
        return math.inf
    found, expected = found[finite], expected[finite]
    # Scaled first, so that no square overflows.
    scale = max(np.abs(found).max(initial=0), np.abs(expected).max(initial=0))
    if not scale:
        return 0.0
    distance, length = np.linalg.norm(found / scale - expected / scale), np.linalg.norm(expected / scale)
    return float(distance / length) if length else 1.0


def allowed_error(expected: Any, tolerance: float | None) -> float:
    """`tolerance` if one was asked for, else one that suits the value's type."""
    if tolerance is not None:
        return tolerance
    if isinstance(expected, np.ndarray) and is_float(expected) and expected.itemsize <= 2:
        return 8 * float(ml_dtypes.finfo(expected.dtype).eps)
    return _TOLERANCE


def seeded(model: OnnxModel) -> OnnxModel:
    """A copy whose random operators draw the same numbers in the first run of every graph made from it."""
    copy = OnnxModel.from_graph(model.compile())
    for node in random_nodes(ir_graph_of(copy)):
        if "seed" not in node.attributes:
            node.attributes.add(ir.AttrFloat32("seed", 1.0))
    return copy


def random_nodes(nodes: Iterable[ir.Node]) -> list[ir.Node]:
    return [inner for node in nodes for inner in nodes_within(node) if inner.op_type in _RANDOM and not inner.domain]


def ir_graph_of(model: OnnxModel) -> ir.Graph:
    if model.graph is None:
        raise invalid("the model has no graph")
    return model.graph.ir_graph
