"""The process's one pool of worker threads. They are native threads, which never touch the interpreter."""

from __future__ import annotations

import ctypes
import os
import queue
import threading
from collections.abc import Callable
from typing import Any

from clika_cpu.jit.codegen.kernel import SCRATCH_BYTES
from clika_cpu.jit.runtime import linking, scheduler
from clika_cpu.jit.runtime.scheduler import SEAT_WORDS, Pool, Seat
from clika_cpu.jit.target import Target

MAX_THREADS = 1024
_WORDS = Pool.SEATS + MAX_THREADS * SEAT_WORDS

Walk = Callable[[int, tuple[Any, ...], int, int], int]

_libc = ctypes.CDLL(None)
_libc.aligned_alloc.restype = ctypes.c_void_p


def _allocate_for_ever(size: int) -> int:
    """Workers outlive the interpreter's objects."""
    if not (address := _libc.aligned_alloc(ctypes.c_size_t(4096), ctypes.c_size_t(-(-size // 4096) * 4096))):
        raise MemoryError("no memory for the worker threads")
    return address


def usable_threads(wanted: int) -> int:
    """More threads than processors could only wait for each other."""
    processors = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(wanted, processors, MAX_THREADS)


def walk_aside(walk: Walk, memory: object, values: int, arrays: tuple[Any, ...], first: int, times: int) -> int:
    """Walk on another thread, so that Ctrl-C need not wait for a long step.

    An abandoned walk ends with that step, and keeps `memory` alive until then. It could not keep `times` so.
    """
    if times or threading.current_thread() is not threading.main_thread():
        return walk(values, arrays, first, times)
    outcome: queue.SimpleQueue[int] = queue.SimpleQueue()
    threading.Thread(target=lambda _: outcome.put(walk(values, arrays, first, 0)), args=[memory], daemon=True).start()
    return outcome.get()


class Workers:
    def __init__(self) -> None:
        target = Target.host()
        (self._code,) = linking.load({"pool": lambda: scheduler.source(target)}, target, scheduler.EXPORTS).values()
        self._code._dispose = lambda: None
        signature = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.py_object, ctypes.c_int64, ctypes.c_int64)
        self.walk: Walk = signature(self._code["walk"])
        self.together: int = self._code["together"]
        self.chained: int = self._code["chained"]
        self.address = _allocate_for_ever(8 * _WORDS)
        self._words = (ctypes.c_int64 * _WORDS).from_address(self.address)
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        """A child process has none of the workers, and starts its own when it first needs them."""
        ctypes.memset(self.address, 0, 8 * (Pool.SEATS + getattr(self, "threads", MAX_THREADS) * SEAT_WORDS))
        self._lock = threading.Lock()
        #: With the calling thread.
        self.threads = 1

    def grow(self, threads: int) -> None:
        """If the system refuses a thread, the others take its share."""
        with self._lock:
            for index in range(self.threads, threads):
                seat = Pool.SEATS + index * SEAT_WORDS
                self._words[seat + Seat.INDEX], self._words[seat + Seat.POOL] = index, self.address
                self._words[seat + Seat.SCRATCH] = _allocate_for_ever(SCRATCH_BYTES)
                start, mutex, condition = (self._at(seat + word) for word in (0, Seat.MUTEX, Seat.CONDITION))
                _libc.pthread_mutex_init(mutex, None)
                _libc.pthread_cond_init(condition, None)
                _libc.pthread_create(ctypes.byref(ctypes.c_void_p()), None, ctypes.c_void_p(self._code["work"]), start)
                self.threads = index + 1

    def _at(self, word: int) -> ctypes.c_void_p:
        return ctypes.c_void_p(self.address + 8 * word)


_pools: list[Workers] = []


def workers() -> Workers:
    """Threads that race to make the pool all get the first one; the others never start a worker."""
    if not _pools:
        _pools.append(Workers())
    return _pools[0]
