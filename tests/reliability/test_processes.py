"""Forks, pickles, Ctrl-C and exit."""

import contextlib
import itertools
import multiprocessing
import os
import pickle
import signal
import threading
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
from support.processes import HANG_SECONDS, alone
from support.runtime import equal, model, refused
from support.service import answer, batch, network

import clika_core as clika


def in_a_fork(check):
    warnings.simplefilter("ignore", DeprecationWarning)  # Python warns of any fork with threads.
    child = multiprocessing.get_context("fork").Process(target=check, daemon=True)
    child.start()
    child.join(HANG_SECONDS / 2)
    assert child.exitcode == 0


@contextlib.contextmanager
def repeating(*actions):
    """Each action on a thread of its own."""
    stop = threading.Event()

    def repeat(action):
        while not stop.is_set():
            action()

    threads = [threading.Thread(target=repeat, args=[action]) for action in actions]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        stop.set()
        for thread in threads:
            thread.join()


def fork_during_runs():
    graph = clika.load(network())
    expected = answer(graph, 1000)

    def serve_and_close():
        assert [answer(graph, 1000) for _ in range(3)] == [expected] * 3
        graph.close()

    with repeating(*[lambda: answer(graph, 1000)] * 3):
        for _ in range(12):
            in_a_fork(serve_and_close)


def fork_during_compiles():
    """From the very first load on, which imports half of the package."""
    widths = itertools.count(20)
    with repeating(lambda: clika.load(network(next(widths))).close()):
        for width in (9, 10, 11):
            time.sleep(0.03)
            in_a_fork(lambda width=width: answer(clika.load(network(width)), 64, width))


@pytest.mark.parametrize("scenario", [fork_during_runs, fork_during_compiles])
@pytest.mark.posix
def test_a_forked_child_serves(scenario, tmp_path):
    alone(scenario, CLIKA_CACHE_DIR=str(tmp_path))


def test_a_pickle_takes_its_weights_to_a_spawned_process(tmp_path):
    onnx.save(network(), tmp_path / "model.onnx", save_as_external_data=True, location="weights")
    graph = clika.load(tmp_path / "model.onnx")
    for path in tmp_path.iterdir():
        path.unlink()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        equal(pool.submit(graph.run, [batch(5)]).result(), graph.run([batch(5)]))


def test_a_pickle_of_format_1_stays_readable():
    """It holds `y = x * [1, 2, 3]`, finalized with `threads=1`. Never write it anew: add a file for a new format."""
    graph = pickle.loads(Path(__file__).with_name("format_1.pickle").read_bytes())
    equal(graph.run([np.ones((2, 3), np.float32)]), [np.float32([[1, 2, 3]] * 2)])


def test_a_pickle_of_a_later_format_is_refused():
    state = clika.load(network()).__getstate__() | {"format": 2}
    with refused("INVALID_ARGUMENT", "format 2"):
        object.__new__(clika.ModelGraph).__setstate__(state)


MANY_STEPS = " ".join(f"v{i + 1} = MatMul(v{i}, x)" for i in range(2000))
ENDLESS = "y = Loop(n, yes, x) <body = b (int64 i, bool c, float[N,N] v) => (bool d, float[N,N] w) { %s }>"
LONG_RUNS = {
    "many steps": (f"v0 = Neg(x) {MANY_STEPS} y = Neg(v2000)", 700),
    "one step": ("y = MatMul(x, x)", 5500),
    "endless loop": (ENDLESS % "d = Identity(c) w = Neg(v)", 9),
}


def interrupt(name):
    """Time is the CPU's, so that a busy machine changes nothing."""
    text, size = LONG_RUNS[name]
    source = model(f"(float[N,N] x, int64 n) => (float[N,N] y) {{ {text} }}", yes=True)
    graph = clika.load(source, threads=1)
    small, large = [np.eye(2, dtype=np.float32), np.array(3)], [np.eye(size, dtype=np.float32), np.array(2**62)]
    expected = graph.run(small)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    start = time.process_time()
    threading.Thread(target=press_ctrl_c, args=[start + 0.2]).start()
    with pytest.raises(KeyboardInterrupt):
        graph.run(large)
    assert time.process_time() - start < 1.2
    equal(graph.run(small), expected)
    graph.close()


def press_ctrl_c(when):
    while time.process_time() < when:
        time.sleep(0.01)
    os.kill(os.getpid(), signal.SIGINT)


@pytest.mark.parametrize("name", LONG_RUNS)
@pytest.mark.posix
def test_ctrl_c_stops_a_run_within_a_second_and_the_graph_serves_on(name):
    alone(interrupt, name)


def exit_in_mid_run():
    graph, served = clika.load(network()), threading.Event()

    def serve_for_ever():
        while answer(graph, 1000):
            served.set()

    for _ in range(3):
        threading.Thread(target=serve_for_ever, daemon=True).start()
    served.wait()


def test_exit_is_clean_while_workers_and_callers_are_busy():
    alone(exit_in_mid_run)
