"""`precision="tf32"` is as accurate as TF32. On a processor without quick int16 products it changes nothing."""

import numpy as np
import pytest
from support.jit.cases import Case, fed, normal, weights
from support.jit.families import FAMILIES
from support.jit.guards import HOST, TARGETS, compiling_for
from support.jit.transformers import TRANSFORMER_CASES

import clika_core as clika

#: Rounding both operands to TF32's 11 bits gives a product this error.
TF32_ERROR = 3e-4
PRODUCT = "y = MatMul(x, w)"
ROUNDED = [
    Case(PRODUCT, kernel="matmul", x=normal("N", 67), w=weights(67, 50)),
    Case(PRODUCT, kernel="matmul", x=normal("B", "N", 1153), w=weights(1153, 130)),
    Case("t = Transpose(x) y = Gemm(t, w, b)", kernel="matmul", x=normal(768, "N"), w=weights(768, 96), b=weights(96)),
    Case("y = Conv(x, w)", kernel="matmul", x=normal("B", 64, "H", "W"), w=weights(80, 64, 1, 1)),
    Case("y = Conv<strides=[2, 2]>(x, w)", kernel="convolution", x=normal("B", 33, "H", "W"), w=weights(24, 33, 3, 3)),
    Case(
        "y = Conv<strides=[2], pads=[3, 2]>(x, w)", kernel="convolution", x=normal("B", 400, "N"), w=weights(70, 400, 5)
    ),
    Case("y = Attention(q, k, v)", kernel="attention", **{name: normal("B", 2, "N", 64) for name in "qkv"}),
    Case(
        "y = Attention(q, k, v)",
        kernel="attention",
        q=normal(1, 3, "N", 34),
        k=normal(1, 3, "3 * M", 34),
        v=normal(1, 3, "3 * M", 42),
    ),
]
SLOW = [*FAMILIES["products"], *FAMILIES["convolutions"], *FAMILIES["attention"], *TRANSFORMER_CASES]
needs_shorts = pytest.mark.skipif(not HOST.has_quick_shorts, reason="this processor has no quick int16 products")


def _run(case, target=HOST, threads=2):
    """For each output, its rounded and its plain values in each run. And the kernels that ran."""
    plain = clika.load(case.model(True), jit=False)
    with compiling_for(target), clika.load(case.model(True), precision="tf32", threads=threads) as fast:
        outputs = [zip(*map(graph.run, case.feeds(True)), strict=True) for graph in (fast, plain)]
        return list(zip(*outputs, strict=True)), {node.kernel for node in fast.placement_report()}


def _assert_close(actual, expected, error):
    actual, expected = actual.astype(float), expected.astype(float)
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(actual[~finite], expected[~finite])
    assert np.linalg.norm(actual[finite] - expected[finite]) <= error * np.linalg.norm(expected[finite])


def _check(case, target=HOST, error=TF32_ERROR):
    """Over all the sizes at once, since a lone sum may cancel."""
    outputs, kernels = _run(case, target)
    for pair in outputs:
        _assert_close(*(np.concatenate([y.ravel() for y in runs]) for runs in pair), error)
    return kernels


def _check_each_row(case, kernel):
    (((actual,), (expected,)),), kernels = _run(case)
    assert f"jit:{kernel}.int16" in kernels
    for pair in zip(*(y.reshape(-1, y.shape[-1]) for y in (actual, expected)), strict=True):
        _assert_close(*pair, 2 * TF32_ERROR)


@pytest.mark.parametrize("target", ["host", "avx2", "avx2-vnni"])
@pytest.mark.parametrize("case", ROUNDED, ids=str)
def test_products_are_in_int16_where_that_is_quicker(case, target):
    if target not in TARGETS:
        pytest.skip(f"this processor cannot run {target}")
    assert (f"jit:{case.kernel}.int16" in _check(case, TARGETS[target])) == TARGETS[target].has_quick_shorts


@pytest.mark.slow
@pytest.mark.parametrize("case", SLOW, ids=str)
def test_is_close_to_the_numpy_kernels(case):
    is_half = any(x.dtype.itemsize == 2 for x in case.inputs.values())
    _check(case, error=1e-2 if is_half else 1e-3)


