"""The operators of published models stay in generated kernels, on dynamic shapes."""

import numpy as np
import pytest
from support.jit.cases import SIZES, Case, fed, integers, normal, weights
from support.jit.guards import HOST, TARGETS, compiling_for
from support.jit.operators import MS, OPERATOR_CASES
from support.jit.transformers import TRANSFORMER_CASES
from support.models import INVALID, refused
from support.runtime import auditing

import clika_core as clika


@pytest.mark.parametrize("case", [*TRANSFORMER_CASES, *OPERATOR_CASES], ids=repr)
def test_matches_the_numpy_kernels(case):
    with compiling_for(HOST):
        case.check(dynamic=True)


@pytest.mark.slow
@pytest.mark.parametrize("sizes", SIZES, ids=str)
@pytest.mark.parametrize("case", [*TRANSFORMER_CASES, *OPERATOR_CASES], ids=repr)
def test_matches_them_on_static_shapes(case, sizes):
    with compiling_for(TARGETS.get("avx2", HOST)):
        case.at(sizes).check(dynamic=False, threads=[2])


@pytest.mark.parametrize(("last", "bad"), [(9, 9), (-1, -1), (7, 6)])
def test_a_length_outside_the_cache_is_refused(last, bad):
    case = Case(
        f"y, y1, y2 = {MS}GroupQueryAttention<num_heads=1, kv_num_heads=1>(q, q, q, past, past, last, total)",
        q=normal(1, 2, 8),
        past=normal(1, 1, 5, 8),
        last=fed(np.int32([last])),
        total=np.int32(9),
    )
    with compiling_for(HOST), refused(INVALID, f"index {bad} is out of range"):
        case.compiled(dynamic=False)


@pytest.mark.parametrize("stream", range(3))
@pytest.mark.parametrize("bad", [-1, 5])
def test_each_of_three_positions_must_be_in_the_tables(stream, bad):
    at = np.zeros((3, 1, 2), np.int64)
    at[stream, 0, 1] = bad
    text = f"y = {MS}MRotaryEmbedding<mrope_section=[4, 0, 0]>(x, at, table, table)"
    with compiling_for(HOST), refused(INVALID, f"index {bad} is out of range"):
        Case(text, x=normal(1, 2, 8), at=fed(at), table=weights(5, 4)).compiled(dynamic=False)


def recurrent(operator, gates, outputs, layout):
    state = normal("B", 2, 3) if layout else normal(2, "B", 3)
    return Case(
        f'{outputs} = {operator}<direction="bidirectional", layout={layout}>(x, w, r, "", "", h)',
        x=normal("B", "H", 4) if layout else normal("H", "B", 4),
        w=weights(2, 3 * gates, 4),
        r=weights(2, 3 * gates, 3),
        h=state,
    )


def linear_attention(q_heads, state_heads, state):
    attributes = f'q_num_heads={q_heads}, kv_num_heads={state_heads}, update_rule="linear"'
    widths = {"q": q_heads * 4, "k": 2 * 4, "v": state_heads * 3}
    return Case(
        f"y, y1 = {MS}LinearAttention<{attributes}>(q, k, v{state})",
        **{name: normal("B", "H", width) for name, width in widths.items()},
        past=normal("B", state_heads, 4, 3),
    )


def windowed_attention(then=""):
    attributes = "num_heads=4, kv_num_heads=2, local_window_size=4, sliding_window_cache=1"
    return Case(
        f'y, y1, y2 = {MS}GroupQueryAttention<{attributes}>(x, "", "", past, past, last, total) {then}',
        x=normal("B", "H", 64),
        past=normal("B", 2, "W", 8),
        last=integers(39, 39, "B", dtype=np.int32),
        total=np.int32(40),
    )


@pytest.mark.parametrize(
    "case",
    [
        linear_attention(2, 4, ", past"),
        linear_attention(6, 2, ""),
        windowed_attention(),
        recurrent("RNN", 1, "y, y1", layout=0),
        recurrent("GRU", 3, "y, y1", layout=1),
        recurrent("LSTM", 4, "y, y1, y2", layout=1),
        Case("y, y1 = TopK<axis=0>(x, k)", x=normal("H", "B"), k=integers(1, "H", 1)),
    ],
    ids=repr,
)
def test_a_rule_gives_the_real_shapes(case):
    with auditing() as partitions, clika.load(case.model(dynamic=True), optimize=False) as graph:
        for feeds in case.feeds(dynamic=True):
            graph.run(feeds)
    assert [node.name for partition in partitions for node in partition.nodes] == ["y"]


@pytest.mark.filterwarnings("error")
def test_the_nodes_after_a_windowed_cache_are_compiled():
    case = windowed_attention(then="y3 = Relu(y)")
    with clika.load(case.model(dynamic=True)) as graph:
        for feeds in case.feeds(dynamic=True):
            y, _, _, rectified = graph.run(feeds)
            np.testing.assert_array_equal(rectified, np.maximum(y, 0))
        assert [node.kernel for node in graph.placement_report()] == ["numpy:GroupQueryAttention", "jit:elementwise"]


def test_a_constant_cast_like_an_input_is_folded():
    case = Case("c = CastLike(two, a) y = Pow(a, c)", a=normal("N"), two=2)
    with clika.load(case.model(dynamic=True), optimize=False) as graph:
        assert [node.kernel for node in graph.placement_report()] == ["folded", "jit:elementwise"]
