"""Operators that make a tensor from its coordinates."""

import math

import numpy as np

from clika_core._element_types import element_type
from clika_core._ir import dims
from clika_core._ir.assumptions import Undecided
from clika_core._ir.dims import LARGEST_SIZE, Dim
from clika_core._ir.loops.builder import Builder
from clika_core._ir.loops.tensor import Tensor, equal, where
from clika_core._plugins.operators import Operator
from clika_core._types import Array
from clika_core.ops._context import Context, Fact, Inferred, axis_of, check, common_type, result


def infer_constant_of_shape(c: Context, shape: Fact, *, value: np.ndarray | None = None) -> Inferred:
    fill = np.zeros(1, np.float32) if value is None else value
    check(fill.size == 1, f"the value must have one element, found {fill.size}")
    return result(fill.dtype, [c.size(dim, "a size") for dim in c.elements(shape)], value=fill.reshape(()))


def lower_constant_of_shape(b: Builder, _: Tensor, *, value: Array) -> Tensor:
    return b.constant(value)


def infer_eye_like(c: Context, x: Fact, *, dtype: int | None = None, k: int = 0) -> Inferred:
    check(x.rank == 2, f"the input must be a matrix, found rank {x.rank}")
    return result(x.dtype if dtype is None else element_type(dtype), x.shape, k=k)


def lower_eye_like(b: Builder, x: Tensor, *, k: int) -> Tensor:
    return equal(b.index(b.shape, (-1, 1)), k)


def _real_range(start: Array | None, limit: Array | None, delta: Array | None) -> Inferred:
    if start is None or limit is None or delta is None or not start.size == limit.size == delta.size == 1:
        raise Undecided
    if delta.item() == 0 or not math.isfinite(steps := (limit.item() - start.item()) / delta.item()):
        raise Undecided
    return result(start.dtype, [max(math.ceil(steps), 0)], start=start.reshape(()), step=delta.reshape(()))


def infer_range(c: Context, start: Fact, limit: Fact, delta: Fact, *, stash_type: int = 1) -> Inferred:
    dtype = common_type(start, limit, delta)
    if dtype in (np.float32, np.float64):
        return _real_range(*(x.value.constant for x in (start, limit, delta)))
    first, last, step = c.scalar(start), c.scalar(limit), c.fix(c.scalar(delta))
    check(step != 0, "delta must not be 0")
    span = last - first if step > 0 else first - last
    return result(dtype, [dims.ceildiv(dims.maximum(span, 0), abs(step))], start=first, step=step)


def lower_range(b: Builder, *_: Tensor, start: Dim | Array, step: int | Array) -> Tensor:
    if isinstance(start, np.ndarray) or isinstance(step, np.ndarray):
        first, stride = b.constant(np.asarray(start)), b.constant(np.asarray(step))
        return first + b.positions(b.shape, 0).cast(first.dtype) * stride
    return b.positions(b.shape, 0, start, step)


def infer_one_hot(c: Context, indices: Fact, depth: Fact, values: Fact, *, axis: int = -1) -> Inferred:
    axis, known = axis_of(axis, indices.rank + 1), depth.value.constant
    is_number = known is not None and known.size == 1 and 1 <= known.item() <= LARGEST_SIZE
    classes = int(known.item()) if known is not None and is_number else c.scalar(depth)
    c.require_at_most(1, classes, f"the depth must be positive, found {c.show(classes)}")
    c.require_shape(values, [2])
    return result(values.dtype, (*indices.shape[:axis], c.size(classes, "the depth"), *indices.shape[axis:]), axis=axis)


def lower_one_hot(b: Builder, indices: Tensor, depth: Tensor, values: Tensor, *, axis: int) -> Tensor:
    chosen = indices.cast(np.int64).reshape((*b.shape[:axis], 1, *b.shape[axis + 1 :]))
    is_hot = equal(where(chosen < 0, chosen + b.shape[axis], chosen), b.positions(b.shape, axis))
    return where(is_hot, values.cut(0, 1, 1), values.cut(0, 0, 1))


OPERATORS = [
    Operator("ConstantOfShape", shape=infer_constant_of_shape, lower=lower_constant_of_shape, fuses_as="view"),
    Operator("EyeLike", shape=infer_eye_like, lower=lower_eye_like, fuses_as="view"),
    Operator("Range", shape=infer_range, lower=lower_range, fuses_as="view"),
    Operator("OneHot", shape=infer_one_hot, lower=lower_one_hot),
]
