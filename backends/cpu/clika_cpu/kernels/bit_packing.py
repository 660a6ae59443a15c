"""Pack and Unpack: rows of small codes as streams of bits, least significant first."""

import attrs
import numpy as np

from clika_core.backend import Array, element_type, invalid
from clika_cpu.kernels.arguments import checked_axis, integer, require_choice
from clika_cpu.kernels.registry import kernel

WORD_TYPES = (np.dtype(np.uint8), np.dtype(np.uint32))


@attrs.frozen
class Grouping:
    """`digits` codes make one number in base `radix`."""

    radix: int
    digits: int

    @property
    def bits(self) -> int:
        return (self.radix**self.digits - 1).bit_length()

    @property
    def place_values(self) -> Array:
        return self.radix ** np.arange(self.digits, dtype=np.int64)


def _grouping(bits: int | None, radix: int | None, group_size: int | None) -> Grouping:
    if bits is not None and radix is None and group_size is None:
        require_choice("bits", bits, range(1, 9))
        return Grouping(2**bits, 1)
    if bits is not None or radix is None or group_size is None:
        raise invalid("either bits, or both radix and group_size, must be given")
    if not (2 <= radix <= 256 and 1 <= group_size < 63 and radix**group_size < 2**63):
        raise invalid(f"radix must be 2 to 256 and its power group_size fit int64, found {radix} and {group_size}")
    return Grouping(radix, group_size)


def _in_runs(rows: Array, length: int) -> Array:
    """The last axis cut into runs, the last of them completed with zeros."""
    count = -(-rows.shape[-1] // length)
    runs = np.zeros((*rows.shape[:-1], count * length), rows.dtype)
    runs[..., : rows.shape[-1]] = rows
    return runs.reshape(*rows.shape[:-1], count, length)


def _joined(runs: Array) -> Array:
    return runs.reshape(*runs.shape[:-2], runs.shape[-2] * runs.shape[-1])


def _rewidthed(rows: Array, old_bits: int, new_bits: int, dtype: np.dtype) -> Array:
    """The stream of bits that each row spells, cut into numbers of another width."""
    octets = np.ascontiguousarray(rows, rows.dtype.newbyteorder("<"))[..., None].view(np.uint8)
    stream = _joined(np.unpackbits(octets, -1, old_bits, "little"))
    octets = _in_runs(np.packbits(_in_runs(stream, new_bits), -1, "little"), dtype.itemsize)
    return octets.view(dtype.newbyteorder("<"))[..., 0, 0].astype(dtype, copy=False)


@kernel("Pack")
def pack(
    x: Array,
    *,
    axis: int = -1,
    bits: int | None = None,
    group_size: int | None = None,
    output_type: int = 2,
    radix: int | None = None,
) -> Array:
    axis, grouping, word = checked_axis(axis, x.ndim), _grouping(bits, radix, group_size), element_type(output_type)
    require_choice("output_type", word, WORD_TYPES)
    if int(x.max(initial=0)) >= grouping.radix:
        raise invalid(f"codes must be below {grouping.radix}, found {x.max()}")
    numbers = _in_runs(np.moveaxis(x, axis, -1), grouping.digits) @ grouping.place_values
    return np.moveaxis(_rewidthed(numbers, grouping.bits, 8 * word.itemsize, word), -1, axis)


@kernel("Unpack")
def unpack(
    x: Array,
    count: Array,
    *,
    axis: int = -1,
    bits: int | None = None,
    group_size: int | None = None,
    radix: int | None = None,
) -> Array:
    axis, grouping, length = checked_axis(axis, x.ndim), _grouping(bits, radix, group_size), integer("count", count)
    require_choice("the input's type", x.dtype, WORD_TYPES)
    groups, word_bits = -(-length // grouping.digits), 8 * x.itemsize
    if length < 0 or x.shape[axis] != -(-groups * grouping.bits // word_bits):
        raise invalid(f"{x.shape[axis]} words of {word_bits} bits are not the packed form of {length} codes")
    numbers = _rewidthed(np.moveaxis(x, axis, -1), word_bits, grouping.bits, np.dtype(np.int64))[..., :groups]
    if numbers.max(initial=0) >= grouping.radix**grouping.digits:
        raise invalid(f"{numbers.max()} is not a number of {grouping.digits} digits in base {grouping.radix}")
    codes = _joined(numbers[..., None] // grouping.place_values % grouping.radix)[..., :length]
    return np.moveaxis(codes.astype(np.uint8), -1, axis)
