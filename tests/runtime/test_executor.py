"""The Executor and ExecutionOptions."""

import concurrent.futures
import json
import pickle

import numpy as np
import pytest
from support.fake_device import Plugin, fake_device, registered
from support.runtime import W, affine, auditing, equal, floats, model, refused

import clika_core as clika
from clika_core import ExecutionOptions, Layout
from clika_core.backend import Kernel

X = floats(2, 3)
FORKS = """(float[N,3] x) => (float[N,3] b, float[N,3] d, float[N,3] e) {
    a = Neg(x)  b = Abs(a)  c = Floor(x)  d = Relu(c)  e = Sign(x)
}"""
FORKED = [np.abs(X), np.maximum(X, 0), np.sign(X)]


def traced_order(graph, inputs, expected):
    equal(graph.run(inputs, options=ExecutionOptions(trace=True)), expected)
    return "".join(name for event in graph.executor.trace["traceEvents"] for name in event["args"]["nodes"])


def test_it_describes_the_graph_by_position():
    graph = clika.load(model(FORKS))
    executor = graph.executor
    assert isinstance(executor, clika.Executor) and executor.graph is graph
    assert (executor.input_size, executor.output_size) == (1, 3)
    assert [executor.input_info(0)] == graph.inputs()
    assert [executor.output_info(i) for i in range(3)] == graph.outputs()
    for ask in (executor.input_info, executor.output_info, executor.input_layout, executor.output_layout):
        for index in (3, -1, "x"):
            with refused("INVALID_ARGUMENT", repr(index)):
                ask(index)


@pytest.mark.parametrize(
    ("body", "layouts"),
    [
        ("a = Relu(x) b = Conv(a, w) y = Relu(b)", (Layout.NCHW, Layout.NCHW)),
        (
            "a = Transpose<perm=[0,3,1,2]>(x) b = Conv(a, w) y = Transpose<perm=[0,2,3,1]>(b)",
            (Layout.NHWC, Layout.NHWC),
        ),
        ("a = Transpose<perm=[0,3,1,2]>(x) y = Conv(a, w)", (Layout.NHWC, Layout.NCHW)),
        ("a = Conv(x, w) y = Transpose<perm=[0,1,3,2]>(a)", (Layout.NCHW, Layout.UNKNOWN)),
        ("y = Relu(x)", (Layout.UNKNOWN, Layout.UNKNOWN)),
    ],
)
def test_layouts_follow_from_the_operators_at_the_edges(body, layouts):
    source = model(f"(float[1,3,3,3] x) => (float[1,3,3,3] y) {{ {body} }}", w=floats(3, 3, 1, 1))
    executor = clika.load(source, jit=False).executor
    assert (executor.input_layout(0), executor.output_layout(0)) == layouts


def test_execute_fills_the_preallocated_outputs():
    executor, outputs = clika.load(model(FORKS)).executor, [np.empty_like(X) for _ in range(3)]
    executor.execute([X], outputs, ExecutionOptions(profile=True))
    equal(outputs, FORKED)
    assert executor.profile


def test_nothing_is_recorded_by_default():
    graph = clika.load(affine())
    graph.run([X, X])
    graph.run([X, X], options=ExecutionOptions())
    assert not any(getattr(ExecutionOptions(), name) for name in ("profile", "trace", "dump_minmax"))
    assert (graph.executor.profile, graph.executor.trace, graph.executor.minmax) == (None, None, None)
    with refused("INVALID_ARGUMENT", "ExecutionOptions", "dict"):
        graph.run([X, X], options={"profile": True})


def test_current_options_are_those_of_this_threads_run_and_subgraphs_inherit_them():
    seen = []

    def spy(x):
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            assert pool.submit(lambda: graph.executor.current_options).result() == ExecutionOptions()
        seen.append(graph.executor.current_options)
        return x

    text = """(float[3] x, bool c, int64 n) => (float[3] y) {
        s = my.Spy(x)
        y = Loop(n, c, s) <body = l (int64 i, bool go, float[3] v) => (bool on, float[3] next) {
            on = Identity(go)
            t = my.Spy(v)
            next = If(go) <then_branch = a () => (float[3] p) { u = my.Spy(t) p = Neg(u) },
                           else_branch = b () => (float[3] q) { q = Abs(t) }>
        }>
    }"""
    with registered(Plugin("cpu", kernels=[Kernel("Spy", spy, domain="my")])):
        graph, options = clika.load(model(text)), ExecutionOptions(profile=True)
    graph.run([W, True, 3])  # A first run may start over, once it has seen what a kernel without a shape rule gives.
    seen.clear()
    equal(graph.run([W, True, 3], options=options), [-W])
    assert seen == [options] * 7
    assert [operator for step in graph.executor.profile for operator in step.operators].count("Neg") == 3
    assert graph.executor.current_options == ExecutionOptions()
    graph.run([W, True, 1])
    assert seen[7:] == [ExecutionOptions()] * 3


