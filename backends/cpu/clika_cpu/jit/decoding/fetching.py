"""Fetches the next piece of a cache while a single token works on this one."""

from __future__ import annotations

from collections.abc import Sequence

from clika_cpu.jit.codegen.values import U8, Index, Pointer
from clika_cpu.jit.steps.lookahead import CACHE_LINE

#: One core gets more from memory in several streams than in one. So many run through the keys, and through the values.
STREAMS = 2
_ONE_LINE = 256


class EvenFetch:
    """Fetches the `size` bytes at each of `starts`. A whole piece takes `calls` of `advance`, and has `most` bytes.

    Memory is kept busy only if the calls are spread evenly over the arithmetic.
    """

    def __init__(self, starts: Sequence[Pointer], size: Index, most: int, calls: int) -> None:
        self._starts, self._stream_bytes = [start.to(U8) for start in starts], size // STREAMS
        self._each = -(-most // (CACHE_LINE * calls))
        self._pace = -(-most * _ONE_LINE // (CACHE_LINE * calls * self._each))
        self._cursor = starts[0].f.variable(0)

    def advance(self, steps: int = 1) -> None:
        for _ in range(self._each):
            line = self._cursor.get() // _ONE_LINE
            for start in self._starts:
                (start + (line % STREAMS * self._stream_bytes + line // STREAMS * CACHE_LINE)).prefetch()
            self._cursor.set(self._cursor.get() + self._pace)
