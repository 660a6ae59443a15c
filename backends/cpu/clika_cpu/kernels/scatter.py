"""Operators that write updates into a copy of a tensor."""

import numpy as np

from clika_core.backend import Array, invalid
from clika_cpu.kernels.arguments import require_choice, require_same_type, require_shape
from clika_cpu.kernels.indexing import element_coordinates, tuple_coordinates
from clika_cpu.kernels.numerics import is_float, is_integer, widened
from clika_cpu.kernels.registry import kernel

COMBINE: dict[str, np.ufunc] = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


@kernel("ScatterElements")
def scatter_elements(x: Array, indices: Array, updates: Array, *, axis: int = 0, reduction: str = "none") -> Array:
    require_shape("updates", updates, indices.shape)
    return _scatter(x, element_coordinates(x, indices, axis), updates, reduction)


@kernel("ScatterND")
def scatter_nd(x: Array, indices: Array, updates: Array, *, reduction: str = "none") -> Array:
    coordinates = tuple_coordinates(x, indices)
    require_shape("updates", updates, indices.shape[:-1] + x.shape[len(coordinates) :])
    # A leading axis gives even an empty index tuple something to address: the whole tensor.
    whole = np.zeros((1, *indices.shape[:-1]), np.intp)
    return _scatter(x[None], (whole, *coordinates), updates[None], reduction)[0]


def _scatter(x: Array, where: tuple[Array, ...], updates: Array, reduction: str) -> Array:
    require_same_type(x, updates)
    require_choice("reduction", reduction, ("none", *COMBINE, "mean"))
    if reduction == "none":
        result = x.copy()
        result[where] = updates
        return result
    if reduction == "mean":
        return _mean(x, where, updates).astype(x.dtype)
    return _combined(COMBINE[reduction], widened(x), where, widened(updates)).astype(x.dtype, copy=False)


def _combined(ufunc: np.ufunc, x: Array, where: tuple[Array, ...], updates: Array | int) -> Array:
    result = x.copy()
    ufunc.at(result, where, updates)
    return result


def _mean(x: Array, where: tuple[Array, ...], updates: Array) -> Array:
    if not (is_float(x.dtype) or is_integer(x.dtype)):
        raise invalid(f"the mean reduction needs numbers, found {x.dtype}")
    wide = np.float64 if is_float(x.dtype) else np.uint64 if x.dtype.kind == "u" else np.int64
    own, given = x.astype(wide), updates.astype(wide)
    counts = _combined(np.add, np.ones_like(own), where, 1)
    shares = counts[where]
    # Each term is divided first, so that no sum overflows.
    if is_float(x.dtype):
        return _combined(np.add, own / counts, where, given / shares)
    quotients = _combined(np.add, own // counts, where, given // shares)
    return quotients + _combined(np.add, own % counts, where, given % shares) // counts
