"""`run_async`: a run on one of the graph's threads, as an asyncio task sees it."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from numpy import ndarray

from clika_core._runtime.state.state import State, tentative
from clika_core._stopping import Stop
from clika_core._types import ExecutionOptions, timeout_of

if TYPE_CHECKING:
    from clika_core._runtime.model_graph import ModelGraph


async def run_async(
    graph: ModelGraph, inputs: Any, bound_outputs: Any, options: ExecutionOptions | None, state: State | None
) -> list[Any]:
    # The task may be cancelled after its run has ended. So the state moves on here, and not on the run's thread.
    with contextlib.nullcontext() if state is None else tentative(state) as draft:
        return await _AwaitedRun(graph, inputs, bound_outputs, options, draft).results()


class _AwaitedRun:
    """A job for the graph's queue. `results` runs on the event loop, and the call itself on the queue's thread."""

    def __init__(
        self, graph: ModelGraph, inputs: Any, bound: Any, options: ExecutionOptions | None, state: State | None
    ) -> None:
        self._graph, self._engine, self._queue = graph, graph._finalized(), graph._queue
        self._inputs, self._bound, self._options, self._state = inputs, bound, options, state
        self._loop, self._context = asyncio.get_running_loop(), contextvars.copy_context()
        self._results: list[Any] = []
        self._errors: list[BaseException] = []
        self._records: dict[str, Any] = {}
        self._has_ended = False
        # A task's `cancel` cancels the future that it awaits at once, so the run stops even if the loop is busy.
        self._awaited = first = self._loop.create_future()
        self._timeout = timeout_of(options)
        self._stop = Stop(self._timeout, lambda: first.cancelled() or first.get_loop().is_closed())

    async def results(self) -> list[Any]:
        self._queue.put(self)
        timer = None if self._timeout is None else self._loop.call_later(self._timeout, self._expire)
        try:
            await self._awaited
        except asyncio.CancelledError:
            await self._wait_until_stopped()
            self._results, self._errors = [], []
            raise
        finally:
            if timer is not None:
                timer.cancel()
        if self._errors:
            raise self._errors.pop()  # Its traceback refers to this object, which must not refer back.
        vars(self._engine.local).update(self._records)
        return self._results

    def __call__(self) -> None:
        try:
            self._results = self._context.run(self._stop.run, self._run)
        except BaseException as error:
            self._errors.append(error)
        with contextlib.suppress(RuntimeError):  # The loop was closed, so nobody waits.
            self._loop.call_soon_threadsafe(self._end)

    def _run(self) -> list[Any]:
        """A device's current stream belongs to a thread, so only waiting orders this run with its caller's work."""
        engine = self._engine = self._graph._finalized()
        on_device = not engine.device.is_host and not (_are_on_host(self._inputs) and _are_on_host(self._bound))
        if on_device:
            engine.device.synchronize_all()
        try:
            results = self._graph.run(self._inputs, self._bound, options=self._options, state=self._state)
        finally:
            self._records = vars(engine.local).copy()
            vars(engine.local).clear()
        if not engine.device.is_host:
            engine.device.synchronize(engine.stream)
        self._records.pop("options", None)
        return results

    async def _wait_until_stopped(self) -> None:
        """Through further cancellations too: the caller may reuse its arrays as soon as the task raises."""
        if not self._queue.withdraw(self):
            while not self._has_ended:
                self._awaited = self._loop.create_future()
                with contextlib.suppress(asyncio.CancelledError):
                    await self._awaited

    def _expire(self) -> None:
        """A run that has started watches its own deadline."""
        if self._queue.withdraw(self):
            self._errors.append(self._stop.timed_out())
            self._end()

    def _end(self) -> None:
        self._has_ended = True
        if not self._awaited.done():
            self._awaited.set_result(None)


def _are_on_host(values: Any) -> bool:
    values = values.values() if isinstance(values, Mapping) else values if isinstance(values, list | tuple) else ()
    return all(isinstance(value, ndarray) for value in values)
