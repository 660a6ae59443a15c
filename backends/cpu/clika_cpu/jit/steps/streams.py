"""Reads a large matrix once, at the speed of memory. A core gets more from a few long streams than from one."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import attrs

from clika_cpu.jit.codegen.step_function import StepFunction, ceildiv
from clika_cpu.jit.codegen.values import U8, Index, Pointer
from clika_cpu.jit.steps.lookahead import CACHE_LINE, LONE_DISTANCE

#: Each task starts its streams anew, so it reads at least about this many bytes.
TASK_BYTES = 1 << 20
MOST_TASKS_PER_THREAD = 16
#: How far ahead of its use a stream is fetched on AMD's cores, where more disturbs their own fetching.
NEAR_DISTANCE = 1024


def count_parts(k: StepFunction, panels: Index, size: Index, cycles: Index) -> Index:
    """Into how many tasks to cut the panels of a product, which reads `size` bytes of weights."""
    threads = k.threads_for(cycles)
    return k.min(threads * k.min(ceildiv(size, threads * TASK_BYTES), MOST_TASKS_PER_THREAD), panels)


@attrs.frozen
class Round:
    """One panel of each stream: `count` of them, from `first` on, that lie `spacing` apart."""

    k: StepFunction
    first: Index
    count: Index
    spacing: Index

    def panel(self, stream: Index) -> Index:
        return self.first + stream * self.spacing

    def padded(self, streams: int) -> list[Index]:
        """The panels, with the last one again for each stream that has ended."""
        return [self.panel(self.k.min(stream, self.count - 1)) for stream in range(streams)]


def rounds(k: StepFunction, panels: Index, part: Index, parts: Index, streams: int) -> Iterator[Round]:
    """Loop over one task's part of the panels."""
    begin, end = (panels * n // k.max(parts, 1) for n in (part, part + 1))
    spacing = ceildiv(end - begin, streams)
    for first in k.loop(begin, begin + spacing):
        yield Round(k, first, ceildiv(end - first, spacing), spacing)


class SideBySide:
    """Fetches ahead in several streams, each of which moves on by `step_bytes` for a step along the depth."""

    def __init__(self, starts: Sequence[Pointer], step_bytes: int) -> None:
        self._starts, self._step_bytes, self._done = starts, step_bytes, starts[0].f.variable(0)

    def advance(self, steps: int) -> None:
        done = self._done.get()
        for start in self._starts:
            fetch_ahead(start.to(U8) + done, steps * self._step_bytes)
        self._done.set(done + steps * self._step_bytes)


def fetch_ahead(place: Pointer, size: int, slower: int = 1) -> None:
    """For a stream that moves on by `size` bytes. One that is `slower` than its neighbours needs less of a lead."""
    is_zen = place.f.target.is_zen
    distance = (NEAR_DISTANCE if is_zen else LONE_DISTANCE) // slower
    for line in range(0, size, CACHE_LINE):
        (place.to(U8) + (distance + line)).prefetch(level=1 if is_zen else 2)
