"""Dead channels are kept off the slow path of subnormal numbers, and no result that is normal changes for it."""

import numpy as np
import pytest
from support.jit.cases import Case, fed, normal, weights

TINY = np.finfo(np.float32).tiny


def _dead(*shape):
    """The first filter and the first input channel are dead."""
    w = abs(weights(*shape))
    w[0] = w[:, 0] = 1e-41
    return w


def _run(text, x, **constants):
    case = Case(text, x=fed(np.float32(x)), **constants)
    ((y,),), ((threaded,),) = (case.compiled(False, threads) for threads in (1, 3))
    assert y.tobytes() == threaded.tobytes()
    return y


def _rows(depth):
    """Ordinary, huge, huge on the dead channel alone, infinite there, and subnormal."""
    x = np.tile(abs(normal(5, depth).array()), (4, 1))
    x[1] *= 1e35
    x[2], x[2, 0], x[3, 0], x[4] = 0, 3e38, np.inf, 5e-39
    return x


@pytest.mark.parametrize(("depth", "columns"), [(64, 45), (1536, 40), (256, 3)])
def test_a_product_with_dead_weights_changes_no_normal_result(depth, columns):
    x, w = _rows(depth), _dead(depth, columns)
    np.testing.assert_allclose(_run("y = MatMul(x, w)", x, w=w), x.astype(float) @ w, rtol=1e-5, atol=TINY)


def test_a_convolution_with_dead_weights_changes_no_normal_result():
    x, w = _rows(12).T.reshape(1, 12, 4, 5), _dead(20, 12, 3, 3)
    Case("y = Conv<pads=[1,1,1,1], strides=[2,1]>(x, w)", x=fed(x), w=w).check(False)


def test_subnormal_inputs_meet_huge_weights():
    x, w = np.full((3, 64), 1e-40, np.float32), _dead(64, 32)
    w[:, 5] = 1e30
    np.testing.assert_allclose(_run("y = MatMul(x, w)", x, w=w)[:, 5], x.astype(float) @ w[:, 5], rtol=1e-5)


@pytest.mark.parametrize(
    ("ending", "function"),
    [
        ("y = Log(s)", np.log),
        ("m = Max(s, epsilon) y = Log(m)", lambda s: np.log(np.maximum(s, 1e-38))),
        ("y = Mul(s, huge)", lambda s: s * 1e36),
        ("y = Sign(s)", np.sign),
        ("y = Div(s, s)", np.ones_like),
        ("y = Greater(s, zero)", np.ones_like),
    ],
)
def test_an_epilogue_that_can_tell_sees_subnormal_sums_and_biases(ending, function):
    x, w, bias = np.float32([[1] * 64, [0] * 64]), _dead(64, 32), abs(weights(32))
    bias[0] = 1e-39
    y = _run(f"s = Gemm(x, w, bias) {ending}", x, w=w, bias=bias, epsilon=1e-38, huge=1e36, zero=0.0)
    np.testing.assert_allclose(y, function(x.astype(float) @ w + bias), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("activation", ["Identity", "Relu", "LeakyRelu", "Gelu", "HardSwish", "Swish"])
def test_a_dead_channel_hands_the_next_layer_zeros(activation):
    x, w, bias = normal(9, 64).array(), _dead(64, 32), weights(32)
    bias[0] = 1e-39
    case = Case(f"s = Gemm(x, w, bias) y = {activation}(s)", opset=24, x=fed(x), w=w, bias=bias)
    case.check(False)
    assert not case.compiled(False)[0][0][:, 0].any()


def test_weights_that_are_all_subnormal_are_kept():
    x, w = np.ones((3, 64), np.float32), np.full((64, 48), 1e-40, np.float32)
    np.testing.assert_allclose(_run("y = MatMul(x, w)", x, w=w), x @ w, rtol=1e-5)
