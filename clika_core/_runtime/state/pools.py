"""The arrays in which a state's growing values lie, with room to grow. `_ir/growth.py` describes them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from clika_core._ir.growth import LENGTH, Pool
from clika_core._types import Array

MIN_CAPACITY = 128
_CACHE_LINE = 64


class Pools(NamedTuple):
    """What lies past `length` means nothing, and a run may overwrite it. So no two states share an array."""

    layout: Sequence[Pool]
    arrays: Sequence[Array]
    length: int

    @classmethod
    def of(cls, layout: Sequence[Pool], values: Mapping[str, Any]) -> Pools | None:
        """None if the values differ in their lengths, or those of a pool in their shapes."""
        groups = [[values[append.input] for append in pool.members] for pool in layout]
        lengths = {group[0].shape[pool.axis - 1] for pool, group in zip(layout, groups, strict=True)}
        if len(lengths) > 1 or any(x.shape != group[0].shape for group in groups for x in group):
            return None
        arrays = [np.stack(group, dtype=pool.spec.dtype) for pool, group in zip(layout, groups, strict=True)]
        (length,) = lengths
        return cls(layout, arrays, length).copied(length)

    def copied(self, needed: int) -> Pools:
        """With twice the room that is `needed`, so that a token is moved about once in all."""
        capacity, copies = max(2 * needed, MIN_CAPACITY), []
        for pool, array in zip(self.layout, self.arrays, strict=True):
            copy = _aligned((*array.shape[: pool.axis], capacity, *array.shape[pool.axis + 1 :]), array.dtype)
            copy[self._filled(pool)] = array[self._filled(pool)]
            copies.append(copy)
        return self._replace(arrays=copies)

    def views(self) -> dict[str, Array]:
        """By input name, in the pool's type."""
        return {
            append.input: value
            for pool, array in zip(self.layout, self.arrays, strict=True)
            for append, value in zip(pool.members, array[self._filled(pool)], strict=True)
        }

    def as_inputs(self) -> dict[str, Array]:
        named = {pool.spec.name: array for pool, array in zip(self.layout, self.arrays, strict=True)}
        return {LENGTH.name: np.empty(self.length, LENGTH.dtype), **named}

    def _filled(self, pool: Pool) -> tuple[slice, ...]:
        return (slice(None),) * pool.axis + (slice(self.length),)


def _aligned(shape: tuple[int, ...], dtype: np.dtype) -> Array:
    size = math.prod(shape) * dtype.itemsize
    block = np.empty(size + _CACHE_LINE, np.uint8)
    return block[-block.ctypes.data % _CACHE_LINE :][:size].view(dtype).reshape(shape)
