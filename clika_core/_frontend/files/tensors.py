"""TensorProto to onnx_ir tensor and back. Sizes are checked before a byte is read."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import onnx
import onnx_ir as ir

from clika_core import _limits
from clika_core._errors import invalid
from clika_core._frontend.files.fields import check_rank, read_element_type, read_metadata, text, write_notes
from clika_core._frontend.files.mapping import drop_pages
from clika_core._frontend.files.traversal import over_limit
from clika_core._frontend.files.weights import to_array
from clika_core._types import Array

# Finds the data of an external tensor, given its size in bytes: either those bytes, or the finished array.
ExternalSource = Callable[[onnx.TensorProto, int], Array]
# Offered each tensor before it is embedded. It returns the external-data entries if it stores the tensor elsewhere.
ExternalSink = Callable[[ir.TensorProtocol], dict[str, str] | None]

# onnx_ir renames a tensor along with a value that holds it, and the copies of a model share their tensors.
_NAME_IN_FILE = "clika.name"
# A few bytes of a file can ask for a sparse tensor of any size.
_MAX_DENSIFIED_BYTES = 1 << 31
_STORAGE_TYPES = {
    "float_data": "<f4",
    "double_data": "<f8",
    "int32_data": "<i4",
    "int64_data": "<i8",
    "uint64_data": "<u8",
}


def read_tensor(proto: onnx.TensorProto, external: ExternalSource) -> ir.TensorProtocol:
    owner = f"tensor {text(proto.name)!r}"
    dtype, dims = read_element_type(proto.data_type, owner), tuple(proto.dims[:])
    if dtype == ir.DataType.UNDEFINED:
        raise invalid(f"{owner} has no element type")
    _check_dims(dims, dtype, owner, _limits.MAX_TENSOR_BYTES)
    tensor: ir.TensorProtocol
    if dtype == ir.DataType.STRING:
        if len(proto.string_data) != (count := math.prod(dims)):
            raise invalid(f"{owner} of shape {list(dims)} needs {count} strings, not {len(proto.string_data)}")
        tensor = ir.StringTensor(np.array(list(proto.string_data), object).reshape(dims))
    else:
        tensor = _read_numbers(proto, dtype, dims, external, owner)
    tensor.name, tensor.doc_string = text(proto.name) or None, text(proto.doc_string) or None
    tensor.meta[_NAME_IN_FILE] = tensor.name
    if metadata := read_metadata(proto.metadata_props):
        tensor.metadata_props.update(metadata)
    return tensor


def _check_dims(dims: Sequence[int], dtype: ir.DataType, owner: str, limit: int) -> None:
    check_rank(len(dims), owner)
    if min(dims, default=0) < 0:
        raise invalid(f"{owner} has a negative dimension in its shape {list(dims)}")
    # Zeros are left out, because numpy refuses even an empty array whose other extents overflow.
    size = math.prod(filter(None, dims)) * dtype.numpy().itemsize
    if size > limit:
        raise over_limit(f"the size in bytes of {owner}, of shape {list(dims)},", size, limit)


def _read_numbers(
    proto: onnx.TensorProto, dtype: ir.DataType, dims: tuple[int, ...], external: ExternalSource, owner: str
) -> ir.TensorProtocol:
    count = math.prod(dims)
    size = -(-count * dtype.bitwidth // 8)
    if proto.data_location == proto.EXTERNAL:
        data = external(proto, size)
    elif proto.HasField("raw_data"):
        data = np.frombuffer(proto.raw_data, np.uint8)
    else:
        data = _typed_data(proto, dtype)
    if dtype.bitwidth == 6:
        _check_spare_bits(data, count, owner)
    if data.dtype == dtype.numpy() and data.size == count:
        return ir.Tensor(data if data.shape == dims else data.reshape(dims), dtype)
    if data.nbytes != size:
        found = f"needs {size:,} bytes, but its data has {data.nbytes:,}"
        raise invalid(f"{owner} of type {dtype.numpy()} and shape {list(dims)} {found}")
    if dtype.bitwidth < 8:
        return ir.PackedTensor(data, dtype, shape=ir.Shape(dims))
    return ir.Tensor(data.view(dtype.numpy()).reshape(dims), dtype)


def _check_spare_bits(data: Array, count: int, owner: str) -> None:
    """ONNX requires zeros above the last element in a byte of a 6-bit tensor."""
    spare = data[-1:] >> (count * 6 % 8 or 8) if data.dtype == np.uint8 else data.view(np.uint8) >> 6
    if spare.any():
        raise invalid(f"{owner} has bits set outside its 6-bit elements")


def _typed_data(proto: onnx.TensorProto, dtype: ir.DataType) -> Array:
    """The bytes of a tensor that is stored as a list of numbers, each of which holds a narrower type's bits."""
    field = onnx.helper.tensor_dtype_to_field(dtype)
    numbers = np.array(getattr(proto, field), _STORAGE_TYPES[field])
    if (width := dtype.numpy().itemsize) < numbers.itemsize:
        numbers = numbers.astype(f"<u{width}")
    # 6-bit types come one to a number; 2-bit and 4-bit types come packed, as in raw data.
    return numbers.view(dtype.numpy() if dtype.bitwidth == 6 else np.uint8)


