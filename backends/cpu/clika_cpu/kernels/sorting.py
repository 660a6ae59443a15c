"""Operators that order elements. NaN counts as greater than any number."""

import math

import numpy as np

from clika_core.backend import Array, invalid
from clika_cpu.kernels.arguments import checked_axis, integer
from clika_cpu.kernels.numerics import widened
from clika_cpu.kernels.registry import kernel


@kernel("TopK")
def top_k(x: Array, k: Array, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Array, Array]:
    """The result is always sorted, which `sorted=0` allows. Of equal elements the first comes first."""
    axis, count = checked_axis(axis, x.ndim), integer("K", k)
    size = x.shape[axis]
    if not 0 <= count <= size:
        raise invalid(f"K must be between 0 and {size}, found {count}")
    rows = np.moveaxis(widened(x), axis, -1)
    # Negating would overflow the least integer; a mirrored stable sort gives the same order.
    order = size - 1 - rows[..., ::-1].argsort(stable=True)[..., ::-1] if largest else rows.argsort(stable=True)
    indices = np.moveaxis(order[..., :count], -1, axis).astype(np.int64)
    return np.take_along_axis(x, indices, axis), indices


@kernel("Unique")
def unique(x: Array, *, axis: int | None = None, sorted: int = 1) -> tuple[Array, ...]:
    x, axis = (x.reshape(-1), 0) if axis is None else (x, checked_axis(axis, x.ndim))
    _, first, inverse, counts = np.unique(_slice_ranks(x, axis), True, True, True)
    if not sorted:
        order = first.argsort()
        first, inverse, counts = first[order], order.argsort()[inverse], counts[order]
    return x.take(first, axis), *(positions.astype(np.int64) for positions in (first, inverse, counts))


def _slice_ranks(x: Array, axis: int) -> Array:
    """A key for each slice along `axis` that sorts and compares as the slice does."""
    slices = np.moveaxis(widened(x), axis, 0)
    if x.ndim == 1:
        return slices
    # numpy compares rows of numbers only, so each element is first replaced by its rank.
    ranks = np.unique(slices, return_inverse=True)[1].reshape(len(slices), math.prod(slices.shape[1:]))
    return np.unique(ranks, return_inverse=True, axis=0)[1].reshape(-1)