def _unusual_rows(depth):
    x = normal(14, depth).array()
    for row, factor in enumerate([0, 1e35, 1e20, 1e-20, 1e-33]):
        x[row] *= np.float32(factor)
    x[5, 3], x[6, -1], x[7, 9] = np.inf, -np.inf, np.nan
    x[8, [0, -2]] = np.inf, -np.inf
    x[9], x[10, 1:], x[11, 7] = 1, 0, 1e6
    return x


@needs_shorts
@pytest.mark.parametrize("depth", [64, 801])
def test_rows_that_are_zero_huge_tiny_or_not_finite(depth):
    w = weights(depth, 100)
    w[3, :5], w[3, 5:10] = 0, 1e-9
    _check_each_row(Case(PRODUCT, x=fed(_unusual_rows(depth)), w=w), "matmul")


@needs_shorts
def test_a_pixel_reaches_only_its_own_windows():
    x = np.tile(_unusual_rows(64).T, 3)[None]
    text = "c = Conv<strides=[2], pads=[1, 1]>(x, w) y = Transpose<perm=[0, 2, 1]>(c)"
    _check_each_row(Case(text, x=fed(x), w=weights(100, 64, 3)), "convolution")


@needs_shorts
def test_no_sum_overflows_when_rows_and_columns_point_the_same_way():
    w = np.abs(weights(384, 64))
    w[:, 0], w[1:, 1] = 1, 1e-9
    _check_each_row(Case(PRODUCT, x=fed(np.concatenate([w.T, -w.T])), w=w), "matmul")


@needs_shorts
def test_features_in_different_units_all_count():
    units = np.logspace(-4, 6, 96, dtype=np.float32)
    _check_each_row(Case(PRODUCT, x=fed(normal(9, 96).array() * units), w=weights(96, 100) / units[:, None]), "matmul")


@pytest.mark.parametrize("w", [np.eye(64, dtype=np.float32), np.full((64, 64), np.inf, np.float32)])
def test_a_matrix_that_selects_or_is_not_finite_stays_exact(w):
    assert "jit:matmul" in _check(Case(PRODUCT, x=fed(np.logspace(-9, 9, 64, dtype=np.float32)[None]), w=w), error=0)


@needs_shorts
@pytest.mark.parametrize("poison", [1e30, np.inf, np.nan])
@pytest.mark.parametrize("operand", "qkv")
def test_attention_with_one_unusual_row(operand, poison):
    inputs = {name: normal(1, 2, 100, 64).array(name) for name in "qkv"}
    inputs[operand][0, 1, 97, 5] = poison
    text = """t = Transpose<perm=[0, 1, 3, 2]>(k)  s = MatMul(q, t)  r = Mul(s, eighth)  m = Where(keep, r, low)
        p = Softmax(m)  y = MatMul(p, v)"""
    constants = {"keep": np.arange(100) < 90, "low": -np.inf, "eighth": 0.125}
    _check_each_row(Case(text, **{name: fed(x) for name, x in inputs.items()}, **constants), "attention")


@needs_shorts
def test_attention_keeps_the_many_small_weights_beside_one_large():
    q, k = np.ones((1, 1, 16, 64), np.float32), np.zeros((1, 1, 900, 64), np.float32)
    k[..., 0, :] = 1.2
    v = np.abs(normal(1, 1, 900, 64).array())
    _check_each_row(Case("y = Attention(q, k, v)", q=fed(q), k=fed(k), v=fed(v)), "attention")


@needs_shorts
def test_a_row_has_the_same_bits_alone_and_at_any_thread_count():
    case = Case(PRODUCT, x=normal("N", 800), w=weights(800, 300))
    x, results = case.inputs["x"].array(), []
    for threads in 1, 3:
        with clika.load(case.model(True), precision="tf32", threads=threads) as graph:
            results += [graph.run([x])[0], np.concatenate([graph.run([row[None]])[0] for row in x])]
    assert len({y.tobytes() for y in results}) == 1
