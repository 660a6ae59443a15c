"""`precision="bf16"` stays close to the exact result. On a processor without such products it changes nothing."""

import numpy as np
import pytest
from support.jit.cases import Case, fed, normal, weights
from support.jit.families import FAMILIES, few_bits
from support.jit.guards import HOST, compiling_for
from support.jit.transformers import TRANSFORMER_CASES

import clika_core as clika

SAME = "y = Conv<pads=[1, 1, 1, 1]>(x, w)"
NARROWED = [
    Case("y = MatMul(x, w)", kernel="matmul", x=normal("N", 67), w=weights(67, 50)),
    Case("y = Conv<strides=[2, 2]>(x, w)", kernel="convolution", x=normal("B", 17, "H", "W"), w=weights(24, 17, 3, 3)),
    Case(SAME, kernel="winograd.2x2", x=normal(1, 257, 13, 14), w=weights(250, 257, 3, 3)),
    Case("y = Attention(q, k, v)", kernel="attention", **{name: normal(1, 2, "N", 23) for name in "qkv"}),
]
OTHERS = [
    Case(SAME, x=normal(1, 33, 60, 61), w=weights(40, 33, 3, 3)),
    Case("y = Conv<pads=[5, 5]>(x, w)", x=normal("B", 257, "N"), w=weights(130, 257, 11)),
    few_bits(4, 32, 1120, 70),
    few_bits(2, 16, 48, 129, zeros=True),
    few_bits(8, 128, 256, 64),
    *FAMILIES["attention"],
]
SLOW = [*FAMILIES["products"], *FAMILIES["convolutions"], *TRANSFORMER_CASES]


def _assert_close(case):
    """Over all the sizes at once, since a lone sum may cancel. Gives the kernels that ran."""
    plain = clika.load(case.model(True), jit=False)
    with compiling_for(HOST), clika.load(case.model(True), precision="bf16", threads=2) as fast:
        outputs = [zip(*map(graph.run, case.feeds(True)), strict=True) for graph in (fast, plain)]
        kernels = {node.kernel for node in fast.placement_report()}
    for pair in zip(*outputs, strict=True):
        actual, expected = (np.concatenate([y.astype(float).ravel() for y in runs]) for runs in pair)
        finite = np.isfinite(expected)
        np.testing.assert_array_equal(actual[~finite], expected[~finite])
        assert np.linalg.norm(actual[finite] - expected[finite]) <= 0.01 * np.linalg.norm(expected[finite])
    return kernels


@pytest.mark.parametrize("case", NARROWED, ids=str)
def test_products_are_in_bfloat16_where_the_processor_has_them(case):
    assert (f"jit:{case.kernel}.bfloat16" in _assert_close(case)) == HOST.has_bf16_dot


@pytest.mark.parametrize("case", [*OTHERS, *(pytest.param(case, marks=pytest.mark.slow) for case in SLOW)], ids=str)
def test_is_close_to_the_numpy_kernels(case):
    _assert_close(case)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_winograd_keeps_an_infinity_or_a_nan_to_its_own_windows(poison):
    x = normal(1, 256, 14, 14).array()
    x[0, 5, 3, 4] = poison
    _assert_close(Case(SAME, x=fed(x), w=weights(256, 256, 3, 3)))


def test_a_cast_stays_exact_in_another_graph():
    case = Case("y = Cast<to=16>(x)", x=fed(np.full(32, 1e-39, np.float32)))
    clika.load(case.model(False), precision="bf16").run(next(case.feeds(False)))
    case.check(False)
