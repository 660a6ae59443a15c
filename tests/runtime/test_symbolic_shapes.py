"""One plan serves many sizes, and a plan whose assumptions fail gives way to another, never to a wrong answer."""

import itertools
import types

import numpy as np
import onnx
import pytest
from support.runtime import W, auditing, equal, floats, model, refused

import clika_core as clika
from clika_core._runtime import session
from clika_core._runtime.session import MAX_PLANS


def ints(*values):
    return np.array(values, np.int64)


@pytest.fixture
def partitions():
    with auditing() as compiled:
        yield compiled


@pytest.fixture(params=["audited", "jit"])
def any_compiler(request):
    if request.param == "audited":
        request.getfixturevalue("partitions")


def test_a_new_size_compiles_nothing(partitions):
    text = """(float[B,S,6] x, float[B,P,2,3] past) => (float[B,2,T,3] y, float[B,?] flat) {
        lead = Shape<end=2>(x)
        target = Concat<axis=0>(lead, heads)
        split = Reshape(x, target)
        all = Concat<axis=1>(past, split)
        y = Transpose<perm=[0,2,1,3]>(all)
        flat = Flatten(all)
    }"""
    graph = clika.load(model(text, heads=ints(2, 3)))
    assert len(partitions) == 1
    for batch, length, before in [
        (1, 5, 0),
        (1, 1, 5),
        (1, 1, 6),
        (4, 9, 2),
        (2, 2, 2),
        *((1, 1, n) for n in range(300)),
    ]:
        x, past = floats(batch, length, 6), floats(batch, before, 2, 3)
        joined = np.concatenate([past, x.reshape(batch, length, 2, 3)], 1)
        equal(graph.run([x, past]), [joined.transpose(0, 2, 1, 3), joined.reshape(batch, -1)])
    assert len(partitions) == 1


@pytest.mark.parametrize("optimize", [True, False])
def test_inputs_that_share_a_dimension_name_may_differ(any_compiler, optimize):
    text = """(float[N] a, float[N] b) => (float[?] joined, float[N] ones, int64[1] gap) {
        joined = Concat<axis=0>(a, b)  sa = Shape(a)  sb = Shape(b)  gap = Sub(sa, sb)  ones = Expand(one, sb)
    }"""
    graph = clika.load(model(text, one=np.float32(1)), optimize=optimize)
    for m, n in [(3, 3), (2, 5), (5, 2), (4, 4), (0, 1)]:
        a, b = floats(m), floats(n)
        equal(graph.run([a, b]), [np.concatenate([a, b]), np.ones(n, np.float32), ints(m - n)])


def test_a_dynamic_size_may_turn_out_to_broadcast_or_not_to_fit(any_compiler):
    graph = clika.load(model("(float[N,?] a, float[N,?] b) => (float[N,?] y) { y = Add(a, b) }"))
    shapes = [((2, 3), (2, 3)), ((1, 3), (4, 3)), ((4, 1), (1, 5)), ((0, 3), (1, 1)), ((1, 1), (1, 1))]
    for first, second in shapes * 2:
        a, b = floats(*first), floats(*second)
        equal(graph.run([a, b]), [a + b])
        with refused("INVALID_ARGUMENT", "Add node 'y'"):
            graph.run([floats(2, 3), floats(3, 3)])


@pytest.mark.parametrize("optimize", [True, False])
def test_stale_annotations_are_not_believed(any_compiler, optimize):
    source = model(
        "(float[N,3] x) => (float[1,3] y, int64[2] shape) { a = Neg(x) shape = Shape(a) y = Add(a, w) }", w=W
    )
    source.graph.value_info.append(onnx.helper.make_tensor_value_info("a", onnx.TensorProto.FLOAT, [1, 7]))
    graph = clika.load(source, optimize=optimize)
    for rows in (1, 4):
        equal(graph.run([floats(rows, 3)]), [W - floats(rows, 3), ints(rows, 3)])


