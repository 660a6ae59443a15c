"""run_async. `benchmarks/service.py` measures how long the event loop stalls."""

import asyncio
import contextlib
import gc
import multiprocessing
import threading
import warnings
import weakref

import numpy as np
import pytest
from support import accelerators
from support.processes import HANG_SECONDS, MB, alone, resident_bytes
from support.runtime import W, affine, equal, floats, refused
from support.stopping import FOR_EVER, counting_loop, gated

import clika_core as clika
from clika_core._runtime import run_queue

X = floats(4)


@pytest.fixture(autouse=True)
def two_threads(monkeypatch):
    monkeypatch.setattr(run_queue, "MOST_THREADS", 2)


async def started(gate, call):
    """The task of a run that is now inside the gate."""
    task = asyncio.ensure_future(call)
    await asyncio.to_thread(gate.wait_for_a_run)
    return task


@pytest.mark.parametrize("device", ["cpu", "opencl"])
def test_it_takes_what_run_takes_and_refuses_what_run_refuses(device):
    graph, x, y = clika.load(affine(), accelerators.usable(device)), floats(2, 3), np.zeros((2, 3), np.float32)

    async def main():
        results = await graph.run_async({"x": x, "b": x}, {"y": y}, options=clika.ExecutionOptions(profile=True))
        equal(results, [x * W, x * W + x])
        assert results[0] is y and graph.executor.profile
        for arguments in {"inputs": [x]}, {"inputs": [x, x], "options": 3}, {"inputs": [x, x], "state": 3}:
            with refused("INVALID_ARGUMENT"):
                await graph.run_async(**arguments)
        graph.close()
        with refused("FAILED_PRECONDITION"):
            await graph.run_async([x, x])

    asyncio.run(main())


def thousand_calls(jit):
    graph = clika.load(counting_loop(), jit=jit)

    async def call(number):
        x = np.full(10_000, number, np.float32)
        inputs.append(weakref.ref(x))
        if number % 3:
            equal(await graph.run_async([x, np.array(number % 7)]), [x + number % 7])
        elif number % 2:
            with refused("DEADLINE_EXCEEDED"):
                await graph.run_async([x, FOR_EVER], options=clika.ExecutionOptions(timeout=number / 5000))
        else:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(graph.run_async([x, FOR_EVER]), number / 5000)
        threads.append(threading.active_count())

    async def main():
        await asyncio.gather(*map(call, range(1000)))

    sizes = []
    for _ in range(3):
        inputs, threads = [], []
        asyncio.run(main())
        gc.collect()
        sizes.append(resident_bytes())
        assert len(threads) == 1000 and max(threads) <= 1 + run_queue.MOST_THREADS
    graph.close()
    assert not any(x() is not None for x in inputs) and threading.active_count() == 1
    assert sizes[2] - sizes[0] < 30 * MB


@pytest.mark.parametrize("jit", [True, False])
@pytest.mark.posix
def test_a_thousand_calls_of_which_a_third_are_stopped_leave_right_answers_and_no_leak(jit):
    alone(thousand_calls, jit)


def test_a_cancelled_task_raises_only_once_its_run_has_ended():
    async def main():
        task = await started(gate, graph.run_async([X]))
        for _ in range(3):
            task.cancel()
            await asyncio.sleep(0.01)
        assert not task.done()
        gate.open.set()
        with pytest.raises(asyncio.CancelledError):
            await task

    with gated(polls=False) as gate:
        graph = clika.load(gate.model)
        asyncio.run(main())


def test_a_state_moves_on_only_if_the_task_gives_results():
    async def main():
        task = await started(gate, graph.run_async({}, state=state))
        with refused("FAILED_PRECONDITION", "in use"):
            await graph.run_async({}, state=state)
        # The run succeeds while the event loop is blocked, and only then is the task cancelled.
        gate.open.set()
        graph._queue.close()
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        equal([state["x"]], [X])
        await graph.run_async({}, state=state)
        equal([state["x"]], [X + 1])

    with gated() as gate:
        graph = clika.load(gate.model)
        state = graph.new_state({"x": "y"}, {"x": X})
        asyncio.run(main())


def test_calls_wait_their_turn_and_the_wait_counts_against_their_timeout():
    async def main():
        running = [await started(gate, graph.run_async([X])) for _ in range(2)]
        waiting = asyncio.ensure_future(graph.run_async([X + 1]))
        with refused("DEADLINE_EXCEEDED"):
            await graph.run_async([X], options=clika.ExecutionOptions(timeout=0.02))
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(graph.run_async([X]), 0.02)
        assert not gate.entered.acquire(blocking=False)
        gate.open.set()
        equal([y for (y,) in await asyncio.gather(*running, waiting)], [X + 1, X + 1, X + 2])
        assert len(gate.threads) == 2

    with gated() as gate:
        graph = clika.load(gate.model)
        asyncio.run(main())


def test_close_waits_for_running_calls_and_refuses_those_that_have_not_started():
    async def main():
        cancelled, running = [await started(gate, graph.run_async([X])) for _ in range(2)]
        waiting = asyncio.ensure_future(graph.run_async([X]))
        await asyncio.sleep(0)
        closing = asyncio.ensure_future(asyncio.to_thread(graph.close))
        while not graph.is_empty:
            await asyncio.sleep(0.001)
        cancelled.cancel()
        with refused("FAILED_PRECONDITION"):
            await waiting
        gate.open.set()
        equal(await running, [X + 1])
        await closing
        assert cancelled.cancelled() and not any(thread.is_alive() for thread in gate.threads)

    with gated() as gate:
        graph = clika.load(gate.model)
        asyncio.run(main())


def test_cancelling_stops_a_run_even_if_the_event_loop_then_blocks():
    async def main():
        task = await started(gate, graph.run_async([X]))
        task.cancel()
        graph.close()
        with pytest.raises(asyncio.CancelledError):
            await task

    with gated() as gate:
        graph = clika.load(gate.model)
        asyncio.run(main())


def test_a_run_stops_when_its_event_loop_is_closed():
    with gated() as gate, contextlib.closing(asyncio.new_event_loop()) as loop:
        graph = clika.load(gate.model)
        loop.set_exception_handler(lambda *_: None)
        task = loop.run_until_complete(started(gate, graph.run_async([X])))
        loop.close()
        graph.close()
        assert not task.done() and not any(thread.is_alive() for thread in gate.threads)


def fork_and_exit_with_calls_pending():
    graph, loop = clika.load(counting_loop()), asyncio.new_event_loop()
    equal(asyncio.run(graph.run_async([X, np.array(1)])), [X + 1])
    pending = [loop.create_task(graph.run_async([X, FOR_EVER])) for _ in range(run_queue.MOST_THREADS + 1)]
    loop.run_until_complete(asyncio.sleep(0.05))

    def serve_and_close():
        equal(asyncio.run(graph.run_async([X, np.array(2)])), [X + 2])
        graph.close()

    warnings.simplefilter("ignore", DeprecationWarning)  # Python warns of any fork with threads.
    child = multiprocessing.get_context("fork").Process(target=serve_and_close, daemon=True)
    child.start()
    child.join(HANG_SECONDS / 2)
    assert child.exitcode == 0 and not any(task.done() for task in pending)
    loop.set_exception_handler(lambda *_: None)  # It would report the tasks that never ended.


@pytest.mark.posix
def test_a_forked_child_serves_and_the_process_exits_although_calls_are_pending():
    alone(fork_and_exit_with_calls_pending)
