"""Operators that read at computed positions."""

import numpy as np

from clika_core._ir import dims
from clika_core._ir.dims import Dim
from clika_core._ir.loops.builder import Builder
from clika_core._ir.loops.tensor import Tensor, equal, where
from clika_core.ops._lowerings.registry import lowering


@lowering("Gather", family="view")
def gather(b: Builder, x: Tensor, indices: Tensor, *, axis: int, position: Dim | None) -> Tensor:
    if position is not None:
        return x.cut(axis, position, 1).reshape(b.shape)
    count = dims.product(indices.shape)
    chosen = b.checked(indices, x.shape[axis]).along(axis, x.rank)
    return b.take(x, {axis: chosen}, (*x.shape[:axis], count, *x.shape[axis + 1 :])).reshape(b.shape)


def rows_at(table: Tensor, indices: Tensor, *, from_end: bool = False) -> Tensor:
    """The rows of a matrix, with the shape [*indices, columns]."""
    b, (rows, columns) = table.builder, table.shape
    chosen = b.checked(indices, rows, from_end=from_end).along(0, 2)
    return b.take(table, {0: chosen}, (dims.product(indices.shape), columns)).reshape((*indices.shape, columns))


@lowering("GatherElements", family="view")
def gather_elements(b: Builder, x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    return b.take(x, {axis: b.checked(indices, x.shape[axis])}, b.shape)


@lowering("GatherND", family="view")
def gather_nd(b: Builder, x: Tensor, indices: Tensor, *, batch_dims: int, depth: int) -> Tensor:
    batch, rest = x.shape[:batch_dims], x.shape[batch_dims + depth :]
    picks = (*batch, dims.product(indices.shape[batch_dims:-1]), *[1] * (depth - 1))
    chosen = {
        axis: b.checked(indices.cut(-1, part, 1), x.shape[axis]).reshape((*picks, *[1] * len(rest)))
        for part, axis in enumerate(range(batch_dims, batch_dims + depth))
    }
    return b.take(x, chosen, (*picks, *rest)).reshape(b.shape)


@lowering("ReverseSequence", family="view")
def reverse_sequence(b: Builder, x: Tensor, lengths: Tensor, *, time_axis: int) -> Tensor:
    length = b.checked(lengths, x.shape[time_axis] + 1, from_end=False).along(1 - time_axis, x.rank)
    time = b.positions(x.shape, time_axis)
    return b.take(x, {time_axis: where(time < length, length - 1 - time, time)}, x.shape)


@lowering("OneHot")
def one_hot(b: Builder, indices: Tensor, depth: Tensor, values: Tensor, *, axis: int) -> Tensor:
    chosen = indices.cast(np.int64).reshape((*b.shape[:axis], 1, *b.shape[axis + 1 :]))
    is_hot = equal(where(chosen < 0, chosen + b.shape[axis], chosen), b.positions(b.shape, axis))
    return where(is_hot, values.cut(0, 1, 1), values.cut(0, 0, 1))
