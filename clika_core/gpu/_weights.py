"""Constants in the layouts that the kernels read, packed and uploaded once."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from clika_core._plugins.kernels import WeightPacker
from clika_core._plugins.partitions import Weights
from clika_core._types import Array
from clika_core.gpu._steps import Memory
from clika_core.loops import Buffer, View

if TYPE_CHECKING:
    from clika_core.gpu._device import Accelerator


@attrs.define(eq=False, kw_only=True)
class Panels(Buffer):
    """`constant` is [*depth, groups * columns]. On the device it is [groups, panels, depth, width], zero-padded."""

    groups: int
    width: int

    @classmethod
    def of(cls, array: Array, groups: int, width: int, dtype: np.dtype) -> View:
        columns = array.shape[-1] // groups
        shape = (groups, -(-columns // width), math.prod(array.shape[:-1]), width)
        dense = View.new(dtype, shape)
        return View(cls(dtype, dense.buffer.size, array, groups=groups, width=width), dense.strides)


def resident(buffer: Buffer, weights: Weights) -> Memory:
    assert buffer.constant is not None
    if isinstance(buffer, Panels):
        return weights.pack("panels", buffer.constant, buffer.groups, buffer.width, buffer.dtype)
    return weights.pack("flat", buffer.constant)


def _flat(array: Array, device: Accelerator) -> Memory:
    memory = device.reserve(array.nbytes)
    device.write(memory, array, keep=True)
    return memory


def _panels(array: Array, device: Accelerator, groups: int, width: int, dtype: Any) -> Memory:
    depth, columns = math.prod(array.shape[:-1]), array.shape[-1] // groups
    matrices = array.reshape(depth, groups, columns).swapaxes(0, 1)
    packed = np.zeros((groups, -(-columns // width), depth, width), dtype)
    for panel in range(packed.shape[1]):
        part = matrices[:, :, panel * width : (panel + 1) * width]
        packed[:, panel, :, : part.shape[-1]] = part
    return _flat(packed, device)


#: Put the weights of `COMPILER`'s kernels on the device: as they are, or in panels for matrix products.
PACKERS = (WeightPacker("flat", _flat), WeightPacker("panels", _panels))