@pytest.mark.parametrize(
    ("ranks", "order"),
    [
        ({}, "abcde"),
        ({4: 1}, "eabcd"),
        ({2: 5, 4: 5}, "ceabd"),
        ({2: 1, 3: 2, 4: 1}, "cdeab"),
        ({1: 9, 4: 1}, "eabcd"),
        ({0: -1}, "cdeab"),
    ],
)
@pytest.mark.parametrize("workers", ["kernels", "compiler", "both"])
def test_of_the_ready_nodes_the_highest_rank_runs_first_and_ties_keep_graph_order(workers, ranks, order):
    """Without ranks, the planner is free to keep each worker's nodes together."""
    kernels = [Kernel("Abs", lambda x: np.abs(x), priority=99)] if workers == "both" and ranks else []
    with auditing(), registered(Plugin("cpu", kernels=kernels)):
        graph = clika.load(model(FORKS), jit=workers != "kernels")
    assert traced_order(graph, [X], FORKED) == "abcde" or kernels
    graph.executor.set_indexed_ranks(ranks)
    assert traced_order(graph, [X], FORKED) == order


def test_a_fused_step_takes_its_highest_rank():
    text = "(float[N,3] x, float[5] v) => (float[N,3] b, float[5] d) { a = Neg(x) b = Abs(a) c = Floor(v) d = Relu(c) }"
    graph, v = clika.load(model(text)), floats(5)
    for ranks, order in [({}, "abcd"), ({3: 1}, "cdab"), ({1: 3, 2: 2, 3: 2}, "abcd"), ({2: 1}, "cdab")]:
        graph.executor.set_indexed_ranks(ranks)
        assert traced_order(graph, [X, v], [np.abs(X), np.maximum(v, 0)]) == order
        assert len(graph.executor.trace["traceEvents"]) == 2


def test_ranks_last_through_moves_and_pickling_until_they_are_replaced():
    graph = clika.load(model("(float[N,3] x) => (float[N,3] a, float[N,3] b) { a = Neg(x) b = Add(x, x) }"), jit=False)
    graph.executor.set_indexed_ranks({1: 1})
    assert traced_order(pickle.loads(pickle.dumps(graph)), [X], [-X, 2 * X]) == "ba"
    with fake_device() as device:
        assert traced_order(graph.to(device), [X], [-X, 2 * X]) == "ba"
        graph.executor.set_indexed_ranks({})
        assert traced_order(graph, [X], [-X, 2 * X]) == "ab"


@pytest.mark.parametrize("ranks", [{5: 1}, {-1: 1}, {"a": 1}, {0: 0.5}, [1]])
def test_bad_ranks_are_refused(ranks):
    graph = clika.load(model(FORKS), jit=False)
    with refused("INVALID_ARGUMENT"):
        graph.executor.set_indexed_ranks(ranks)
    assert traced_order(graph, [X], FORKED) == "abcde"


@pytest.mark.parametrize("jit", [True, False])
def test_the_profile_maps_each_step_back_to_the_models_nodes(jit):
    graph = clika.load(model(FORKS), jit=jit)
    graph.run([X], options=ExecutionOptions(profile=True))
    steps = graph.executor.profile
    named = {pair for step in steps for pair in zip(step.nodes, step.operators, strict=True)}
    assert named == {("a", "Neg"), ("b", "Abs"), ("c", "Floor"), ("d", "Relu"), ("e", "Sign")}
    assert all(step.kernel and step.seconds >= 0 for step in steps)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert pool.submit(lambda: graph.executor.profile).result() is None


def test_the_trace_is_written_in_the_trace_event_format(tmp_path):
    graph = clika.load(affine(), jit=False)
    graph.run([X, X], options=ExecutionOptions(trace=tmp_path / "trace.json"))
    first, second = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert (first["name"], second["name"], first["ph"]) == ("y", "z", "X")
    assert first.keys() >= {"ts", "dur", "pid", "tid"}
    assert first["ts"] + first["dur"] <= second["ts"]
    with refused("INVALID_ARGUMENT", "cannot write"):
        graph.run([X, X], options=ExecutionOptions(trace=tmp_path / "no/folder.json"))


@pytest.mark.parametrize("jit", [True, False])
def test_minmax_has_the_range_of_each_float_activation_without_nans(tmp_path, jit):
    text = """(float[4] x) => (int64[1] y, float[4] z) {
        root = Sqrt(x)  nans = Mul(x, nan)  sum = Add(root, x)  y = ArgMax(nans)  z = Neg(sum)
    }"""
    graph = clika.load(model(text, nan=np.float32("nan")), jit=jit)
    outputs = graph.run([[-1, 4, 9, 1]], options=ExecutionOptions(dump_minmax=tmp_path / "ranges.json"))
    assert len(outputs) == 2
    assert graph.executor.minmax == {"x": (-1, 9), "root": (1, 3), "sum": (2, 12), "z": (-12, -2)}
    assert json.loads((tmp_path / "ranges.json").read_text())["root"] == [1, 3]
