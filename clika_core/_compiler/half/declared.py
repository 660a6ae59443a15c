"""Finds which values a model declares as half precision. It needs no shapes, so it reaches every subgraph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import onnx_ir as ir

from clika_core._compiler.schemas import schema_of
from clika_core._ir.graph import FlatGraph, nodes_in_bodies
from clika_core._ir.loops.tensor import is_half
from clika_core._ir.nodes import Node

FLOAT = int(ir.DataType.FLOAT)
HALF_TYPES = {int(ir.DataType.FLOAT16): np.dtype(np.float16), int(ir.DataType.BFLOAT16): np.dtype(ml_dtypes.bfloat16)}
#: The attributes that name the type of a result.
RESULT_TYPES = ("to", "dtype", "output_dtype", "output_datatype")
#: The attributes that name a type for an operator to work in.
WORKING_TYPES = ("stash_type", "softmax_precision")


class Half(NamedTuple):
    """The declared type of a value."""

    dtype: np.dtype
    #: False for a sequence or an optional, and for a result that is only likely to have the type.
    is_tensor: bool = True

    @property
    def code(self) -> int:
        return int(ir.DataType.from_numpy(self.dtype))


def half_of(dtype: np.dtype | None, kind: str = "tensor") -> Half | None:
    return Half(dtype, kind == "tensor") if dtype is not None and is_half(dtype) else None


def has_halves(graph: FlatGraph) -> bool:
    """Whether an input, a constant or an attribute brings in half precision."""
    return any(half_of(spec.dtype) for spec in graph.input_specs) or any(
        _named_type(node) or any(value is not None and half_of(value.dtype) for value in node.inputs)
        for node in (*graph.nodes, *nodes_in_bodies(graph))
    )


def result_types(node: Node, inputs: Sequence[Half | None]) -> list[Half | None]:
    """The declared type of each output, from those of the inputs. The node has no subgraph."""
    is_named = any(node.attributes.get(name) for name in RESULT_TYPES)
    likely = _named_type(node) or (None if is_named else next(filter(None, inputs), None))
    schema = schema_of(node.op_type, node.domain) if likely or any(inputs) else None
    if schema is None or not schema.outputs:
        return [_of_contributed(node, position, likely) for position in range(len(node.outputs))]

    given: dict[str, Half | None] = {}
    for position, half in enumerate(inputs if schema.inputs else ()):
        if node.inputs[position] is not None:
            given.setdefault(_formal(schema.inputs, position).type_str, half)
    if node.op_type == "LayerNormalization":  # Its statistics have the type that it works in.
        likely = _of_code(node.attributes.get("stash_type"))

    def type_of(formal: Any) -> Half | None:
        if formal.type_str in given:
            return given[formal.type_str]
        allowed = [name for name in formal.types if "float16" in name]
        is_tensor = all(name.startswith("tensor") for name in allowed)
        return Half(likely.dtype, is_tensor) if likely and allowed else None

    return [type_of(_formal(schema.outputs, position)) for position in range(len(node.outputs))]


def _of_contributed(node: Node, position: int, floats: Half | None) -> Half | None:
    """ONNX Runtime's operators give a result the type of their floats, unless it holds integers or is float32."""
    has_statistics = node.op_type.endswith("SimplifiedLayerNormalization") or node.op_type == "SkipLayerNormalization"
    keeps_float32 = has_statistics or node.op_type in ("GatedDeltaNet", "MoEGroupRouter")
    if floats is None or node.op_type == "QuantizeLinear" or (keeps_float32 and position in (1, 2)):
        return None
    return Half(floats.dtype, is_tensor=position == 0)


def _named_type(node: Node) -> Half | None:
    for name, value in node.attributes.items():
        if name in RESULT_TYPES or (name == "stash_type" and node.op_type == "LayerNormalization"):
            half = _of_code(value)
        else:
            half = half_of(value.dtype) if isinstance(value, np.ndarray) else None
        if half:
            return half
    return None


def _of_code(code: object) -> Half | None:
    return half_of(HALF_TYPES.get(code)) if isinstance(code, int) else None


def _formal(parameters: Sequence[Any], position: int) -> Any:
    """The last one may stand for any number."""
    return parameters[min(position, len(parameters) - 1)]
