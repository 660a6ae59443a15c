"""Operators that read at computed positions."""

from collections.abc import Sequence

import numpy as np

from clika_core._ir import dims
from clika_core._ir.assumptions import Undecided
from clika_core._ir.dims import Dim, Sym
from clika_core._ir.loops.builder import Builder
from clika_core._ir.loops.tensor import Tensor, where
from clika_core._plugins.operators import Operator
from clika_core.ops._context import Context, Fact, Inferred, axes_of, axis_of, check, result
from clika_core.ops._upgrading import Rewrite

# A slice bound up to this far from an end is taken to lie inside the axis, which keeps sizes simple.
NEAR_THE_END = 8


def upgrade_slice(rewrite: Rewrite) -> None:
    for index, name in enumerate(("starts", "ends", "axes"), 1):
        rewrite.move_to_input(name, index)


def _clamp(c: Context, bound: Dim, size: Dim, low: Dim, high: Dim) -> Dim:
    """A slice bound as a position in the axis."""
    likely_inside = isinstance(bound, Sym) or abs(bound) <= NEAR_THE_END
    if isinstance(bound, int) and abs(bound) >= 10**9 and c.try_at_most(size + 1, abs(bound)):
        return high if bound > 0 else low
    if c.at_most(0, bound):
        return bound if likely_inside and c.try_at_most(bound, high) else dims.minimum(bound, high)
    return bound + size if likely_inside and c.try_at_most(low, bound + size) else dims.maximum(bound + size, low)


def infer_slice(
    c: Context, x: Fact, starts: Fact, ends: Fact, axes: Fact | None = None, steps: Fact | None = None
) -> Inferred:
    firsts, lasts = c.elements(starts), c.elements(ends)
    cut = axes_of(range(len(firsts)) if axes is None else c.integers(axes), x.rank)
    strides = [1] * len(firsts) if steps is None else c.integers(steps)
    check(len(firsts) == len(lasts) == len(cut) == len(strides), "starts, ends, axes and steps differ in length")
    check(0 not in strides, "a step must not be 0")
    shape, cuts = list(x.shape), []
    for axis, first, last, step in zip(cut, firsts, lasts, strides, strict=True):
        size, step = shape[axis], max(-dims.LARGEST_SIZE, min(step, dims.LARGEST_SIZE))
        top = size if step > 0 else size - 1
        if step < 0:
            c.require_at_most(0, size, "a size must not be negative")
            if not c.try_at_most(1, size):
                raise Undecided
        start, stop = _clamp(c, first, size, 0, top), _clamp(c, last, size, 0 if step > 0 else -1, top)
        span = stop - start if step > 0 else start - stop
        shape[axis] = dims.ceildiv(span if c.try_at_most(0, span) else dims.maximum(span, 0), abs(step))
        cuts.append((axis, start, 1 if shape[axis] in (0, 1) else step))
    return result(x.dtype, shape, cuts=tuple(cuts))


def lower_slice(b: Builder, x: Tensor, *_: Tensor | None, cuts: Sequence[tuple[int, Dim, int]]) -> Tensor:
    for axis, start, step in cuts:
        x = x.cut(axis, start, b.shape[axis], step)
    return x


def _check_indices(indices: Fact) -> None:
    check(indices.dtype.kind == "i", f"the indices must be int32 or int64, found {indices.dtype}")


def require_elements(c: Context, x: Fact, axes: list[int]) -> None:
    """Generated code reads position 0 in place of a bad index, so there must be one."""
    if not c.sound and not all(c.try_at_most(1, x.shape[axis]) for axis in axes):
        raise Undecided


def infer_gather(c: Context, x: Fact, indices: Fact, *, axis: int = 0) -> Inferred:
    _check_indices(indices)
    axis = axis_of(axis, x.rank)
    size, position = x.shape[axis], None
    if not c.sound and all(dim == 1 for dim in indices.shape):
        known = indices.value.constant is not None or indices.value.content is not None
        if known and c.try_at_most(-size, index := c.scalar(indices)) and c.try_at_most(index + 1, size):
            position = index if c.at_most(0, index) else index + size
    require_elements(c, x, [axis])
    return result(x.dtype, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), axis=axis, position=position)


def lower_gather(b: Builder, x: Tensor, indices: Tensor, *, axis: int, position: Dim | None) -> Tensor:
    if position is not None:
        return x.cut(axis, position, 1).reshape(b.shape)
    count = dims.product(indices.shape)
    chosen = b.checked(indices, x.shape[axis]).along(axis, x.rank)
    return b.take(x, {axis: chosen}, (*x.shape[:axis], count, *x.shape[axis + 1 :])).reshape(b.shape)


