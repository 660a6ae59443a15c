"""Memory stays flat, comes back after a large run, and obeys `memory_limit`."""

import gc
import random

import numpy as np
import pytest
from support.processes import MB, alone, resident_bytes
from support.runtime import equal, model, refused
from support.service import answer, batch, network

import clika_core as clika
from clika_cpu.jit.image import cache

TWO_SIZES = "(float[N,M] x) => (float[N,N] y) { t = Transpose(x) s = MatMul(x, t) y = Softmax(s) }"


def growth(action, count):
    """Over `count` calls, after a fifth as many to fill the caches."""
    for number in range(count // 5):
        action(number)
    before = resident_bytes()
    for number in range(count):
        action(count + number)
    print(f"{(resident_bytes() - before) / MB:.1f} MB")
    return resident_bytes() - before


def run_random_shapes(count):
    graph, rng, ones = clika.load(model(TWO_SIZES), threads=1), random.Random(0), np.ones((200, 200), np.float32)
    assert growth(lambda _: graph.run([ones[: rng.randrange(200), : rng.randrange(200)]]), count) < 4 * MB


def load_and_close(count):
    """Each model has kernels of its own and 2 MB of weights. The cache of code is full from the start."""
    cache.MAX_IN_MEMORY = 4
    gc.disable()

    def serve(number):
        w = np.ones((512, 1024 + number), np.float32)
        with clika.load(model("(float[N,512] x) => (float[N,M] y) { h = MatMul(x, w) y = Softmax(h) }", w=w)) as graph:
            graph.run([np.ones((3, 512), np.float32)])
        gc.collect(0)

    assert growth(serve, count) < 16 * MB


@pytest.mark.parametrize("count", [5000, pytest.param(100_000, marks=pytest.mark.slow)])
def test_it_is_flat_over_runs_of_random_shapes(count):
    alone(run_random_shapes, count)


@pytest.mark.parametrize("count", [15, pytest.param(200, marks=pytest.mark.slow)])
def test_it_is_flat_over_loads_and_closes(count):
    alone(load_and_close, count)


def give_back():
    graph, huge = clika.load(network()), batch(300_000)
    answer(graph)
    before = resident_bytes()
    graph.run([huge])
    assert resident_bytes() - before < 16 * MB, "after one huge run"

    for _ in range(5):
        graph.run([huge])
    for _ in range(40):
        answer(graph)
    assert resident_bytes() - before < 16 * MB, "after a spell of huge runs"

    outputs = [graph.run([huge[:2000]]) for _ in range(300)]
    outputs.clear()
    assert resident_bytes() - before < 64 * MB, "after the caller has dropped many outputs"


def test_what_a_huge_input_took_is_given_back():
    alone(give_back)


def joined(operator):
    """Twelve results as large as `x`, all alive at once."""
    nodes = " ".join(f"v{i} = {operator % (f'v{i - 1}' if i else 'x')}" for i in range(12))
    return f"{nodes} y = Sum({', '.join(f'v{i}' for i in range(12))})"


GROWING_LOOP = """n = Size(x) all = Loop(n, yes) <body = b (int64 i, bool c) => (bool d, float[N,4] w) {
    d = Identity(c) w = Neg(x) }> y = ReduceSum<keepdims=0>(all, zero)"""
GREEDY = {
    "one result": "t = Transpose(x) s = MatMul(x, t) y = MatMul(s, x)",
    "generated kernels": joined("MatMul(%s, w)"),
    "numpy kernels": joined("Compress<axis=1>(%s, every)"),
    "both": joined("Compress<axis=1>(%s, every)").replace("Compress<axis=1>(v5, every)", "Softmax(v5)"),
    "a loop": GROWING_LOOP,
}


@pytest.mark.parametrize("jit", [True, False])
@pytest.mark.parametrize("text", GREEDY.values(), ids=GREEDY)
def test_memory_limit_bounds_the_whole_run_and_the_graph_serves_on(text, jit):
    constants = {"w": np.eye(4, dtype=np.float32), "every": np.ones(4, bool), "yes": True, "zero": [0]}
    source = model(f"(float[N,4] x) => (float[N,4] y) {{ {text} }}", **constants)
    graph, small = clika.load(source, memory_limit=MB, jit=jit), np.ones((3, 4), np.float32)
    for _ in range(2):
        with refused("RESOURCE_EXHAUSTED", str(MB)):
            graph.run([np.ones((MB // 4 // 16, 4), np.float32)])
        equal(graph.run([small]), clika.load(source, jit=jit).run([small]))


@pytest.mark.parametrize("jit", [True, False])
def test_inputs_views_and_dead_results_do_not_count_against_it(jit):
    nodes = " ".join(f"t{i} = Transpose(v{i}) v{i + 1} = Compress<axis=0>(t{i}, every)" for i in range(20))
    source = model(f"(float[N,N] v0, float[M] unused) => (float[N,N] v20) {{ {nodes} }}", every=np.ones(256, bool))
    x = batch(256, 256)
    equal(clika.load(source, memory_limit=MB, jit=jit).run([x, np.ones(MB, np.float32)]), [x])
