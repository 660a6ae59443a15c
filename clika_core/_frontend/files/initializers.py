"""Reads a graph's initializers, overlooking the faults that leave the model's meaning plain.

Editors write a shared initializer once for each of its users, and leave behind emptied ones that nothing reads.
"""

import functools
from collections import Counter
from collections.abc import Iterator

import numpy as np
import onnx
import onnx_ir as ir

from clika_core._errors import ClikaError, Status, invalid
from clika_core._frontend.files.tensors import ExternalSource, raw_bytes, read_sparse_tensor, read_tensor
from clika_core._frontend.files.weights import to_array


def read_initializers(
    graph: onnx.GraphProto, external: ExternalSource
) -> tuple[dict[str, ir.TensorProtocol], list[onnx.NodeProto]]:
    """The initializers by name, and the nodes. A Constant node that repeats a name counts as an initializer."""
    repeated, nodes = _split_off_repeated_constants(graph)
    stored: list[tuple[str, onnx.TensorProto | onnx.SparseTensorProto]] = [
        *((dense.name, dense) for dense in graph.initializer),
        *((sparse.values.name, sparse) for sparse in graph.sparse_initializer),
        *((node.output[0], node.attribute[0].t) for node in repeated),
    ]
    used = functools.cache(lambda: set(_names_used(graph)) - {""})
    tensors: dict[str, ir.TensorProtocol] = {}
    for name, proto in stored:
        try:
            if isinstance(proto, onnx.TensorProto):
                tensor = read_tensor(proto, external)
            else:
                tensor = read_sparse_tensor(proto, external)
        except ClikaError as error:
            if name in used() or not _lacks_its_data(proto, error):
                raise
            continue
        if name and not _are_equal(tensors.setdefault(name, tensor), tensor) and name in used():
            raise invalid(f"the initializer {name!r} is defined twice, with different contents")
    return tensors, nodes


def _split_off_repeated_constants(graph: onnx.GraphProto) -> tuple[list[onnx.NodeProto], list[onnx.NodeProto]]:
    nodes = list(graph.node)
    constants = {index: node.output[0] for index, node in enumerate(nodes) if _is_tensor_constant(node)}
    counts = Counter([*constants.values(), *(item.name for item in (*graph.input, *graph.initializer))])
    repeated = {index: nodes[index] for index, name in constants.items() if counts[name] > 1}
    return list(repeated.values()), [node for index, node in enumerate(nodes) if index not in repeated]


def _is_tensor_constant(node: onnx.NodeProto) -> bool:
    if node.op_type != "Constant" or node.domain not in ("", "ai.onnx"):
        return False
    return len(node.output) == len(node.attribute) == 1 and node.attribute[0].HasField("t")


def _names_used(graph: onnx.GraphProto) -> Iterator[str]:
    yield from (port.name for port in (*graph.input, *graph.output))
    for node in graph.node:
        yield from node.input
        for attribute in node.attribute:
            for inner in (attribute.g, *attribute.graphs):
                yield from _names_used(inner)


def _lacks_its_data(proto: onnx.TensorProto | onnx.SparseTensorProto, error: ClikaError) -> bool:
    """Whether the data was taken away. Damaged data, or a location outside the model's folder, is never overlooked."""
    if error.code is Status.NOT_FOUND:
        return True
    fields = {field.name for field, _ in proto.ListFields()}
    return fields == {"name", "data_type", "dims"} and error.code is Status.INVALID_ARGUMENT and min(proto.dims) > 0


def _are_equal(first: ir.TensorProtocol, second: ir.TensorProtocol) -> bool:
    """Numbers are compared by their bits, so that NaN equals itself and -0 does not equal 0."""
    if first is second:
        return True
    contents = to_array if first.dtype == ir.DataType.STRING else raw_bytes
    same_kind = (first.dtype, first.shape) == (second.dtype, second.shape)
    return same_kind and np.array_equal(contents(first), contents(second))
