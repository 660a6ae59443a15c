"""Generated code writes into the caller's buffers, and many of them are checked without comparing each pair."""

import tracemalloc

import numpy as np
import pytest
from support.runtime import equal, floats, model, refused

import clika_core as clika

COUNT = 200


@pytest.fixture(scope="module")
def many():
    inputs, outputs = (", ".join(f"float[N] {side}{i}" for i in range(COUNT)) for side in "xy")
    return clika.load(model(f"({inputs}) => ({outputs}) {{ {' '.join(f'y{i} = Neg(x{i})' for i in range(COUNT))} }}"))


@pytest.mark.parametrize(
    "more", ["", ", float[N] z", ", int64[1,?] z"], ids=["one program", "unbound", "with a kernel"]
)
def test_no_result_is_allocated_for_a_bound_output(more):
    nodes = {"": "", ", float[N] z": "z = Abs(x)"}.get(more, "z = NonZero(x)")
    graph, x = clika.load(model(f"(float[N] x) => (float[N] y{more}) {{ y = Neg(x) {nodes} }}")), np.zeros(8000, "f")
    x[5], buffer = 1, np.empty_like(x)
    tracemalloc.start()
    try:
        results = graph.run([x], {"y": buffer})
        tracemalloc.reset_peak()
        del results
        before = tracemalloc.get_traced_memory()[0]
        assert graph.run([x], {"y": buffer})[0] is buffer
        allocated = tracemalloc.get_traced_memory()[1] - before
    finally:
        tracemalloc.stop()
    assert allocated < x.nbytes * (1.9 if "float" in more else 0.9)
    equal([buffer], [-x])


def test_views_of_one_block_are_not_compared_pair_by_pair(many, monkeypatch):
    block, compared = floats(2, COUNT, 8), []
    monkeypatch.setattr(np, "shares_memory", lambda *pair: compared.append(pair))
    many.run([*block[0]], [*block[1]])
    equal([block[1]], [-block[0]])
    assert compared == []


def test_views_that_interleave_without_touching_are_taken(many):
    block = floats(8, 2 * COUNT)
    many.run([*block.T[::2]], [*block.T[1::2]])
    equal([block[:, 1::2]], [-block[:, ::2]])


@pytest.mark.parametrize(
    "make",
    [
        lambda: np.zeros((4, 6), "f", order="F"),
        lambda: np.zeros((4, 6), "f")[::-1],
        lambda: np.zeros(97, np.uint8)[1:].view("f").reshape(4, 6),
    ],
    ids=["by columns", "reversed", "unaligned"],
)
def test_a_buffer_of_another_layout_is_filled_too(make):
    graph, x, buffer = clika.load(model("(float[4,6] x) => (float[4,6] y) { y = Neg(x) }")), floats(4, 6), make()
    graph.run([x])
    assert graph.run([x], [buffer])[0] is buffer
    equal([buffer], [-x])


@pytest.mark.parametrize(
    ("spoil", "problem"),
    [
        (lambda inputs, buffers: inputs[7], "overlaps an input"),
        (lambda inputs, buffers: inputs[7][:], "overlaps an input"),
        (lambda inputs, buffers: inputs[0].base, "overlaps an input"),
        (lambda inputs, buffers: buffers[3], "overlaps the one for output 'y3'"),
        (lambda inputs, buffers: np.frombuffer(buffers[3].data, "f"), "overlaps the one for output 'y3'"),
        (lambda inputs, buffers: np.zeros(9, "f"), "its buffer is float32[9]"),
        (lambda inputs, buffers: np.zeros(8, "i"), "its buffer is int32[8]"),
    ],
)
def test_one_bad_buffer_among_many_is_refused_and_none_is_written(many, spoil, problem):
    inputs, buffers = [np.ones(8, "f") for _ in range(COUNT)], [np.zeros(8, "f") for _ in range(COUNT)]
    inputs[0] = inputs[0][:]
    many.run(inputs)
    with refused("INVALID_ARGUMENT", f"'y{COUNT - 1}'", problem):
        many.run(inputs, [*buffers[:-1], spoil(inputs, buffers)])
    assert not np.any(buffers) and np.all(inputs)
