"""Pauses Python's cycle collector while a graph is built."""

import contextlib
import gc
import os
import sys
import threading
from collections.abc import Iterator

#: New objects that are more than one in this many of the heap's blocks soon make Python scan the whole heap.
_LARGE_SHARE = 16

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
        _settle()
    finally:
        gc.enable()
        _pausing_threads.discard(threading.get_ident())


def _settle() -> None:
    """One scan now, in the place of one for each generation, of which the last two would stall later runs.

    A small graph stays young, so that it is soon freed once it is dropped.
    """
    if gc.get_count()[0] * _LARGE_SHARE > sys.getallocatedblocks():
        gc.collect()


def _resume_in_child() -> None:
    """The thread that would have ended the pause does not exist after a fork."""
    if _pausing_threads:
        _pausing_threads.clear()
        gc.enable()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_resume_in_child)
