"""After a fork only one thread lives on, so the locks and counts that the others held must start over."""

import contextlib
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any, Protocol

from clika_core._system import system

PATIENCE_SECONDS = 5


class ForkAware(Protocol):
    def _after_fork(self) -> None: ...


_watched: weakref.WeakSet[ForkAware] = weakref.WeakSet()
_door = threading.RLock()
_compiling: list[int] = []
_locks: list[AbstractContextManager[Any]] = []
_held = contextlib.ExitStack()


def watch(target: ForkAware) -> None:
    _watched.add(target)


def hold_across_fork(lock: AbstractContextManager[Any]) -> None:
    """Have every fork take this lock, so that no child inherits what it protects in a half-changed state."""
    _locks.append(lock)


@contextlib.contextmanager
def postponed() -> Iterator[None]:
    """A fork waits for this block, which may hold the interpreter's own locks: those of an import, for one."""
    thread = threading.get_ident()
    with contextlib.nullcontext() if thread in _compiling else _door:
        _compiling.append(thread)
    try:
        yield
    finally:
        _compiling.remove(thread)


def _prepare() -> None:
    _door.acquire()
    _held.callback(_door.release)
    deadline = time.monotonic() + PATIENCE_SECONDS
    while {*_compiling} - {threading.get_ident()} and time.monotonic() < deadline:
        time.sleep(0.001)
    for lock in _locks:
        _held.enter_context(lock)


def _resume() -> None:
    _held.pop_all().close()


def _reset() -> None:
    _compiling[:] = [thread for thread in _compiling if thread == threading.get_ident()]
    _resume()
    for target in list(_watched):
        target._after_fork()


system.register_at_fork(before=_prepare, after_in_parent=_resume, after_in_child=_reset)
