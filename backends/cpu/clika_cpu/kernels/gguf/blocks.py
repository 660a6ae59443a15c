"""How a block format is described. Every array here has one row for each block."""

from collections.abc import Callable

import attrs
import numpy as np

from clika_core.backend import Array

Decoder = Callable[..., Array]


@attrs.frozen
class BlockFormat:
    elements: int
    layout: np.dtype
    decoder: Decoder

    def decode(self, records: Array) -> Array:
        """Hand the decoder each field in order, as float32 or int32."""
        fields = (records[name].reshape(len(records), -1) for name in self.layout.names or ())
        return self.decoder(*(f.astype(np.float32 if f.dtype.kind == "f" else np.int32) for f in fields))


class Formats(dict[str, BlockFormat]):
    def add(self, name: str, elements: int, fields: str) -> Callable[[Decoder], Decoder]:
        """Register a decoder. `fields` is a numpy record type, such as "f2, 16u1"."""

        def register(decoder: Decoder) -> Decoder:
            self[f"gguf:{name}"] = BlockFormat(elements, np.dtype(fields).newbyteorder("<"), decoder)
            return decoder

        return register


def split(words: Array, bits: int, *, width: int = 8, lanes: int = 1) -> Array:
    """The low `width` bits of the words in pieces of `bits`, lowest first.

    `lanes` neighbouring words give their first pieces before any gives its second, as a vector shift would.
    """
    shifts = np.arange(0, width, bits, dtype=np.int32)[:, None]
    return ((words.reshape(len(words), -1, 1, lanes) >> shifts) & (2**bits - 1)).reshape(len(words), -1)


def groupwise(ufunc: np.ufunc, values: Array, per_group: Array) -> Array:
    """Combine, in float32, each of the equal groups of `values` with its own operand."""
    groups = values.astype(np.float32).reshape(*per_group.shape, -1)
    return ufunc(groups, per_group[..., None].astype(np.float32)).reshape(len(values), -1)


def scaled(scale: Array, *finer: Array) -> Array:
    """The product of a scale and ever finer factors, rounded in that order."""
    for factors in finer:
        scale = groupwise(np.multiply, factors, scale)
    return scale
