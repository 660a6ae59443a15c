"""Timeouts. Most runs here would take many seconds, or for ever, if they did not stop."""

import contextlib
import gc
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import accelerators
from support.runtime import affine, equal, floats, model, refused, serves_affine
from support.stopping import FOR_EVER, Gate, counting_loop, gated

import clika_core as clika
from clika_core import _stopping
from clika_core.backend import raise_if_stopped
from clika_cpu import loader
from clika_cpu.jit.image import objects
from clika_cpu.loader.layout import Header

BRIEFLY = clika.ExecutionOptions(timeout=0.05)
EXCEEDED = "DEADLINE_EXCEEDED"


@pytest.mark.parametrize("settings", [{}, {"jit": False}, {"memory_limit": 1 << 20}, {"device": "opencl"}], ids=str)
@pytest.mark.parametrize("profile", [False, True])
@pytest.mark.filterwarnings("ignore:.*these run on the CPU")
def test_an_endless_loop_stops_and_the_graph_serves_on(settings, profile):
    accelerators.usable(settings.get("device", "cpu"))
    graph, x = clika.load(counting_loop(), **settings), floats(4)
    equal(graph.run([x, np.array(3)]), [x + 3])
    with refused(EXCEEDED, "0.05"):
        graph.run([x, FOR_EVER], options=clika.ExecutionOptions(timeout=0.05, profile=profile))
    equal(graph.run([x, np.array(5)], options=clika.ExecutionOptions(timeout=1000)), [x + 5])


@pytest.mark.parametrize(("device", "jit"), [("cpu", True), ("cpu", False), ("opencl", True)])
def test_a_run_stops_between_its_steps(device, jit):
    accelerators.usable(device)
    steps = " ".join(f"v{i + 1} = MatMul(v{i}, x)" for i in range(200))
    source = model(f"(float[N,N] x) => (float[N,N] y) {{ v0 = Neg(x) {steps} y = Neg(v200) }}")
    graph, eye = clika.load(source, device, jit=jit), np.eye(2, dtype=np.float32)
    y = np.full((1200, 1200), 7, np.float32)
    with refused(EXCEEDED):
        graph.run([np.eye(1200, dtype=np.float32)], [y], options=BRIEFLY)
    assert (y == 7).all()
    equal(graph.run([eye], options=clika.ExecutionOptions(timeout=1000)), [eye])


ONE_STEP = {
    "product": ("y = MatMul(x, x)", (4000, 4000)),
    "reduction": (
        "a = Unsqueeze(x, zero) b = Unsqueeze(x, one) d = Sub(a, b) e = Abs(d) y = ReduceSum<keepdims=0>(e, two)",
        (3000, 3000),
    ),
    "recurrence": ("a = Unsqueeze(x, one) y = RNN<hidden_size=1024>(a, w, r)", (12_000, 4)),
}


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("name", ONE_STEP)
def test_one_long_step_stops_between_its_tasks(name, threads, monkeypatch):
    text, shape = ONE_STEP[name]
    constants = {"zero": [0], "one": [1], "two": [2], "w": floats(1, 1024, 4) / 99, "r": floats(1, 1024, 1024) / 999}
    ends = "(float[N,4] x) => (float[N,1,1,H] y)" if name == "recurrence" else "(float[N,M] x) => (float[N,K] y)"
    graph, small = clika.load(model(f"{ends} {{ {text} }}", **constants), threads=threads), floats(4, 4)
    expected, walks, walk_aside = graph.run([small]), [], loader.program.walk_aside

    def watched(walk, memory, values, arrays, first, times):
        walks.append((arrays[0], arrays[-1]))
        arrays[-1].fill(np.nan)
        return walk_aside(walk, memory, values, arrays, first, times)

    monkeypatch.setattr(loader.program, "walk_aside", watched)
    with refused("CANCELLED"):
        _stopping.Stop(is_cancelled=lambda: bool(walks)).run(lambda: graph.run([np.ones(shape, np.float32)]))
    ((arena, output),) = walks
    assert arena[: 8 * Header.WORDS].view(np.int64)[Header.STOP] and np.isnan(output).any()
    equal(graph.run([small]), expected)


