"""The scheduler's code, and the process's workers: native threads, which never touch the interpreter."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Mapping
from typing import Any

from clika_core.backend import raise_if_stopped
from clika_cpu.loader.code import MappedCode, allocate_for_ever, keep_for_ever
from clika_cpu.loader.layout import SCRATCH_BYTES, Board, Header, Seat
from clika_cpu.loader.system import system

MAX_THREADS = 1024
POLL_SECONDS = 0.01
_BOARD_WORDS = Board.SEATS + MAX_THREADS * Seat.WORDS

Walk = Callable[[int, tuple[Any, ...], int, int], int]

_WORD = ctypes.c_int64
_WALK = ctypes.CFUNCTYPE(_WORD, _WORD, ctypes.py_object, _WORD, _WORD)
# It is over in microseconds, so it keeps the GIL.
_EVALUATE = ctypes.PYFUNCTYPE(_WORD, _WORD, ctypes.c_char_p, _WORD)


def usable_threads(wanted: int) -> int:
    """More threads than processors could only wait for each other."""
    return min(wanted, system.processor_count(), MAX_THREADS)


def walk_aside(walk: Walk, memory: object, values: int, arrays: tuple[Any, ...], first: int, times: int) -> int:
    """Walk on another thread, so that a stop or Ctrl-C waits only for the tasks under way, and not for a long step.

    A second Ctrl-C abandons even those, which keep `memory` alive until they end. They could not keep `times` so.
    """
    if times:
        return walk(values, arrays, first, times)
    outcomes: list[int] = []
    ended = threading.Event()

    def walk_to_the_end(_: object) -> None:
        try:
            outcomes.append(walk(values, arrays, first, 0))
        finally:
            ended.set()

    walker = threading.Thread(target=walk_to_the_end, args=[memory], daemon=True)
    try:
        walker.start()
        while not ended.wait(POLL_SECONDS):
            raise_if_stopped()
    except BaseException:
        arrays[0][: 8 * Header.WORDS].view("int64")[Header.STOP] = 1
        if walker.is_alive():
            walker.join()
        raise
    return outcomes[0]


class Scheduler:
    """The code of `jit/image/scheduler.py`. It is never freed, since the workers live in it."""

    def __init__(self, linked: Mapping[str, Any]) -> None:
        keep_for_ever(code := MappedCode(linked))
        self.address, self.work = code.address, code.exports["work"]
        self.together = code.exports["together"]
        self.walk: Walk = _WALK(code.exports["walk"])
        self.evaluate: Callable[[int, bytes, int], int] = _EVALUATE(code.exports["evaluate"])


class Workers:
    def __init__(self) -> None:
        self.board = allocate_for_ever(8 * _BOARD_WORDS)
        self._words = (_WORD * _BOARD_WORDS).from_address(self.board)
        self._reset()
        system.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        """A child process has none of the workers, and starts its own when it first needs them."""
        ctypes.memset(self.board, 0, 8 * (Board.SEATS + Seat.WORDS))
        self._lock = threading.Lock()
        #: With the calling thread.
        self.threads = 1

    def grow(self, threads: int, scheduler: Scheduler) -> None:
        """If the system refuses a thread, the others take its share."""
        with self._lock:
            for index in range(self.threads, threads):
                seat = Board.SEATS + index * Seat.WORDS
                start = self.board + 8 * seat
                ctypes.memset(start, 0, 8 * Seat.WORDS)
                self._words[seat + Seat.INDEX], self._words[seat + Seat.BOARD] = index, self.board
                self._words[seat + Seat.SCRATCH] = allocate_for_ever(SCRATCH_BYTES)
                system.start_native_thread(scheduler.work, start, start + 8 * Seat.MUTEX, start + 8 * Seat.CONDITION)
                self.threads = index + 1


WORKERS = Workers()
_schedulers: dict[bytes, Scheduler] = {}


def scheduler_of(linked: Mapping[str, Any]) -> Scheduler:
    """Each image carries the scheduler, but a process maps it once."""
    return _schedulers.get(linked["bytes"]) or _schedulers.setdefault(linked["bytes"], Scheduler(linked))
