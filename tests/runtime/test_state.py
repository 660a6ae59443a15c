"""States give what handing the outputs back by hand gives."""

import numpy as np
import pytest
from support.fake_device import fake_device
from support.models import INVALID, PRECONDITION, parse, refused

import clika_core as clika

GROWING = """g (float[B, S, 4] x, float[B, P, 4] past) => (float[B, 4] y, float[B, T, 4] present) {
    doubled = Add(x, x)
    present = Concat<axis = 1>(past, doubled)
    axes = Constant<value_ints = [1]>()
    y = ReduceSum<keepdims = 0>(present, axes)
}"""
RECURRENT = """g (float[B, 4] x, float[B, 4] h, int64[1] at) => (float[1, 4] y, float[B, 4] next) {
    next = Add(x, h)
    y = Gather(next, at)
}"""


@pytest.fixture(params=[False, True], ids=["kernels", "jit"])
def jit(request):
    return request.param


def ones(*shape):
    return np.ones(shape, np.float32)


def test_a_growing_value_starts_empty_and_can_be_copied_and_cut(jit):
    graph = clika.load(parse(GROWING), jit=jit)
    state = graph.new_state({"past": "present"})
    for step in range(1, 200):
        (y,) = graph.run([ones(2, 3, 4) * step], state=state)
        np.testing.assert_array_equal(y, ones(2, 4) * 3 * step * (step + 1))
    twin = state.copy()
    state.truncate(4)
    (y,) = graph.run({"x": ones(2, 1, 4)}, state=state)
    np.testing.assert_array_equal(y, ones(2, 4) * 12)
    np.testing.assert_array_equal(twin["past"][0, :, 0], np.repeat(np.arange(1, 200) * 2, 3))
    assert twin.nbytes >= twin["past"].nbytes
    with refused(INVALID, "from 0 to 5"):
        state.truncate(6)


def test_a_failure_moves_no_state(jit):
    graph = clika.load(parse(RECURRENT), jit=jit)
    states = [graph.new_state({"h": "next"}), graph.new_state({"h": "next"}, {"h": ones(2, 4)})]
    good, bad = ({"x": ones(2, 4), "at": np.array([at])} for at in (0, 7))
    assert [y[0, 0] for (y,) in graph.run_many([good, good], states)] == [1, 2]
    with refused(INVALID, "Gather"):
        graph.run_many([good, bad], states)
    assert [state["h"][0, 0] for state in states] == [1, 2]
    assert not states[0].can_truncate
    with refused(PRECONDITION, "does not grow"):
        states[0].truncate(0)


def test_misuse_is_refused():
    graph, other = (clika.load(parse(GROWING), jit=False) for _ in range(2))
    state, x = graph.new_state({"past": "present"}), ones(1, 1, 4)
    with refused(INVALID, "no input 'present'"):
        graph.new_state({"present": "past"})
    with refused(INVALID, "cannot be carried"):
        graph.new_state({"past": "y"})
    with refused(INVALID, "comes from the state"):
        graph.run({"x": x, "past": x}, state=state)
    with refused(INVALID, "another graph"):
        other.run([x], state=state)
    with refused(INVALID, "several runs"):
        graph.run_many([[x], [x]], [state, state])

    class Meddler:
        def __array__(self, *_, **__):
            return graph.run([x], state=state)

    with refused(PRECONDITION, "in use"):
        graph.run([Meddler()], state=state)
    heir, buffer = graph.take(), ones(1, 4)
    assert heir.run([x], [buffer], state=state)[0] is buffer
    heir.close()
    with refused(PRECONDITION, "closed"):
        state["past"]


def test_a_state_stays_on_the_device_and_follows_its_graph():
    text = "g (float[B, 4] x, float[B, 4] h) => (float[B, 4] y, float[B, 4] next) { next = Add(x, h) y = Neg(next) }"
    with fake_device() as device:
        graph = clika.load(parse(text), device)
        state = graph.new_state({"h": "next"})
        for total, place in enumerate([device, device, "cpu", "fake:1"], 1):
            (y,) = graph.to(place).run([ones(2, 4)], state=state)
            np.testing.assert_array_equal(y, -total * ones(2, 4), strict=True)
            assert isinstance(state._values.loose["h"], np.ndarray) == (place == "cpu")
        np.testing.assert_array_equal(state["h"], 4 * ones(2, 4), strict=True)


