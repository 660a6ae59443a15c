"""Operators that make a tensor from a description."""

import math
from typing import Any

import numpy as np

from clika_core.backend import Array, element_type, invalid
from clika_cpu.kernels.arguments import along, checked_axis, checked_shape, integers, require_same_type, single
from clika_cpu.kernels.numerics import is_integer, widened
from clika_cpu.kernels.registry import kernel

CONSTANT_TYPES: dict[str, type | None] = {
    "value": None,
    "sparse_value": None,
    "value_float": np.float32,
    "value_floats": np.float32,
    "value_int": np.int64,
    "value_ints": np.int64,
    "value_string": object,
    "value_strings": object,
}


@kernel("Constant")
def constant(**attributes: Any) -> Array:
    if len(attributes) != 1 or not attributes.keys() <= CONSTANT_TYPES.keys():
        raise invalid(f"expected exactly one of {', '.join(CONSTANT_TYPES)}, found {list(attributes)}")
    ((name, value),) = attributes.items()
    return np.asarray(value, CONSTANT_TYPES[name])


@kernel("ConstantOfShape")
def constant_of_shape(shape: Array, *, value: Array | None = None) -> Array:
    fill = np.zeros((), np.float32) if value is None else single("value", value)
    return np.full(checked_shape(integers("shape", shape), fill.dtype), fill)


@kernel("EyeLike")
def eye_like(x: Array, *, dtype: int | None = None, k: int = 0) -> Array:
    if x.ndim != 2:
        raise invalid(f"the input must be a matrix, found shape {list(x.shape)}")
    return np.eye(x.shape[0], x.shape[1], k, x.dtype if dtype is None else element_type(dtype))


@kernel("Range")
def arange(start: Array, limit: Array, delta: Array, *, stash_type: int = 1) -> Array:
    require_same_type(start, limit, delta)
    dtype = start.dtype
    working = element_type(stash_type) if dtype.itemsize == 2 and not is_integer(dtype) else dtype
    first, last, step = (single("a bound of a range", x).astype(working) for x in (start, limit, delta))
    (count,) = checked_shape([_range_length(first, last, step)], dtype)
    return (first + np.arange(count).astype(working) * step).astype(dtype, copy=False)


def _range_length(first: Array, last: Array, step: Array) -> int:
    if step != 0 and is_integer(step.dtype):
        return max(-((int(first) - int(last)) // int(step)), 0)
    if step != 0 and math.isfinite(steps := (float(last) - float(first)) / float(step)):
        return max(math.ceil(steps), 0)
    raise invalid(f"a range from {first} to {last} in steps of {step} has no finite length")


@kernel("OneHot")
def one_hot(indices: Array, depth: Array, values: Array, *, axis: int = -1) -> Array:
    classes, axis = int(single("depth", depth).astype(np.int64)), checked_axis(axis, indices.ndim + 1)
    if classes < 1 or values.shape != (2,):
        raise invalid(f"expected a positive depth and two values, found {classes} and shape {list(values.shape)}")
    checked_shape([*indices.shape, classes], values.dtype)
    chosen = np.expand_dims(widened(indices).astype(np.int64), axis)
    hot = np.where(chosen < 0, chosen + classes, chosen) == along(np.arange(classes), axis, chosen.ndim)
    return values[hot.astype(np.intp)]
