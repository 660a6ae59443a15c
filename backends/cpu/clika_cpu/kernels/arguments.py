"""Checked readers of the axes, indices, shapes and choices that a model hands to a kernel."""

import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np

from clika_core import ClikaError, Status
from clika_core.backend import MAX_RANK, MAX_TENSOR_BYTES, Array, invalid


def checked_axis(axis: int, rank: int) -> int:
    """`axis`, counted from the front."""
    if not -rank <= axis < rank:
        raise invalid(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def checked_axes(axes: Iterable[int], rank: int) -> tuple[int, ...]:
    """Distinct axes, counted from the front."""
    counted = tuple(checked_axis(axis, rank) for axis in axes)
    if len(set(counted)) < len(counted):
        raise invalid(f"axes must be distinct, found {list(counted)}")
    return counted


def checked_indices(indices: Array, size: int) -> Array:
    """Indices into an axis of `size` elements, counted from the front."""
    if indices.dtype.kind not in "iu":
        raise invalid(f"indices must be integers, found {indices.dtype}")
    least, most = (int(indices.min()), int(indices.max())) if indices.size else (0, -1)
    if least < -size or most >= size:
        raise invalid(f"index {least if least < -size else most} is out of range for an axis of size {size}")
    indices = indices.astype(np.intp, copy=False)
    return np.where(indices < 0, indices + size, indices) if least < 0 else indices


def checked_shape(shape: Sequence[int], dtype: np.dtype) -> tuple[int, ...]:
    """The shape of a tensor that is about to be made."""
    if len(shape) > MAX_RANK or any(size < 0 for size in shape):
        raise invalid(f"a shape has at most {MAX_RANK} sizes and none is negative, found {list(shape)}")
    if math.prod(shape) * dtype.itemsize > MAX_TENSOR_BYTES:
        message = f"a {dtype} tensor of shape {list(shape)} exceeds the limit of {MAX_TENSOR_BYTES} bytes"
        raise ClikaError(Status.RESOURCE_EXHAUSTED, message)
    return tuple(shape)


def integers(name: str, array: Array) -> list[int]:
    """The elements of an input that lists sizes, axes or bounds."""
    if array.ndim > 1 or array.dtype.kind not in "iu":
        raise invalid(f"{name} must be a list of integers, found {array.dtype}{list(array.shape)}")
    return array.reshape(-1).tolist()


def single(name: str, array: Array) -> Array:
    """A one-element input, with rank 0. Exporters write scalars with rank 1 as well."""
    if array.size != 1:
        raise invalid(f"{name} must have one element, found shape {list(array.shape)}")
    return array.reshape(())


def integer(name: str, array: Array) -> int:
    """The value of an input that holds one integer."""
    return integers(name, single(name, array))[0]


def require_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise invalid(f"{name} must be one of {', '.join(map(str, choices))}, found {value!r}")


def require_rank(name: str, array: Array, at_least: int) -> None:
    if array.ndim < at_least:
        raise invalid(f"{name} must have rank {at_least} or more, found shape {list(array.shape)}")


def require_shape(name: str, array: Array, shape: Sequence[int]) -> None:
    if array.shape != tuple(shape):
        raise invalid(f"{name} must have shape {list(shape)}, found {list(array.shape)}")


def require_broadcast(name: str, array: Array, shape: Sequence[int]) -> None:
    """Broadcasting in one direction: `array` may stretch to `shape`, but not widen it."""
    pairs = zip(reversed(array.shape), reversed(shape), strict=False)
    if array.ndim > len(shape) or any(size not in (1, target) for size, target in pairs):
        raise invalid(f"{name} of shape {list(array.shape)} does not broadcast to {list(shape)}")


def require_same_type(first: Array, *others: Array | None) -> None:
    """ONNX never promotes types, where numpy would."""
    for other in others:
        if other is not None and other.dtype != first.dtype:
            raise invalid(f"inputs must have one type, found {first.dtype} and {other.dtype}")


def picked(x: Array, *index: Any) -> Array:
    """`x[index]` over the leading axes: an array even at rank 0, where numpy would give a bare element."""
    return x[*index, ...]


def along(vector: Array, axis: int, rank: int) -> Array:
    """`vector`, shaped to broadcast along `axis` of a tensor of rank `rank`."""
    return vector.reshape(vector.size, *[1] * (rank - axis - 1))