def test_a_cache_grows_in_place_after_a_kernel_of_unknown_shape():
    text = GROWING.replace("doubled = Add(x, x)", "doubled = Compress<axis = 1>(x, chosen)")
    graph = clika.load(parse(text, chosen=np.array([True])), optimize=False)
    state = graph.new_state({"past": "present"})
    results = [graph.run([ones(1, 1, 4)], state=state)[0] for _ in range(3)]
    np.testing.assert_array_equal(results, ones(3, 1, 4) * [[[1]], [[2]], [[3]]])
    assert state.nbytes > state["past"].nbytes


def test_only_what_is_appended_to_can_be_cut():
    window = """g (float[S] x, float[P] past) => (float[T] present) {
        all = Concat<axis = 0>(past, x)
        present = Slice(all, start, end)
    }"""
    graph = clika.load(parse(window, start=np.array([-3]), end=np.array([99])))
    state = graph.new_state({"past": "present"})
    assert not state.can_truncate
    for start in (0, 2):
        assert graph.run([np.arange(start, start + 2, dtype=np.float32)], state=state) == []
    assert state["past"].tolist() == [1, 2, 3]


ODD_CACHES = {
    "three parts": "n = Neg(x) a2 = Concat<axis = -1>(a, x, n) b2 = Concat<axis = -1>(b, n, x) y = Mul(a2, b2)",
    "different lengths": "a2 = Concat<axis = 1>(a, x, x) b2 = Concat<axis = 1>(b, x) y = Concat<axis = 1>(b2, a2)",
    "made of itself": "a2 = Concat<axis = 1>(a, a, x) b2 = Concat<axis = 1>(b, a, x) y = Sub(a2, b2)",
    "crossed": "a2 = Concat<axis = 1>(b, x) n = Neg(x) b2 = Concat<axis = 1>(a, n) y = Sub(a2, b2)",
    "prepended": "a2 = Concat<axis = 1>(x, a) b2 = Concat<axis = 1>(b, x) y = Sub(a2, b2)",
    "past read again": "a2 = Concat<axis = 1>(a, x) b2 = Concat<axis = 1>(b, x) y = Concat<axis = 1>(a, b2)",
}


@pytest.mark.parametrize("body", ODD_CACHES.values(), ids=ODD_CACHES)
def test_a_state_gives_what_handing_the_outputs_back_gives(body):
    ports = "(int64[2, S] x, int64[2, P] a, int64[2, Q] b) => (int64[2, Y] y, int64[2, T] a2, int64[2, U] b2)"
    graph = clika.load(parse(f"g {ports} {{ {body} }}"), optimize=False)
    state, a, b = graph.new_state({"a": "a2", "b": "b2"}), *np.zeros((2, 2, 0), np.int64)
    for count in (3, 1, 0, 90, 1):
        x = np.random.default_rng(count).integers(0, 99, (2, count))
        y, a, b = graph.run([x, a, b])
        np.testing.assert_array_equal(graph.run([x], state=state)[0], y, strict=True)
    np.testing.assert_array_equal(state["a"], a, strict=True)
    np.testing.assert_array_equal(state["b"], b, strict=True)


def test_another_reader_of_a_cache_does_not_append_to_it():
    text = """g (float[1, 1, S, 4] x, float[1, 1, P, 4] k, float[1, 1, P, 4] v)
        => (float[1, 1, S, 4] y, float[1, 1, T, 4] k2, float[1, 1, T, 4] v2) {
        first, k2, v2 = Attention(x, x, x, "", k, v)
        n = Neg(first)
        y, k3, v3 = Attention(n, n, n, "", k, v)
    }"""
    graph = clika.load(parse(text, ir_version=11, opsets='"": 23'))
    state = graph.new_state({"k": "k2", "v": "v2"})
    for _ in range(2):
        graph.run([ones(1, 1, 2, 4)], state=state)
    np.testing.assert_array_equal(state["k"], ones(1, 1, 4, 4))
