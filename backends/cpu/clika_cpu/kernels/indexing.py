"""Operators that select elements by position."""

import numpy as np

from clika_core.backend import Array, invalid
from clika_cpu.kernels.arguments import (
    along,
    checked_axes,
    checked_axis,
    checked_indices,
    checked_shape,
    integer,
    integers,
    picked,
    require_rank,
    require_shape,
)
from clika_cpu.kernels.numerics import blank, widened
from clika_cpu.kernels.registry import kernel


@kernel("Slice")
def strided_slice(x: Array, starts: Array, ends: Array, axes: Array | None = None, steps: Array | None = None) -> Array:
    count = starts.size
    columns = (
        checked_axes(range(count) if axes is None else integers("axes", axes), x.ndim),
        integers("starts", starts),
        integers("ends", ends),
        [1] * count if steps is None else integers("steps", steps),
    )
    if any(len(column) != count for column in columns):
        raise invalid(f"axes, starts, ends and steps must have one length, found {[len(c) for c in columns]}")
    cuts = [slice(None)] * x.ndim
    for axis, start, end, step in zip(*columns, strict=True):
        if step == 0:
            raise invalid(f"the step along axis {axis} must not be 0")
        # Stepping back from before the first element takes that element in ONNX, and nothing in Python.
        cuts[axis] = slice(max(start, -x.shape[axis]), end, step)
    return picked(x, *cuts)


@kernel("Gather")
def gather(x: Array, indices: Array, *, axis: int = 0) -> Array:
    axis = checked_axis(axis, x.ndim)
    shape = checked_shape(x.shape[:axis] + indices.shape + x.shape[axis + 1 :], x.dtype)
    return x.take(checked_indices(indices, x.shape[axis]).reshape(-1), axis).reshape(shape)


def element_coordinates(x: Array, indices: Array, axis: int) -> tuple[Array, ...]:
    """What GatherElements and ScatterElements address: each index's own position, but its value along `axis`."""
    axis = checked_axis(axis, x.ndim)
    if indices.ndim != x.ndim or any(indices.shape[a] > x.shape[a] for a in range(x.ndim) if a != axis):
        raise invalid(f"indices of shape {list(indices.shape)} do not fit data of shape {list(x.shape)}")
    grid = np.indices(indices.shape, sparse=True)
    return *grid[:axis], checked_indices(indices, x.shape[axis]), *grid[axis + 1 :]


def tuple_coordinates(x: Array, indices: Array, batch_dims: int = 0) -> tuple[Array, ...]:
    """What GatherND and ScatterND address: the last axis of `indices` holds the coordinates after the batch axes."""
    if not 0 <= batch_dims < min(x.ndim, indices.ndim):
        raise invalid(f"batch_dims must be below the ranks {x.ndim} and {indices.ndim}, found {batch_dims}")
    *positions, depth = indices.shape
    if indices.shape[:batch_dims] != x.shape[:batch_dims] or depth > x.ndim - batch_dims:
        raise invalid(f"indices of shape {list(indices.shape)} do not fit data of shape {list(x.shape)}")
    batches = np.indices(positions, sparse=True)[:batch_dims]
    return *batches, *(checked_indices(indices[..., k], x.shape[batch_dims + k]) for k in range(depth))


@kernel("GatherElements")
def gather_elements(x: Array, indices: Array, *, axis: int = 0) -> Array:
    return x[element_coordinates(x, indices, axis)]


@kernel("GatherND")
def gather_nd(x: Array, indices: Array, *, batch_dims: int = 0) -> Array:
    coordinates = tuple_coordinates(x, indices, batch_dims)
    if indices.shape[-1] == 0:
        raise invalid(f"index tuples must not be empty, found indices of shape {list(indices.shape)}")
    return picked(x, *coordinates)


@kernel("Compress")
def compress(x: Array, condition: Array, *, axis: int | None = None) -> Array:
    x, axis = (x.reshape(-1), 0) if axis is None else (x, checked_axis(axis, x.ndim))
    require_shape("condition", condition, [condition.size])
    return x.take(checked_indices(np.flatnonzero(condition), x.shape[axis]), axis)


@kernel("NonZero")
def non_zero(x: Array) -> Array:
    return np.argwhere(widened(x).astype(bool)).T.astype(np.int64)


@kernel("Trilu")
def trilu(x: Array, k: Array | None = None, *, upper: int = 1) -> Array:
    require_rank("the input", x, 2)
    diagonal = 0 if k is None else integer("k", k)
    offsets = np.arange(x.shape[-1]) - np.arange(x.shape[-2])[:, None]
    return np.where(offsets >= diagonal if upper else offsets <= diagonal, x, blank(x.dtype))


@kernel("ReverseSequence")
def reverse_sequence(x: Array, lengths: Array, *, batch_axis: int = 1, time_axis: int = 0) -> Array:
    require_rank("the input", x, 2)
    if {batch_axis, time_axis} != {0, 1}:
        raise invalid(f"batch_axis and time_axis must be 0 and 1 in some order, found {batch_axis} and {time_axis}")
    require_shape("sequence_lens", lengths, [x.shape[batch_axis]])
    steps = x.shape[time_axis]
    if ((lengths < 0) | (lengths > steps)).any():
        raise invalid(f"sequence_lens must be between 0 and {steps}, found {lengths.min()} to {lengths.max()}")
    time, length = along(np.arange(steps), time_axis, 2), along(lengths, batch_axis, 2)
    sources = np.where(time < length, length - 1 - time, time)
    return np.take_along_axis(x, np.expand_dims(sources, tuple(range(2, x.ndim))), time_axis)
