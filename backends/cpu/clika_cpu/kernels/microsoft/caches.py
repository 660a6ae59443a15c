"""The caches of keys and values that GroupQueryAttention keeps: growing or fixed, windowed, and quantized."""

import attrs
import numpy as np

from clika_core.backend import Array, invalid
from clika_cpu.kernels.arguments import checked_shape, require_choice, require_shape
from clika_cpu.kernels.microsoft.blockwise import unpacked
from clika_cpu.kernels.numerics import widened
from clika_cpu.kernels.refusals import require_within


def extended(past: Array | None, new: Array, kept: Array, total: int) -> Array:
    """The first `kept` tokens of each entry's past, then the new ones. A past with room for all keeps its size."""
    past = new[:, :, :0] if past is None else past
    require_shape("the past", past, [*new.shape[:2], past.shape[2], new.shape[3]])
    require_within("the count of cached tokens", kept, past.shape[2])
    shape = checked_shape([*new.shape[:2], max(total, past.shape[2]), new.shape[3]], new.dtype)
    require_within("the count of cached and new tokens", kept + new.shape[2], shape[2])
    present = np.zeros(shape, new.dtype)
    for entry, count in enumerate(kept):
        present[entry, :, :count] = past[entry, :, :count]
        present[entry, :, count : count + new.shape[2]] = new[entry]
    return present


def evicted(lengths: Array, capacity: int, window: int) -> Array:
    """How many of `lengths` tokens a windowed cache has dropped. When full, it drops all that have left the window."""
    if not 0 < window <= capacity:
        raise invalid(f"a windowed cache of {capacity} tokens needs a local_window_size up to that, found {window}")
    at_once = capacity - window + 1
    return -(-np.maximum(lengths - capacity, 0) // at_once) * at_once


def cut(x: Array, starts: Array, count: int, axis: int) -> Array:
    """`count` elements along `axis` of [batch or 1, ...], from each entry's own start. The last one fills up."""
    positions = np.minimum(starts[:, None] + np.arange(count), x.shape[axis] - 1)
    return np.take_along_axis(x, np.expand_dims(positions, [other for other in (1, 2, 3) if other != axis]), axis)


@attrs.frozen
class Storage:
    """How a cache stores numbers: as they are, or as integers of 8 or 4 bits times a scale."""

    #: None, one element, or one for each channel of each head.
    scale: Array | None
    bits: int

    @classmethod
    def of(cls, quant_type: str, scale: Array | None, bits: int) -> "Storage":
        require_choice("the cache's quant_type", quant_type, ("NONE", "PER_TENSOR", "PER_CHANNEL"))
        if quant_type == "NONE":
            return cls(None, 0)
        require_choice("kv_cache_bit_width", bits, (4, 8))
        if scale is None:
            raise invalid("a quantized cache needs the inputs k_scale and v_scale")
        return cls(scale, bits)

    def encode(self, x: Array) -> Array:
        if self.scale is None:
            return x
        half = 2 ** (self.bits - 1)
        levels = np.rint(widened(x) / _by_head(self.scale, x)).clip(-half, half - 1)
        if self.bits == 8:
            return levels.astype(np.int8)
        fields = (levels + half).astype(np.uint8)
        return fields[..., ::2] | fields[..., 1::2] << 4

    def decode(self, stored: Array) -> Array:
        if self.scale is None:
            return stored
        levels = stored.astype(np.float32) if self.bits == 8 else unpacked(stored, 4) - 8
        return levels * _by_head(self.scale, levels)


def _by_head(scale: Array, x: Array) -> Array:
    return scale.reshape((1,) if scale.size == 1 else (x.shape[1], 1, x.shape[3]))
