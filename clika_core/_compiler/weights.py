"""A graph's weights on one device, each packed or copied once."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np

from clika_core._frontend.files.mapping import check_unchanged, drop_pages, is_file_backed
from clika_core._ir.plan import PackedWeight
from clika_core._plugins.placement import Device
from clika_core._plugins.registry import Registry
from clika_core._types import Array

PIECE_BYTES = 8 << 20


class WeightStore:
    """What it hands out never points into a model's own file, whose pages are dropped once they are read."""

    def __init__(self, device: Device, plugins: Registry) -> None:
        self._device, self._plugins = device, plugins
        plugins.packers(device.backend)  # Their hook fires now, and not in a run.
        self._made: dict[Hashable, PackedWeight] = {}
        self._stored: dict[Hashable, Any] = {}

    def pack(self, packer: str, array: Array, *parameters: Any) -> Any:
        pack = self._plugins.packer(self._device.backend, packer).pack
        return self._once((packer, *parameters), array, lambda: pack(array, self._device, *parameters))

    def resident(self, array: Array) -> Any:
        return self._once((), array, lambda: self._copy(array))

    def made(self) -> list[PackedWeight]:
        return [*self._made.values()]

    def reuse(self, stored: Iterable[PackedWeight]) -> None:
        """Take these instead of packing again. Their sources lie where the stored model's weights do."""
        self._stored.update(((weight.recipe, _place_of(weight.source)), weight.result) for weight in stored)

    def clear(self) -> None:
        self._made.clear()
        self._stored.clear()

    def _copy(self, array: Array) -> Any:
        if not self._device.is_host:
            return self._device.upload(array)
        if is_file_backed(array) or not (array.flags.c_contiguous and array.flags.aligned):
            array = _copied_in_pieces(array)
        array = array.view()
        array.flags.writeable = False
        return array

    def _once(self, how: tuple[Hashable, ...], array: Array, make: Callable[[], Any]) -> Any:
        # The entry keeps the array alive, so its address cannot come to mean another one.
        key = how, (place := _place_of(array))
        if key not in self._made:
            recipe = repr(how)
            if (result := self._stored.get((recipe, place))) is None:
                check_unchanged(array)
                result = make()
                drop_pages(array)
            self._made[key] = PackedWeight(recipe, array, result)
        return self._made[key].result


def _place_of(array: Array) -> Hashable:
    return array.__array_interface__["data"][0], array.shape, array.strides, array.dtype


def _copied_in_pieces(array: Array) -> Array:
    """So that a large table is never in memory twice."""
    copy = np.empty(array.shape, array.dtype)
    source, target = np.atleast_1d(array, copy)
    rows = max(len(source) * PIECE_BYTES // max(array.nbytes, 1), 1)
    for start in range(0, len(source), rows):
        target[start : start + rows] = source[start : start + rows]
        drop_pages(source[start : start + rows])
    return copy
