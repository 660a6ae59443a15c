"""Queued work cannot be taken back, so a run that may be stopped queues only a little at a time."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

from clika_core._stopping import current_stop, raise_if_stopped
from clika_core.gpu._device import Accelerator
from clika_core.gpu._executable import Call

#: A run that took less is queued whole from then on, since each wait leaves the device idle for a moment.
BRIEF_SECONDS = 0.05
MOST_CALLS_AT_ONCE = 16


class Pace:
    """How the calls for one set of sizes are queued."""

    def __init__(self) -> None:
        self._is_brief = False

    @property
    def is_needed(self) -> bool:
        return not self._is_brief and current_stop.get() is not None

    def enqueue(self, calls: Sequence[Call], enqueue: Callable[[Sequence[Call]], None], device: Accelerator) -> None:
        """In batches, which grow for as long as they are quick."""
        done, count, start = 0, 1, time.perf_counter()
        while done < len(calls):
            raise_if_stopped()
            before = time.perf_counter()
            enqueue(calls[done : done + count])
            device.synchronize()
            done += count
            was_quick = time.perf_counter() - before < BRIEF_SECONDS / 2
            count = min(2 * count, MOST_CALLS_AT_ONCE) if was_quick else 1
        self._is_brief = time.perf_counter() - start < BRIEF_SECONDS
