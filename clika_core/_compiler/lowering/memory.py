"""Places temporary buffers in one arena, by lifetime. The offsets are dimensions, so one plan serves every size."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import attrs

from clika_core._ir import dims
from clika_core._ir.dims import Dim
from clika_core._ir.loops.views import Buffer


@attrs.frozen
class MemoryPlan:
    """Buffers whose lifetimes do not meet share a slot, which is as large as the largest of them."""

    slots: dict[Buffer, int]
    #: For each slot, the sizes in bytes that it must hold.
    demands: Sequence[Sequence[Dim]]

    def offsets(self, sizes: Iterable[int], alignment: int) -> list[int]:
        """Where each slot starts, and then where the last ends, given the values of all `demands` in order."""
        values, offsets = iter(sizes), [0]
        for demands in self.demands:
            largest = max([next(values) for _ in demands])
            offsets.append(offsets[-1] + -(-largest // alignment) * alignment)
        return offsets


def plan_memory(steps: Sequence[Sequence[Buffer]], loops: Iterable[range] = ()) -> MemoryPlan:
    """Give each temporary buffer a slot in one arena. Buffers share a slot only if their lifetimes do not meet.

    `steps` lists, in execution order, the temporary buffers that each step reads or writes. The plan holds for all
    sizes. Each of `loops` has the positions of steps that repeat: a buffer that is used both inside and outside one
    lives throughout it.
    """
    steps = _spanning(steps, loops)
    last_use = {buffer: step for step, buffers in enumerate(steps) for buffer in buffers}
    slots: dict[Buffer, int] = {}
    demands: list[dict[Dim, None]] = []
    capacities: list[int] = []
    free: list[int] = []
    for step, buffers in enumerate(steps):
        for buffer in (buffer for buffer in buffers if buffer not in slots):
            size = buffer.size * buffer.dtype.itemsize
            need = dims.nominal(size)
            if not free:
                free.append(len(demands))
                demands.append({})
                capacities.append(0)
            # The slot that grows least; among those the one freed last, which is still in cache.
            slot = min(reversed(free), key=lambda slot: (max(need - capacities[slot], 0), capacities[slot] > 4 * need))
            free.remove(slot)
            slots[buffer], capacities[slot] = slot, max(capacities[slot], need)
            demands[slot][size] = None
        free += [slots[buffer] for buffer in dict.fromkeys(buffers) if last_use[buffer] == step]
    return MemoryPlan(slots, [_largest_only(list(sizes)) for sizes in demands])


def _spanning(steps: Sequence[Sequence[Buffer]], loops: Iterable[range]) -> Sequence[Sequence[Buffer]]:
    spanning = list(steps)
    for loop in loops:
        outside = {buffer for buffers in (*steps[: loop.start], *steps[loop.stop :]) for buffer in buffers}
        lasting = [buffer for step in loop for buffer in steps[step] if buffer in outside]
        for end in (loop[0], loop[-1]):
            spanning[end] = list(dict.fromkeys((*spanning[end], *lasting)))
    return spanning


def _largest_only(sizes: list[Dim]) -> list[Dim]:
    static = [size for size in sizes if isinstance(size, int)]
    return [size for size in sizes if not isinstance(size, int)] + sorted(static)[-1:]