def test_a_size_that_depends_on_data_gets_a_symbol_of_its_own(partitions):
    text = """(float[N] x) => (float[1,?] y, int64[?] counted) {
        above = Greater(x, zero)  at = NonZero(above)  picked = Gather(x, at)  y = Neg(picked)
        top = ReduceMax<keepdims=0>(x)  limit = Cast<to=7>(top)  steps = Range(start, limit, one)  counted = Neg(steps)
    }"""
    graph = clika.load(model(text, zero=np.float32(0), start=np.int64(0), one=np.int64(1)))
    compiled = len(partitions)
    for values in ([1, -2, 3], [5, 6, 7], [-1, -1, -1], [2], [0, 0, 9, 1, 1]):
        x = np.array(values, np.float32)
        equal(graph.run([x]), [-x[x > 0][None], -np.arange(max(values))])
    assert len(partitions) == compiled
    assert graph.placement_report().nodes[3].kernel == "audit:Neg"


def test_shapes_that_are_inputs_may_change_from_run_to_run(any_compiler):
    text = """(float[?,?] x, int64[?] shape, int64[1] start, int64[1] step) => (float[] y) {
        r = Reshape(x, shape)  n = Neg(r)  y = Slice(n, start, end, axis, step)
    }"""
    graph, x = clika.load(model(text, end=ints(3), axis=ints(0))), floats(4, 6)
    for shape, start, step in [((6, 4), 0, 1), ((-1, 2), 1, 1), ((24,), -2, -3), ((4, 3, 2), 9, 1), ((6, 4), 0, 2)] * 2:
        equal(graph.run([x, ints(*shape), ints(start), ints(step)]), [-x.reshape(shape)[start:3:step]])
    with refused("INVALID_ARGUMENT", "Reshape node 'r'"):
        graph.run([x, ints(5, 5), ints(0), ints(1)])


def test_sizes_may_be_zero(any_compiler):
    text = """(float[M,K] a, float[K,N] b) => (float[M,N] product, float[M,1] top, float[M,K] soft) {
        product = MatMul(a, b)  top = ReduceMax(a, axis)  soft = Softmax(a)
    }"""
    graph = clika.load(model(text, axis=ints(1)))
    for m, k, n in [(2, 1, 2), (0, 1, 2), (2, 0, 2), (2, 1, 0), (0, 0, 0)]:
        a, b = floats(m, k), floats(k, n)
        equal(graph.run([a, b]), [a @ b, a.max(1, keepdims=True, initial=-np.inf), np.ones_like(a)])


def test_a_loop_body_whose_values_grow_is_compiled_once(partitions):
    text = """(float[?] x, int64 n) => (float[?] y) {
        y = Loop(n, "", x) <body = l (int64 i, bool go, float[?] v) => (bool on, float[?] next) {
            on = Identity(go)  flipped = Neg(v)  next = Concat<axis=0>(flipped, w)
        }>
    }"""
    graph, expected = clika.load(model(text, w=W)), W
    for _ in range(20):
        expected = np.concatenate([-expected, W])
    equal(graph.run([W, 20]), [expected])
    assert sum(any(node.op_type == "Concat" for node in partition.nodes) for partition in partitions) == 1


def run_ranks(graph, ranks):
    for rank in ranks:
        x = floats(*[1] * rank)
        equal(graph.run([x]), [-x])


def test_past_the_bound_on_plans_the_least_used_is_evicted(partitions):
    graph = clika.load(model("(float[] x) => (float[] y) { y = Neg(x) }"))
    run_ranks(graph, [1] * 40)
    run_ranks(graph, range(2, MAX_PLANS + 8))
    assert graph.placement_report().nodes[0].kernel == "audit:Neg"
    compiled = len(partitions)
    run_ranks(graph, [1, MAX_PLANS + 7])
    assert len(partitions) == compiled
    run_ranks(graph, [2])
    assert len(partitions) == compiled + 1


def test_inputs_that_never_repeat_do_not_compile_in_every_run(partitions, monkeypatch):
    clock = itertools.count()  # A run on plain kernels takes one tick, and compiling takes as many as it is told.
    monkeypatch.setattr(session, "time", types.SimpleNamespace(perf_counter=lambda: next(clock) + 9 * len(partitions)))
    graph = clika.load(model("(float[] x) => (float[] y) { y = Neg(x) }"))
    run_ranks(graph, [*range(1, 31)] * 4)
    assert MAX_PLANS + 2 < len(partitions) < MAX_PLANS + 12
