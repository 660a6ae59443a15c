"""Pauses Python's cycle collector while a graph is built."""

import contextlib
import gc
import os
import threading
from collections.abc import Iterator

_pausing_threads: set[int] = set()


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Every new node stays alive, so collections find nothing, yet they take over half the time for a large graph."""
    if not gc.isenabled():
        yield
        return
    _pausing_threads.add(threading.get_ident())
    try:
        gc.disable()
        yield
    finally:
        gc.enable()
        _pausing_threads.discard(threading.get_ident())


def _resume_in_child() -> None:
    """The thread that would have ended the pause does not exist after a fork."""
    if _pausing_threads:
        _pausing_threads.clear()
        gc.enable()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_resume_in_child)
