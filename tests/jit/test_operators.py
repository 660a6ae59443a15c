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


def recurrent(operator, gates, outputs, layout):
    state = normal("B", 2, 3) if layout else normal(2, "B", 3)
    return Case(
        f'{outputs} = {operator}<direction="bidirectional", layout={layout}>(x, w, r, "", "", h)',
        x=normal("B", "H", 4) if layout else normal("H", "B", 4),
        w=weights(2, 3 * gates, 4),
        r=weights(2, 3 * gates, 3),
        h=state,
    )


@pytest.mark.parametrize(
    "case",
    [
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


def test_a_constant_cast_like_an_input_is_folded():
    case = Case("c = CastLike(two, a) y = Pow(a, c)", a=normal("N"), two=2)
    with clika.load(case.model(dynamic=True), optimize=False) as graph:
        assert [node.kernel for node in graph.placement_report()] == ["folded", "jit:elementwise"]