def infer_gather_elements(c: Context, x: Fact, indices: Fact, *, axis: int = 0) -> Inferred:
    _check_indices(indices)
    axis = axis_of(axis, x.rank)
    check(indices.rank == x.rank, f"the indices must have rank {x.rank}, found rank {indices.rank}")
    for other in set(range(x.rank)) - {axis}:
        c.require_at_most(indices.shape[other], x.shape[other], f"the indices are larger than the data on axis {other}")
    require_elements(c, x, [axis])
    return result(x.dtype, indices.shape, axis=axis)


def lower_gather_elements(b: Builder, x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    return b.take(x, {axis: b.checked(indices, x.shape[axis])}, b.shape)


def infer_gather_nd(c: Context, x: Fact, indices: Fact, *, batch_dims: int = 0) -> Inferred:
    _check_indices(indices)
    check(0 <= batch_dims < min(x.rank, indices.rank), f"batch_dims {batch_dims} is out of range")
    depth = c.fix(indices.shape[-1])
    check(1 <= depth <= x.rank - batch_dims, f"an index of {depth} parts does not fit data of rank {x.rank}")
    if not all(map(c.try_equal, x.shape[:batch_dims], indices.shape[:batch_dims])):
        raise Undecided
    require_elements(c, x, list(range(batch_dims, batch_dims + depth)))
    shape = (*indices.shape[:-1], *x.shape[batch_dims + depth :])
    return result(x.dtype, shape, batch_dims=batch_dims, depth=depth)


def lower_gather_nd(b: Builder, x: Tensor, indices: Tensor, *, batch_dims: int, depth: int) -> Tensor:
    batch, rest = x.shape[:batch_dims], x.shape[batch_dims + depth :]
    picks = (*batch, dims.product(indices.shape[batch_dims:-1]), *[1] * (depth - 1))
    chosen = {
        axis: b.checked(indices.cut(-1, part, 1), x.shape[axis]).reshape((*picks, *[1] * len(rest)))
        for part, axis in enumerate(range(batch_dims, batch_dims + depth))
    }
    return b.take(x, chosen, (*picks, *rest)).reshape(b.shape)


def infer_trilu(c: Context, x: Fact, k: Fact | None = None, *, upper: int = 1) -> Inferred:
    check(x.rank >= 2, f"the input must have rank 2 or more, found rank {x.rank}")
    if k is not None and (k.dtype != np.int64 or any(dim != 1 for dim in k.shape)):
        raise Undecided
    return result(x.dtype, x.shape, upper=upper)


def lower_trilu(b: Builder, x: Tensor, k: Tensor | None = None, *, upper: int) -> Tensor:
    above = b.index(x.shape[-2:], (-1, 1))
    diagonal = b.number(0) if k is None else k.reshape(())
    return where(above >= diagonal if upper else above <= diagonal, x, 0)


def infer_reverse_sequence(c: Context, x: Fact, lengths: Fact, *, batch_axis: int = 1, time_axis: int = 0) -> Inferred:
    if x.rank < 2 or {batch_axis, time_axis} != {0, 1} or lengths.dtype.kind != "i":
        raise Undecided
    c.require_shape(lengths, [x.shape[batch_axis]])
    return result(x.dtype, x.shape, time_axis=time_axis)


def lower_reverse_sequence(b: Builder, x: Tensor, lengths: Tensor, *, time_axis: int) -> Tensor:
    length = b.checked(lengths, x.shape[time_axis] + 1, from_end=False).along(1 - time_axis, x.rank)
    time = b.positions(x.shape, time_axis)
    return b.take(x, {time_axis: where(time < length, length - 1 - time, time)}, x.shape)


def rows_at(table: Tensor, indices: Tensor, *, from_end: bool = False) -> Tensor:
    """The rows of a matrix, with the shape [*indices, columns]."""
    b, (rows, columns) = table.builder, table.shape
    chosen = b.checked(indices, rows, from_end=from_end).along(0, 2)
    return b.take(table, {0: chosen}, (dims.product(indices.shape), columns)).reshape((*indices.shape, columns))


OPERATORS = [
    Operator("Slice", upgrades={10: upgrade_slice}, shape=infer_slice, lower=lower_slice, fuses_as="view"),
    Operator("Gather", shape=infer_gather, lower=lower_gather, fuses_as="view"),
    Operator("GatherElements", shape=infer_gather_elements, lower=lower_gather_elements, fuses_as="view"),
    Operator("GatherND", shape=infer_gather_nd, lower=lower_gather_nd, fuses_as="view"),
    Operator("Trilu", shape=infer_trilu, lower=lower_trilu),
    Operator("ReverseSequence", shape=infer_reverse_sequence, lower=lower_reverse_sequence, fuses_as="view"),
]
