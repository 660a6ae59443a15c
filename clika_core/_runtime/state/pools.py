"""The arrays in which a state's growing values lie, with room to grow. `_ir/growth.py` describes them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from clika_core._ir.growth import LENGTH, Pool
from clika_core._plugins.placement import Device, Stream
from clika_core._runtime import tensors
from clika_core._types import Array

MIN_CAPACITY = 128
_CACHE_LINE = 64


class Pools(NamedTuple):
    """What lies past `length` means nothing, and a run may overwrite it. So no two states share an array."""

    layout: Sequence[Pool]
    arrays: Sequence[Any]
    length: int
    #: Where the arrays lie. A device other than the host has `copy_corner`, and runs on `stream`.
    device: Any
    stream: Stream | None

    @classmethod
    def of(
        cls, layout: Sequence[Pool], values: Mapping[str, Array], device: Device, stream: Stream | None
    ) -> Pools | None:
        """None if the values differ in their lengths, or those of a pool in their shapes."""
        groups = [[values[append.input] for append in pool.members] for pool in layout]
        lengths = {group[0].shape[pool.axis - 1] for pool, group in zip(layout, groups, strict=True)}
        if len(lengths) > 1 or any(x.shape != group[0].shape for group in groups for x in group):
            return None
        arrays = [np.stack(group, dtype=pool.spec.dtype) for pool, group in zip(layout, groups, strict=True)]
        (length,) = lengths
        with device.activate(stream):
            placed = [tensors.to_device(array, device) for array in arrays]
        return cls(layout, placed, length, device, stream).copied(length)

    def copied(self, needed: int) -> Pools:
        """With twice the room that is `needed`, so that a token is moved about once in all."""
        capacity, copies = max(2 * needed, MIN_CAPACITY), []
        for pool, array in zip(self.layout, self.arrays, strict=True):
            copies.append(self._with_capacity(pool, array, capacity))
        return self._replace(arrays=copies)

    def views(self) -> dict[str, Array]:
        """By input name, on the host and in the pool's type."""
        return {
            append.input: value
            for pool, array in zip(self.layout, self.arrays, strict=True)
            for append, value in zip(pool.members, self._on_host(pool, array), strict=True)
        }

    def as_inputs(self) -> dict[str, Array]:
        named = {pool.spec.name: array for pool, array in zip(self.layout, self.arrays, strict=True)}
        return {LENGTH.name: np.empty(self.length, LENGTH.dtype), **named}

    def _with_capacity(self, pool: Pool, array: Any, capacity: int) -> Any:
        shape, filled = ((*array.shape[: pool.axis], n, *array.shape[pool.axis + 1 :]) for n in (capacity, self.length))
        if self.device.is_host:
            copy = _aligned(shape, array.dtype)
            copy[self._filled(pool)] = array[self._filled(pool)]
            return copy
        with self.device.activate(self.stream):
            return self.device.copy_corner(array, self.device.empty(shape, array.dtype), filled)

    def _on_host(self, pool: Pool, array: Any) -> Any:
        if self.device.is_host:
            return array[self._filled(pool)]
        with self.device.activate(self.stream):
            return self.device.download(self._with_capacity(pool, array, self.length))

    def _filled(self, pool: Pool) -> tuple[slice, ...]:
        return (slice(None),) * pool.axis + (slice(self.length),)


def _aligned(shape: tuple[int, ...], dtype: np.dtype) -> Array:
    size = math.prod(shape) * dtype.itemsize
    block = np.empty(size + _CACHE_LINE, np.uint8)
    return block[-block.ctypes.data % _CACHE_LINE :][:size].view(dtype).reshape(shape)
