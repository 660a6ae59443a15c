"""Weights as read-only numpy arrays, many of which are views of a mapped file."""

from typing import Any

import numpy as np
import onnx_ir as ir

from clika_core._frontend.files.mapping import MappedFile, file_behind
from clika_core._frontend.files.traversal import tensors_of
from clika_core._types import Array

_ARRAY_KEY = "clika.array"


def to_array(tensor: ir.TensorProtocol) -> Array:
    """The tensor's elements: the same read-only array on every call, copied only if the bytes need converting."""
    array: Array | None = tensor.meta.get(_ARRAY_KEY)
    if array is None:
        array = tensor.meta.setdefault(_ARRAY_KEY, _convert(tensor))
    return array


def check_weights_unchanged(model: ir.Model) -> None:
    """Raise FAILED_PRECONDITION if a file that holds the model's weights was truncated or rewritten in place."""
    for file in _files_of(model):
        file.check_unchanged()


def detach_weights(model: ir.Model) -> None:
    """Make the model independent of its files, which may then change."""
    for file in _files_of(model):
        file.detach()


def _files_of(model: ir.Model) -> set[MappedFile]:
    return {file for tensor in tensors_of(model) if (file := _file_of(tensor)) is not None}


def _convert(tensor: ir.TensorProtocol) -> Array:
    needs_reading = isinstance(tensor, ir.PackedTensor) or tensor.dtype == ir.DataType.BOOL
    if needs_reading and (file := _file_of(tensor)) is not None:
        file.check_unchanged()
    array = _unpack(tensor) if isinstance(tensor, ir.PackedTensor) else np.asarray(tensor.numpy())
    if tensor.dtype == ir.DataType.STRING:
        texts = [item.decode(errors="surrogateescape") if isinstance(item, bytes) else str(item) for item in array.flat]
        array = np.array(texts, object).reshape(tensor.shape.numpy())
    elif array.dtype == bool and array.view(np.uint8).max(initial=0) > 1:
        array = array.view(np.uint8).astype(bool)  # Kernels rely on true being exactly 1.
    elif not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    if array.flags.writeable:
        array = array.view()
        array.flags.writeable = False
    return array


def _unpack(tensor: ir.PackedTensor[Any]) -> Array:
    if tensor.dtype.bitwidth != 2:
        return tensor.numpy()
    # onnx_ir 1.0 would take these for 4-bit elements.
    elements = (tensor.numpy_packed()[:, None] >> np.array([0, 2, 4, 6], np.uint8)) & 3
    return elements.reshape(-1)[: tensor.size].view(tensor.dtype.numpy()).reshape(tensor.shape.numpy())


def _file_of(tensor: ir.TensorProtocol) -> MappedFile | None:
    return file_behind(tensor.raw) if isinstance(tensor, ir.Tensor | ir.PackedTensor) else None