def test_a_stopped_run_frees_its_memory_although_its_error_is_kept(monkeypatch):
    graph, arenas, new_arena = clika.load(counting_loop()), [], loader.memory.Memory.new_arena

    def watched(*arguments):
        arenas.append(weakref.ref(arena := new_arena(*arguments)))
        return arena

    monkeypatch.setattr(loader.memory.Memory, "new_arena", watched)
    gc.disable()
    try:
        with pytest.raises(clika.ClikaError) as caught:
            graph.run([floats(4), FOR_EVER], options=BRIEFLY)
        assert caught.value.__context__ is None and [arena() for arena in arenas] == [None]
    finally:
        gc.enable()


def test_a_run_that_ends_too_late_fails_and_leaves_its_state():
    with gated(polls=False) as gate:
        graph = clika.load(gate.model)
        state = graph.new_state({"x": "y"}, {"x": floats(2)})
        for arguments in {"inputs": [floats(2)]}, {"inputs": {}, "state": state}:
            gate.open.clear()
            threading.Timer(0.1, gate.open.set).start()
            with refused(EXCEEDED):
                graph.run(**arguments, options=BRIEFLY)
        equal([state["x"]], [floats(2)])
        graph.run({}, state=state)
        equal([state["x"]], [floats(2) + 1])


def test_a_kernel_can_poll_and_a_run_inside_a_kernel_stops_with_the_outer_one():
    inner = clika.load(counting_loop())
    with gated() as gate:
        graph = clika.load(gate.model)
        with refused(EXCEEDED):
            graph.run([floats(2)], options=BRIEFLY)
        gate.open.wait = lambda _: inner.run([floats(2), FOR_EVER], options=clika.ExecutionOptions(timeout=1e6))
        with refused(EXCEEDED, "0.05"):
            graph.run([floats(2)], options=BRIEFLY)
    raise_if_stopped()


def of_any_rank():
    """It is compiled in its first run."""
    source = model("(float[N] x) => (float[N] y) { e = Abs(x) y = Neg(e) }")
    for value in (*source.graph.input, *source.graph.output):
        value.type.tensor_type.ClearField("shape")
    return clika.load(source)


def test_a_run_stops_while_it_waits_for_the_compilation_of_another(monkeypatch):
    graph, x, gate, compile_all = of_any_rank(), floats(2, 3), Gate(polls=False), objects.compile_all
    monkeypatch.setattr(objects, "compile_all", lambda *arguments: (gate.compute(x), compile_all(*arguments)))
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(graph.run, [x])
        gate.wait_for_a_run()
        try:
            with refused(EXCEEDED):
                graph.run([x], options=BRIEFLY)
        finally:
            gate.open.set()
    equal(first.result(), [-abs(x)])


def test_a_compilation_stops_but_timeouts_that_are_too_short_do_not_starve_the_graph(monkeypatch):
    graph, x, compile_all, attempts = of_any_rank(), floats(2, 3), objects.compile_all, []

    def slowly(*arguments):
        attempts.append("stopped")
        for _ in range(20):
            time.sleep(0.01)
            raise_if_stopped()
        compile_all(*arguments)
        attempts[-1] = "finished"

    monkeypatch.setattr(objects, "compile_all", slowly)
    for _ in range(12):
        with contextlib.suppress(clika.ClikaError):
            graph.run([x], options=BRIEFLY)
    assert attempts.count("finished") == 1 and len(attempts) <= 6
    equal(graph.run([x]), [-abs(x)])
    assert all(node.kernel.startswith("jit:") for node in graph.placement_report().nodes)


def test_no_time_at_all_starts_nothing():
    graph, y = clika.load(affine()), np.zeros((2, 3), np.float32)
    with refused(EXCEEDED):
        graph.run({"x": floats(2, 3), "b": floats(2, 3)}, {"y": y}, options=clika.ExecutionOptions(timeout=0))
    assert not y.any()
    serves_affine(graph)


@pytest.mark.parametrize("timeout", [-1, float("nan"), "1", True])
def test_a_timeout_is_a_number_of_seconds(timeout):
    with refused("INVALID_ARGUMENT", "timeout"):
        clika.ExecutionOptions(timeout=timeout)