def read_sparse_tensor(proto: onnx.SparseTensorProto, external: ExternalSource) -> ir.TensorProtocol:
    """The dense form of a sparse tensor."""
    stored, dims = read_tensor(proto.values, external), tuple(proto.dims)
    owner = f"sparse tensor {stored.name or ''!r}"
    _check_dims(dims, stored.dtype, owner, _MAX_DENSIFIED_BYTES)
    values = to_array(stored)
    dense = np.full(dims, "", object) if values.dtype == object else np.zeros(dims, values.dtype)
    if values.size:
        indices = to_array(read_tensor(proto.indices, external))
        shapes = [(values.size,), (values.size, len(dims))]
        if values.ndim != 1 or indices.dtype.kind != "i" or indices.shape not in shapes:
            found = f"values of shape {list(values.shape)} and {indices.dtype} indices of shape {list(indices.shape)}"
            raise invalid(f"{owner} needs N values and integer indices of shape [N] or [N, {len(dims)}], not {found}")
        if ((indices < 0) | (indices >= (dense.size if indices.ndim == 1 else dims))).any():
            raise invalid(f"{owner} has an index outside its shape {list(dims)}")
        steps = np.array(dense.strides, np.int64) // dense.itemsize
        dense.reshape(-1)[indices if indices.ndim == 1 else indices @ steps] = values
    return ir.Tensor(dense, stored.dtype, name=stored.name)


def write_tensor(proto: onnx.TensorProto, tensor: ir.TensorProtocol, name: str | None, external: ExternalSink) -> None:
    if name := name or tensor.meta.get(_NAME_IN_FILE):
        proto.name = name
    proto.data_type = tensor.dtype
    proto.dims.extend(tensor.shape.numpy())
    write_notes(proto, tensor)
    if tensor.dtype == ir.DataType.STRING:
        proto.string_data.extend(item.encode(errors="surrogateescape") for item in to_array(tensor).flat)
    elif (entries := external(tensor)) is None:
        content = raw_bytes(tensor)
        proto.raw_data = content.tobytes()
        drop_pages(content)
    else:
        proto.data_location = proto.EXTERNAL
        for key, value in entries.items():
            proto.external_data.add(key=key, value=value)


def raw_bytes(tensor: ir.TensorProtocol) -> Array:
    """The bytes of a numeric tensor as ONNX stores them, with no copy if it already lies that way."""
    if tensor.dtype.bitwidth < 8:
        return np.frombuffer(tensor.tobytes(), np.uint8)
    return np.ascontiguousarray(to_array(tensor)).reshape(-1).view(np.uint8)
