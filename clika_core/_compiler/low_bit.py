"""Joins a product with the dequantization of its 4-bit weights, which would otherwise expand them whole in each run."""

import numpy as np

from clika_core._frontend.files.mapping import check_unchanged
from clika_core._ir.graph import FlatGraph, graphs_by_path
from clika_core._ir.nodes import Node, Value
from clika_core._types import Array

# The block into which weights with one scale for a whole column are cut.
_BLOCK = 32


def join_low_bit_products(graph: FlatGraph) -> None:
    """Turn each MatMul by a dequantized int4 or uint4 constant into a MatMulNBits, in place."""
    for _, body in list(graphs_by_path(graph)):
        sources = {node.outputs[0]: node for node in body.nodes if node.op_type == "DequantizeLinear" and node.outputs}
        joined = set()
        for node in body.nodes:
            source = sources.get(node.input(1)) if node.operator == "MatMul" and len(node.inputs) == 2 else None
            if source is not None and _join(node, source):
                joined.add(source)
        used = {*body.outputs, *(value for node in body.nodes for value in (*node.inputs, *node.captures))}
        body.nodes = [node for node in body.nodes if node not in joined or node.outputs[0] in used]


def _join(product: Node, source: Node) -> bool:
    arrays = [value.constant for value in source.inputs if value is not None and value.constant is not None]
    if (
        len(arrays) != len(source.inputs)
        or len(arrays) not in (2, 3)
        or source.attributes.keys() - {"axis", "block_size"}
    ):
        return False
    weights, *parameters = arrays
    if weights.ndim != 2 or not weights.size or weights.dtype.name not in ("int4", "uint4"):
        return False
    if source.domain not in ("", "com.microsoft") or any(zero.dtype != weights.dtype for zero in parameters[1:]):
        return False
    (depth, columns), axis = weights.shape, source.attributes.get("axis", 1)
    if block := source.attributes.get("block_size", 0):
        if not (isinstance(block, int) and block >= 16 and block.bit_count() == 1 and axis in (0, -2)):
            return False
        shapes: list[tuple[int, ...]] = [(-(-depth // block), columns)]
    else:
        block, shapes = _BLOCK, [(), (1,), *([(columns,)] if axis in (1, -1) else [])]
    if any(parameter.shape not in shapes for parameter in parameters):
        return False

    for array in arrays:
        check_unchanged(array)
    blocks = -(-depth // block)
    scales = np.broadcast_to(parameters[0], (blocks, columns))
    zeros = np.broadcast_to(parameters[1] if parameters[1:] else np.zeros((), weights.dtype), scales.shape)
    packed = _packed_columns(weights, blocks * block).reshape(columns, blocks, block // 2)
    packed_zeros = _packed_columns(zeros, blocks + blocks % 2)
    is_symmetric = (_levels(zeros) == 8).all()
    operands = packed, np.ascontiguousarray(scales.T), *([] if is_symmetric else [packed_zeros])
    product.op_type, product.domain = "MatMulNBits", "com.microsoft"
    product.inputs[1:] = [Value.of(array, f"{source.name}/{index}") for index, array in enumerate(operands)]
    product.attributes = {"K": depth, "N": columns, "block_size": block}
    return True


def _levels(x: Array) -> Array:
    """Counted from the least value of the type."""
    return (x.astype(np.int8) + (8 if x.dtype.name == "int4" else 0)).view(np.uint8)


def _packed_columns(x: Array, length: int) -> Array:
    """Each column, padded to `length` levels, as a row with two levels in a byte."""
    levels = np.pad(_levels(x), [(0, length - len(x)), (0, 0)])
    return np.ascontiguousarray((levels[::2] | levels[1::2] << 4).T)
