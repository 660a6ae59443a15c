"""A heap of int64 keys in memory, and keys that order a number together with its position."""

from __future__ import annotations

from clika_cpu.jit.codegen.function import Function
from clika_cpu.jit.codegen.values import F32, I32, I64, U32, Index, Pointer, Value

POSITION_BITS = 0xFFFFFFFF


def rank_of(x: Value, *, largest_first: bool) -> Value:
    """An int32 that is smaller for a number that comes earlier. NaN is greater than any number."""
    if x.dtype == F32:
        bits = (x + 0.0).bits_as(I32)  # Minus zero equals zero.
        rank = x.f.select(x.differs(x), 0x7FFFFFFF, bits ^ ((bits >> 31) & 0x7FFFFFFF))
    else:
        rank = x.bits_as(I32) ^ -(2**31) if x.dtype == U32 else x.cast(I32)
    return ~rank if largest_first else rank


def key_of(rank: Value, position: Index) -> Value:
    """Of equal ranks, the first position has the smaller key."""
    return rank.cast(I64) << 32 | position


class Heap:
    """The largest key is the first."""

    def __init__(self, f: Function, keys: Pointer) -> None:
        self._f, self._keys = f, keys

    def arrange(self, size: Index) -> None:
        for done in self._f.loop(0, size // 2):
            at = size // 2 - 1 - done
            self.sink(self._keys[at], at, size)

    def pop(self, size: Index) -> Value:
        largest = self._keys[0]
        self.sink(self._keys[size - 1], 0, size - 1)
        return largest

    def sink(self, key: Value, start: Index, size: Index) -> None:
        """Put `key` in the place of the one at `start`."""
        f, keys = self._f, self._keys
        hole = f.variable(start)
        with f.repeat() as leave_if:
            left = 2 * hole.get() + 1
            leave_if(left >= size)
            right = f.min(left + 1, size - 1)
            first, second = keys[left], keys[right]
            larger = f.max(first, second)
            leave_if(larger <= key)
            keys[hole.get()] = larger
            hole.set(f.select(second > first, right, left))
        keys[hole.get()] = key
