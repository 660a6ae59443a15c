"""Stops a run at its deadline or on request. The run itself looks for the reason, wherever it can end safely."""

from __future__ import annotations

import contextlib
import contextvars
import math
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from clika_core._errors import ClikaError, Status

#: How often a run that only waits looks whether it should stop.
POLL_SECONDS = 0.01

T = TypeVar("T")


class Stopped(BaseException):
    """Unwinds a run. Like KeyboardInterrupt it is no Exception, so that nobody takes it for a fault and falls back."""


class Stop:
    """What may end one run early. The `timeout` counts from now. A run inside another stops with it."""

    __slots__ = ("_deadline", "_is_cancelled", "_outer", "_timeout", "deaf_until")

    def __init__(self, timeout: float | None = None, is_cancelled: Callable[[], bool] = bool) -> None:
        self._timeout, self._is_cancelled, self._outer = timeout, is_cancelled, current_stop.get()
        self._deadline = math.inf if timeout is None else time.monotonic() + timeout
        self.deaf_until = 0.0

    def run(self, call: Callable[[], T]) -> T:
        """Its result, or else a ClikaError, which keeps none of the stopped run's memory alive."""
        token = current_stop.set(self)
        try:
            self.raise_if_due()
            return call()
        except Stopped:
            if self._outer is not None and self._outer._is_due():
                raise
        finally:
            current_stop.reset(token)
        raise self.timed_out() if time.monotonic() >= self._deadline else cancelled()

    def raise_if_due(self) -> None:
        if self._is_due() and time.monotonic() >= self.deaf_until:
            raise Stopped

    def timed_out(self) -> ClikaError:
        return ClikaError(Status.DEADLINE_EXCEEDED, f"the run was stopped after its timeout of {self._timeout} s")

    def _is_due(self) -> bool:
        is_late = time.monotonic() >= self._deadline
        return is_late or self._is_cancelled() or (self._outer is not None and self._outer._is_due())


current_stop: contextvars.ContextVar[Stop | None] = contextvars.ContextVar("stop", default=None)


def cancelled() -> ClikaError:
    return ClikaError(Status.CANCELLED, "the run was cancelled")


def raise_if_stopped() -> None:
    """End the run that called this kernel, program or compiler, if it was cancelled or is past its timeout.

    Call it every few milliseconds of long work, on the thread that clika called. What it raises is no `Exception`, as
    with Ctrl-C: let it pass, and leave nothing running. In any other run, and outside one, it does nothing.
    """
    if (stop := current_stop.get()) is not None:
        stop.raise_if_due()


def holding(lock: Any) -> AbstractContextManager[Any]:
    """`with holding(lock)` is `with lock`, but the run can be stopped while it waits."""
    return lock if current_stop.get() is None else _holding_stoppably(lock)


@contextlib.contextmanager
def _holding_stoppably(lock: Any) -> Iterator[None]:
    while not lock.acquire(timeout=POLL_SECONDS):
        raise_if_stopped()
    try:
        yield
    finally:
        lock.release()


class Grace:
    """Lets work end that every run needs, such as a compilation, although each run's timeout is too short for it.

    An attempt cannot be stopped until it has had twice the time of the last one that was.
    """

    def __init__(self) -> None:
        self._seconds = 0.0

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        stop, start = current_stop.get() or Stop(), time.monotonic()
        stop.deaf_until = start + self._seconds
        try:
            yield
            self._seconds = 0.0
        except Stopped:
            self._seconds = 2 * (time.monotonic() - start)
            raise
        finally:
            stop.deaf_until = 0.0
