"""The operators of ai.onnx.ml that are arithmetic on rows of features."""

import numpy as np

from clika_core._shapes.assumptions import Undecided
from clika_core._shapes.context import Context, Fact, Inferred, only_floats, result, rule


@rule("Scaler", domain="ai.onnx.ml")
def scaler(c: Context, x: Fact, *, offset: tuple[float, ...] = (0.0,), scale: tuple[float, ...] = (1.0,)) -> Inferred:
    only_floats(x)
    if not all(len(values) == 1 or (x.rank and c.try_equal(x.shape[-1], len(values))) for values in (offset, scale)):
        raise Undecided
    return result(np.float32, x.shape, offset=np.array(offset, np.float32), scale=np.array(scale, np.float32))


@rule("Normalizer", domain="ai.onnx.ml")
def normalizer(c: Context, x: Fact, *, norm: str = "MAX") -> Inferred:
    only_floats(x)
    if x.rank == 0 or norm not in ("MAX", "L1", "L2"):
        raise Undecided
    return result(np.float32, x.shape, norm=norm)


@rule("LinearRegressor", domain="ai.onnx.ml")
def linear_regressor(
    c: Context,
    x: Fact,
    *,
    coefficients: tuple[float, ...],
    intercepts: tuple[float, ...] = (),
    targets: int = 1,
    post_transform: str = "NONE",
) -> Inferred:
    only_floats(x)
    fits = x.rank in (1, 2) and targets > 0 and len(intercepts) in (0, targets) and len(coefficients) > 0
    if not fits or not c.try_equal(x.shape[-1] * targets, len(coefficients)) or len(coefficients) % targets:
        raise Undecided
    weights, bias = np.array(coefficients, np.float32).reshape(targets, -1).T, np.array(intercepts or 0, np.float32)
    shape = (x.shape[0] if x.rank == 2 else 1, targets)
    return result(np.float32, shape, weights=weights, bias=bias, post_transform=post_transform)
