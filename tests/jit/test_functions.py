"""The inline float32 functions over their whole range, against float64."""

import math

import numpy as np
import pytest
from support.jit.cases import Case, fed
from support.jit.guards import TARGETS, compiling_for
from support.single_node import NEWEST_OPSET

TINY = np.finfo(np.float32).smallest_subnormal
# One bit pattern in 20,011 reaches every exponent, the subnormal numbers and NaN.
EVERYWHERE = np.concatenate(
    [
        np.arange(0, 2**32, 20011, dtype=np.uint32).view(np.float32),
        np.linspace(-110, 110, 50001, dtype=np.float32),
        np.float32([0, -0.0, np.inf, -np.inf, TINY, -TINY, 1, -1, np.finfo(np.float32).max]),
    ]
)


def softplus(x):
    return np.logaddexp(x, 0)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("operator", "exact", "ulps", "floor"),
    [
        ("Exp", np.exp, 4, TINY),
        ("Expm1", np.expm1, 8, 2 * TINY),
        ("Log", np.log, 4, 0),
        ("Log1p", np.log1p, 6, 0),
        ("Tanh", np.tanh, 6, 0),
        ("Erf", np.vectorize(math.erf), 6, TINY),
        ("Sin", np.sin, 4, 1e-9),
        ("Cos", np.cos, 4, 1e-9),
        ("Sigmoid", lambda x: 1 / (1 + np.exp(-x)), 6, 1e-38),
        ("Softplus", softplus, 8, TINY),
        ("Sqrt", np.sqrt, 1, 0),
    ],
)
def test_is_accurate_everywhere(target, operator, exact, ulps, floor):
    with compiling_for(TARGETS[target]):
        ((y,),) = Case(f"y = {operator}(x)", x=fed(EVERYWHERE), opset=NEWEST_OPSET).compiled(dynamic=False)
    with np.errstate(all="ignore"):
        expected = exact(EVERYWHERE.astype(np.float64)).astype(np.float32)
    np.testing.assert_allclose(y, expected, rtol=ulps * 2.0**-23, atol=floor)
    assert (np.signbit(y) == np.signbit(expected))[(EVERYWHERE == 0) & (expected == 0)].all()


@pytest.mark.parametrize("target", TARGETS)
def test_powers_are_accurate_everywhere(target):
    exponents = np.float32([[0, 0.75, -0.5, 1 / 3, 2.2, 3, -1, 60, -1e7, np.inf, np.nan]]).T
    with compiling_for(TARGETS[target]):
        ((y,),) = Case("y = Pow(x, e)", x=fed(EVERYWHERE), e=fed(exponents)).compiled(dynamic=False)
    with np.errstate(all="ignore"):
        expected = (EVERYWHERE.astype(np.float64) ** exponents).astype(np.float32)
    # The libraries disagree on whether a signalling NaN to the power of 0 is 1.
    y, expected = (values[:, ~np.isnan(EVERYWHERE)] for values in (y, expected))
    np.testing.assert_allclose(y, expected, rtol=2.0**-23, atol=TINY)
    assert (np.signbit(y) == np.signbit(expected))[expected == 0].all()


@pytest.mark.parametrize("target", TARGETS)
def test_powers_that_a_float_can_hold_are_exact(target):
    x, exponents = np.arange(1, 50, dtype=np.float32), np.float32([[0, 1, 2, 3, 4]]).T
    with compiling_for(TARGETS[target]):
        ((y, y1),) = Case(
            "y = Pow(x, e) y1 = Pow(squares, half)",
            x=fed(x),
            e=fed(exponents),
            squares=fed(x * x),
            half=fed(np.float32(0.5)),
        ).compiled(dynamic=False)
    np.testing.assert_array_equal(y, x.astype(np.float64) ** exponents)
    np.testing.assert_array_equal(y1, x)
