"""`run_async`: a run on one of the graph's threads, as an asyncio task sees it.

asyncio is imported inside the methods, since it would slow down the start of every program that does not use it.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from numpy import ndarray

from clika_core._stopping import Stop
from clika_core._types import timeout_of

if TYPE_CHECKING:
    import asyncio

    from clika_core._runtime.engine import Engine
    from clika_core._runtime.run_queue import RunQueue


class AwaitedRun:
    """A job for the graph's queue. `results` runs on the event loop, and the call itself on the queue's thread."""

    _results: list[Any]
    _error: BaseException | None = None
    #: Those of the executor, which are made on the queue's thread and read on the event loop's.
    _records: Mapping[str, Any] = {}
    _has_ended = False

    def __init__(self, run: functools.partial[list[Any]], engine: Callable[[], Engine], queue: RunQueue) -> None:
        """`run` is the graph's, with its arguments. `engine` gives the graph's, which may change during the wait."""
        import asyncio

        self._call, self._current_engine, self._engine, self._queue = run, engine, engine(), queue
        self._loop, self._context = asyncio.get_running_loop(), contextvars.copy_context()
        self._awaited = self._loop.create_future()
        self._timeout = timeout_of(run.keywords["options"])
        self._stop = Stop(self._timeout, functools.partial(_is_unwanted, self._awaited))

    async def results(self) -> list[Any]:
        import asyncio

        self._queue.put(self)
        timer = None if self._timeout is None else self._loop.call_later(self._timeout, self._expire)
        try:
            await self._awaited
            if self._error is not None:
                raise self._error
            vars(self._engine.local).update(self._records)
            return self._results
        except asyncio.CancelledError:
            # Through further cancellations too: the caller may reuse its arrays as soon as the task raises.
            has_started = not self._queue.withdraw(self)
            while has_started and not self._has_ended:
                self._awaited = self._loop.create_future()
                with contextlib.suppress(asyncio.CancelledError):
                    await self._awaited
            raise
        finally:
            self._results, self._error = [], None  # An error's traceback keeps this object alive.
            if timer is not None:
                timer.cancel()

    def __call__(self) -> None:
        try:
            self._results = self._context.run(self._stop.run, self._run)
        except BaseException as error:
            self._error = error
        with contextlib.suppress(RuntimeError):  # The loop was closed, so nobody waits.
            self._loop.call_soon_threadsafe(self._end)

    def _run(self) -> list[Any]:
        engine = self._engine = self._current_engine()
        device, records = engine.device, vars(engine.local)
        # A current stream belongs to a thread, so only waiting can order this run with its caller's work.
        if not device.is_host and not all(map(_are_on_host, self._call.args)):
            device.synchronize_all()
        records.clear()
        results = self._call()
        self._records = records.copy()
        if not device.is_host:
            device.synchronize(engine.stream)
        return results

    def _expire(self) -> None:
        """A run that has started watches its own deadline."""
        if self._queue.withdraw(self):
            self._error = self._stop.timed_out()
            self._end()

    def _end(self) -> None:
        self._has_ended = True
        if not self._awaited.done():
            self._awaited.set_result(None)


def _is_unwanted(awaited: asyncio.Future[None]) -> bool:
    """A task's `cancel` cancels the future that it awaits at once, so the run stops even if the event loop is busy."""
    return awaited.cancelled() or awaited.get_loop().is_closed()


def _are_on_host(values: Any) -> bool:
    values = values.values() if isinstance(values, Mapping) else values if isinstance(values, list | tuple) else ()
    return all(isinstance(value, ndarray) for value in values)
