"""The error function, which numpy lacks: a short Taylor series about the nearest point of a grid."""

import functools
import math

import numpy as np

from clika_core.backend import Array

POINTS_PER_UNIT = 256
SATURATION = 6  # from here on erf rounds to 1 even in float64


@functools.cache
def _series(dtype: np.dtype) -> list[Array]:
    """Each coefficient at every grid point, highest power first, with enough powers for an error near one ulp."""
    grid = np.arange(SATURATION * POINTS_PER_UNIT + 1) / POINTS_PER_UNIT
    terms = [np.vectorize(math.erf)(grid), 2 / math.sqrt(math.pi) * np.exp(-grid * grid)]
    for n in range(6 if dtype == np.float64 else 2):
        # The recurrence follows from erf'' = -2x erf'.
        terms.append(-2 * ((n + 1) * grid * terms[n + 1] + n * terms[n]) / ((n + 1) * (n + 2)))
    return [term.astype(dtype) for term in reversed(terms)]


def erf(x: Array) -> Array:
    size = np.minimum(np.abs(x, dtype=np.result_type(x, np.float32)), SATURATION)
    nearest = np.rint(size * POINTS_PER_UNIT)
    offset = size - nearest / POINTS_PER_UNIT
    # NaN gives an arbitrary index, hence "clip", and reaches the result through the offset.
    index = nearest.astype(np.intp)
    highest, *others = _series(size.dtype)
    result = highest.take(index, mode="clip")
    for term in others:
        result *= offset
        result += term.take(index, mode="clip")
    return np.copysign(result, x)
