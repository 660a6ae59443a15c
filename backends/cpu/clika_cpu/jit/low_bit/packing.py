"""Weight packers for `weights.BlockMatrix`. Each takes an array with a row for each column of the matrix."""

from __future__ import annotations

import numpy as np

from clika_core.backend import Array, Device
from clika_cpu.jit.codegen.values import U8
from clika_cpu.jit.packing import narrowest
from clika_cpu.loader.memory import weight_zeros


def word_panels(rows: Array, device: Device, groups: int, width: int) -> Array:
    """[groups * columns, depth] as [groups, panels, depth, width], padded with zeros."""
    columns, depth = len(rows) // groups, rows.shape[1]
    whole, rest = divmod(columns, width)
    packed = weight_zeros((groups, whole + bool(rest), depth, width), rows.dtype)
    for source, target in zip(np.split(rows, groups), packed.swapaxes(2, 3), strict=True):
        target[:whole] = source[: whole * width].reshape(whole, width, depth)
        target[whole:, :rest] = source[whole * width :]
    return packed.reshape(-1)


def scale_panels(scales: Array, device: Device, groups: int, width: int) -> Array:
    """In 16 bits where that is exact, as it is for a model that was trained in them."""
    stored = scales.astype(narrowest(scales), copy=False)
    return word_panels(stored, device, groups, width)


def field_panels(packed: Array, device: Device, groups: int, width: int, bits: int, count: int) -> Array:
    """The first `count` fields of each row, with a byte for each."""
    fields = (packed[..., None] >> np.arange(0, 8, bits, dtype=U8)) & (2**bits - 1)
    return word_panels(fields.reshape(len(packed), -1)[:, :count], device, groups, width)
