"""A graph's weights on one device, each packed or copied once."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from clika_core._errors import ClikaError, Status
from clika_core._frontend.files.weights import check_unchanged, drop_pages, is_file_backed
from clika_core._plugins.kernels import WeightPacker
from clika_core._plugins.placement import Device
from clika_core._types import Array

PIECE_BYTES = 8 << 20


class WeightStore:
    """What it hands out never points into the model's file, so that the file may change under a running graph."""

    def __init__(self, device: Device, packers: Mapping[str, WeightPacker]) -> None:
        self._device, self._packers = device, packers
        self._made: dict[Hashable, tuple[Array, Any]] = {}

    def packer(self, name: str) -> Callable[..., Any]:
        if name not in self._packers:
            raise ClikaError(Status.NOT_FOUND, f"backend {self._device.backend!r} has no weight packer {name!r}")
        return lambda array, *parameters: self._packers[name].pack(array, self._device, *parameters)

    def pack(self, packer: str, array: Array, *parameters: Any) -> Any:
        return self._once((packer, *parameters), array, lambda: self.packer(packer)(array, *parameters))

    def resident(self, array: Array) -> Any:
        return self._once((), array, lambda: self._copy(array))

    def clear(self) -> None:
        self._made.clear()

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
        key = (how, array.__array_interface__["data"][0], array.shape, array.strides, array.dtype)
        if key not in self._made:
            check_unchanged(array)
            self._made[key] = array, make()
            drop_pages(array)
        return self._made[key][1]


def _copied_in_pieces(array: Array) -> Array:
    """So that a large table is never in memory twice."""
    copy = np.empty(array.shape, array.dtype)
    source, target = np.atleast_1d(array, copy)
    rows = max(len(source) * PIECE_BYTES // max(array.nbytes, 1), 1)
    for start in range(0, len(source), rows):
        target[start : start + rows] = source[start : start + rows]
        drop_pages(source[start : start + rows])
    return copy
