"""Questions that several transforms ask about nodes and values."""

import math
from collections.abc import Hashable

import numpy as np
import onnx_ir as ir

from clika_core.backend import Array
from clika_core.transform import constant_of

#: Larger constants are weights, which are never read just to be compared.
SMALL_BYTES = 4096

#: Two runs of these differ. Dropout is among them because a run may switch on its training mode.
RANDOM = frozenset(
    {"Bernoulli", "Dropout", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
)
CONTROL_FLOW = frozenset({"If", "Loop", "Scan", "SequenceMap"})
#: These change the shape and keep the elements in order.
RESHAPES = frozenset({"Flatten", "Reshape", "Squeeze", "Unsqueeze"})
#: A run keeps results of these types in float32, until a Cast or an output of the graph rounds them.
HALF_TYPES = frozenset({"float16", "bfloat16"})


def is_pure(node: ir.Node) -> bool:
    """Whether a node's inputs and attributes are known to determine its outputs."""
    return not node.domain and node.op_type not in RANDOM and node.op_type not in CONTROL_FLOW


def input_at(node: ir.Node, index: int) -> ir.Value | None:
    """An optional input."""
    return node.inputs[index] if index < len(node.inputs) else None


def producer_of(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    """The node that computes a value, if it is one of these ai.onnx operators."""
    node = None if value is None else value.producer()
    return node if node is not None and node.op_type in op_types and not node.domain else None


def is_used(value: ir.Value) -> bool:
    return value.is_graph_output() or bool(value.uses())


def only_user(value: ir.Value) -> ir.Node | None:
    """The node that reads a value, if it does so once, in the value's own graph, and nothing else sees the value."""
    uses = value.uses()
    if len(uses) != 1 or value.is_graph_output():
        return None
    ((user, _),) = uses
    return user if user.graph is value.graph else None


def integers(node: ir.Node, attribute: str, index: int, default: list[int] | None = None) -> list[int] | None:
    """A list that is an attribute in old opsets and an input in new ones; None if it is known only at run time."""
    if (value := input_at(node, index)) is None:
        return list(node.attributes[attribute].as_ints()) if attribute in node.attributes else default
    array = constant_of(value)
    return None if array is None or array.ndim != 1 or array.dtype.kind != "i" else array.tolist()


def int64s(values: list[int]) -> Array:
    return np.array(values, np.int64)


def fingerprint(tensor: ir.TensorProtocol) -> Hashable:
    """Equal only for tensors of the same type, shape and bits."""
    dtype, dims = tensor.dtype, tensor.shape.numpy()
    if dtype == ir.DataType.STRING or math.prod(dims) * dtype.bitwidth > 8 * SMALL_BYTES:
        return id(tensor)
    return dtype, dims, tensor.tobytes()
