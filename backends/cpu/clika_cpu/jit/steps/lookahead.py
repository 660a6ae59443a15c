"""Fetches weights from memory while the register tiles work on earlier ones."""

from __future__ import annotations

from clika_cpu.jit.codegen.step_function import ceildiv
from clika_cpu.jit.codegen.values import U8, Index, Pointer

CACHE_LINE = 64
#: How far a lone tile fetches ahead of itself, in bytes.
LONE_DISTANCE = 4096


class Lookahead:
    """While `tiles` reuse the weights from `start` to `end`, each fetches its share of as many that follow.

    A step along the depth reads `step_bytes` of them.
    """

    def __init__(self, start: Pointer, end: Pointer, step_bytes: int, tiles: Index) -> None:
        self._f = f = start.f
        self._step_bytes, self._tiles = step_bytes, tiles
        self._pace = ceildiv(step_bytes, f.max(tiles, 1))
        lone = start.to(U8) + LONE_DISTANCE
        self._cursor = f.variable(f.select(tiles > 1, end.address, lone.address))

    def advance(self, steps: int) -> None:
        """Many tiles need a single line each time, and every further instruction would slow their arithmetic."""
        f, span = self._f, steps * self._step_bytes
        place, lines = f.pointer(self._cursor.get(), U8), -(-span // (2 * CACHE_LINE))
        place.prefetch()
        for are_few in f.cases(lines > 1 and self._tiles < span // CACHE_LINE):
            for line in range(1, lines) if are_few else ():
                (place + line * CACHE_LINE).prefetch()
        self._cursor.set(self._cursor.get() + self._pace * steps)
