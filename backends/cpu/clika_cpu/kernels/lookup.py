"""Finding the elements of a tensor in a fixed list of keys."""

import itertools
from collections.abc import Callable

import numpy as np

from clika_core.backend import Array, invalid

ABSENT = -1


def key_finder(keys: Array) -> Callable[[Array], Array]:
    """A function that gives each element's position in `keys`, or ABSENT. NaN finds NaN; the last repeat wins."""
    find = _string_finder(keys) if keys.dtype == object else _number_finder(keys)

    def positions(x: Array) -> Array:
        if (x.dtype == object) != (keys.dtype == object):
            raise invalid(f"the input must hold {'strings' if keys.dtype == object else 'numbers'}, as the keys do")
        return find(x.ravel()).reshape(x.shape)

    return positions


def _string_finder(keys: Array) -> Callable[[Array], Array]:
    table = {key: position for position, key in enumerate(keys)}
    return lambda x: np.fromiter(map(table.get, x, itertools.repeat(ABSENT)), np.int64, len(x))


def _number_finder(keys: Array) -> Callable[[Array], Array]:
    order = np.argsort(keys, kind="stable")
    ordered = keys[order]

    def find(x: Array) -> Array:
        first, end = np.searchsorted(ordered, x, "left"), np.searchsorted(ordered, x, "right")
        return np.where(first < end, last_before[end], ABSENT)

    last_before = np.append(ABSENT, order)
    return find
