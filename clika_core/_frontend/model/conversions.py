"""Turns what people write when they build a graph into onnx_ir's objects."""

import numbers
from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from clika_core._errors import invalid
from clika_core._frontend.files.external import ExternalData
from clika_core._frontend.files.fields import check_rank
from clika_core._frontend.files.tensors import read_tensor
from clika_core._types import TensorSpec

Dims = Iterable[int | str | None]
_Kind = ir.AttributeType


def to_element_type(dtype: Any) -> ir.DataType:
    """From a numpy dtype or its name, or from ONNX's number for a type."""
    try:
        if isinstance(dtype, numbers.Integral):
            return ir.DataType(int(dtype))
        dtype = np.dtype(dtype)
        return ir.DataType.STRING if dtype.kind in "OSUT" else ir.DataType.from_numpy(dtype.newbyteorder("="))
    except (TypeError, ValueError):
        raise invalid(f"{dtype!r} is not an element type of ONNX; give a numpy dtype such as np.float32") from None


def to_shape(dims: Dims, owner: str) -> ir.Shape:
    """A dynamic dimension is a name, None or a negative number."""
    sizes = list(dims) if isinstance(dims, Iterable) and not isinstance(dims, str) else None
    if sizes is None or not all(isinstance(size, numbers.Integral | str | ir.SymbolicDim | None) for size in sizes):
        raise invalid(f"the dims of {owner!r} must be a list of integers, names and None, not {dims!r}")
    check_rank(len(sizes), repr(owner))
    return ir.Shape(None if isinstance(size, int | np.integer) and size < 0 else size for size in sizes)


def declare(value: ir.Value, dtype: Any, dims: Dims | None) -> ir.Value:
    """Set a value's type and shape, where given."""
    shape = value.shape if dims is None else to_shape(dims, value.name or "")
    value.type = value.type if dtype is None else ir.TensorType(to_element_type(dtype))
    value.shape = shape
    return value


def from_spec(spec: TensorSpec) -> ir.Value:
    dims = spec.dims and [name if dim < 0 else dim for dim, name in zip(spec.dims, spec.dim_names, strict=True)]
    value = declare(ir.Value(name=spec.name), spec.dtype, dims)
    if spec.kind != "tensor":
        container = {"sequence": ir.SequenceType, "optional": ir.OptionalType}.get(spec.kind)
        if container is None or value.type is None:
            raise invalid(f"a TensorSpec can declare a tensor, or a sequence or optional with a dtype, not {spec}")
        value.type = container(value.type)
    return value


def to_tensor(data: Any) -> ir.TensorProtocol:
    """A tensor with a copy of the data. Python's floats become float32, the type that ONNX models mostly use."""
    if isinstance(data, onnx.TensorProto):
        return read_tensor(data, ExternalData(b"", None).read)
    if isinstance(data, ir.TensorProtocol):
        return data
    try:
        array = np.array(data, order="C")
    except (TypeError, ValueError) as error:
        raise invalid(f"expected an array, not this {type(data).__name__}: {error}") from None
    if array.dtype == np.float64 and not hasattr(data, "dtype"):
        array = array.astype(np.float32)
    dtype = to_element_type(array.dtype)
    if dtype != ir.DataType.STRING:
        return ir.Tensor(array.astype(dtype.numpy(), copy=False))
    if not all(isinstance(item, str | bytes) for item in array.flat):
        raise invalid(f"expected an array of numbers or strings, not {data!r:.80}")
    encoded = [item.encode(errors="surrogateescape") if isinstance(item, str) else bytes(item) for item in array.flat]
    return ir.StringTensor(np.array(encoded, object).reshape(array.shape))


def to_attribute(name: str, value: Any, kind: ir.AttributeType | None) -> ir.Attr:
    """`kind` is what the operator's schema expects, if known: then 1 serves as a float, and a dtype as its number."""
    if isinstance(value, onnx.AttributeProto):
        value = ir.serde.deserialize_attribute(value)
    if isinstance(value, ir.Attr):
        return value
    if kind is _Kind.TENSOR or (kind is None and isinstance(value, np.ndarray | onnx.TensorProto)):
        return ir.AttrTensor(name, to_tensor(value))
    if isinstance(value, np.dtype | type):
        value = to_element_type(value)
    elif isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    elif isinstance(value, list | tuple | range):
        value = [item.item() if isinstance(item, np.generic) else item for item in value]
    try:
        if _is_exact(value, kind):
            return ir.convenience.convert_attribute(name, value, kind)
    except (TypeError, ValueError):
        pass
    raise invalid(f"the attribute {name!r} must be {kind.name if kind else 'a type of ONNX'}, not {value!r:.80}")


def _is_exact(value: Any, kind: ir.AttributeType | None) -> bool:
    """onnx_ir would round 0.5 to an INT, and take a string apart into STRINGS."""
    scalars = {_Kind.INT: int, _Kind.FLOAT: numbers.Real, _Kind.STRING: str, _Kind.GRAPH: ir.Graph | onnx.GraphProto}
    lists = {_Kind.INTS: int, _Kind.FLOATS: numbers.Real, _Kind.STRINGS: str}
    if kind in lists:
        return isinstance(value, list) and all(isinstance(item, lists[kind]) for item in value)
    return kind not in scalars or isinstance(value, scalars[kind])
