"""States give what handing the outputs back by hand gives."""

import numpy as np
import pytest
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
