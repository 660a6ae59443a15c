"""The threads on which one graph's asynchronous runs take their turns."""

from __future__ import annotations

import threading
import time
from collections import OrderedDict
from collections.abc import Callable

from clika_core._errors import ClikaError, Status
from clika_core._runtime.threads import available_cpus

#: With two, one long run does not hold up all the others. With many, an event loop would wait long for the GIL.
FEWEST_THREADS, MOST_THREADS = 2, 16
IDLE_SECONDS = 2
#: If this many jobs came during its last one, a thread pauses, and leaves the GIL to whoever is filling the queue.
BURST_JOBS, PAUSE_SECONDS = 32, 0.002

#: It must not raise.
Job = Callable[[], None]


class RunQueue:
    """Starts jobs in order, on about one thread for each core, so that only so many runs hold memory at once.

    Unlike concurrent.futures it takes a job in a microsecond or two, which matters to an event loop that gets a
    thousand at once. Its threads end when they are idle, and do not keep the process from exiting.
    """

    def __init__(self) -> None:
        self._jobs: OrderedDict[Job, None] = OrderedDict()
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._threads: set[threading.Thread] = set()
        self._idle = self._limit = 0
        self._is_closed = False

    def put(self, job: Job) -> None:
        with self._lock:
            self._limit = self._limit or min(max(available_cpus(), FEWEST_THREADS), MOST_THREADS)
            if len(self._jobs) >= self._idle and len(self._threads) < self._limit:
                self._add_thread()
            self._jobs[job] = None
            if len(self._jobs) <= self._idle:
                self._changed.notify()

    def withdraw(self, job: Job) -> bool:
        """Whether it was still waiting, and so will never start."""
        with self._lock:
            was_waiting = job in self._jobs
            self._jobs.pop(job, None)
            return was_waiting

    def close(self) -> None:
        """Wait until every job is done, and the threads are gone."""
        with self._lock:
            self._is_closed = True
            self._changed.notify_all()
            threads = self._threads - {threading.current_thread()}
        for thread in threads:
            thread.join()

    def _add_thread(self) -> None:
        thread = threading.Thread(target=self._serve, name="clika run_async", daemon=True)
        try:
            thread.start()
        except RuntimeError as error:
            if not self._threads:
                raise ClikaError(Status.RESOURCE_EXHAUSTED, f"run_async needs a thread: {error}") from error
        else:
            self._threads.add(thread)

    def _serve(self) -> None:
        backlog = 0
        while (job := self._next()) is not None:
            earlier, backlog = backlog, len(self._jobs)
            if backlog > earlier + BURST_JOBS:
                time.sleep(PAUSE_SECONDS)
            job()
            del job  # An idle thread must not keep a graph or its inputs alive.

    def _next(self) -> Job | None:
        with self._lock:
            self._idle += 1
            self._changed.wait_for(lambda: self._jobs or self._is_closed, IDLE_SECONDS)
            self._idle -= 1
            if self._jobs:
                return self._jobs.popitem(last=False)[0]
            self._threads.discard(threading.current_thread())
            return None
