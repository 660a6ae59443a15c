"""Linear regressors and classifiers."""

import numpy as np

from clika_core._ir.assumptions import Undecided
from clika_core._ir.dims import Shape
from clika_core._ir.loops.builder import Builder
from clika_core._ir.loops.products import product
from clika_core._ir.loops.tensor import Tensor
from clika_core._ir.nodes import Node
from clika_core._plugins.operators import Operator
from clika_core._types import Array
from clika_core.ops._activations import lower_sigmoid
from clika_core.ops._context import Context, Fact, Inferred, only_floats, result
from clika_core.ops._ml import DOMAIN
from clika_core.ops._reductions import position_of
from clika_core.ops._softmax import lower_softmax


def _weights_and_bias(
    c: Context, x: Fact, coefficients: tuple[float, ...], intercepts: tuple[float, ...], targets: int
) -> tuple[Shape, Array, Array]:
    """The shape of the scores, the weights as [features, targets], and the bias."""
    only_floats(x)
    fits = x.rank in (1, 2) and targets > 0 and len(intercepts) in (0, targets) and len(coefficients) > 0
    if not fits or not c.try_equal(x.shape[-1] * targets, len(coefficients)) or len(coefficients) % targets:
        raise Undecided
    weights, bias = np.array(coefficients, np.float32).reshape(targets, -1).T, np.array(intercepts or 0, np.float32)
    return (x.shape[0] if x.rank == 2 else 1, targets), weights, bias


def infer_linear_regressor(
    c: Context,
    x: Fact,
    *,
    coefficients: tuple[float, ...],
    intercepts: tuple[float, ...] = (),
    targets: int = 1,
    post_transform: str = "NONE",
) -> Inferred:
    shape, weights, bias = _weights_and_bias(c, x, coefficients, intercepts, targets)
    return result(np.float32, shape, weights=weights, bias=bias, post_transform=post_transform)


def _unusual_transform(node: Node) -> str | None:
    name = node.attributes["post_transform"]
    return None if name in ("NONE", "LOGISTIC", "SOFTMAX") else f"no generated kernel for {name}"


def _transformed(b: Builder, scores: Tensor, name: str) -> Tensor:
    return (
        lower_softmax(b, scores, axes=[1])
        if name == "SOFTMAX"
        else lower_sigmoid(b, scores)
        if name == "LOGISTIC"
        else scores
    )


def _scores(b: Builder, x: Tensor, weights: Array, bias: Array) -> Tensor:
    rows = x.reshape((b.shape[0], x.shape[-1]))
    return product(rows, b.constant(weights).cast(x.dtype)) + b.constant(bias).cast(x.dtype)


def lower_linear_regressor(b: Builder, x: Tensor, *, weights: Array, bias: Array, post_transform: str) -> Tensor:
    return _transformed(b, _scores(b, x, weights, bias), post_transform)


def infer_linear_classifier(
    c: Context,
    x: Fact,
    *,
    coefficients: tuple[float, ...],
    intercepts: tuple[float, ...] = (),
    classlabels_strings: tuple[str, ...] = (),
    classlabels_ints: tuple[int, ...] = (),
    post_transform: str = "NONE",
    multi_class: int = 0,
) -> Inferred:
    if classlabels_strings:
        raise Undecided
    if len(classlabels_ints) == 2 and len(intercepts) == 1:  # Only the second class has a score.
        coefficients, intercepts = (*(-n for n in coefficients), *coefficients), (-intercepts[0], intercepts[0])
    shape, weights, bias = _weights_and_bias(c, x, coefficients, intercepts, len(classlabels_ints))
    labels = np.array(classlabels_ints, np.int64)
    resolved = {"weights": weights, "bias": bias, "labels": labels, "post_transform": post_transform}
    return Inferred([(labels.dtype, shape[:1]), (weights.dtype, shape)], resolved)


def lower_linear_classifier(
    b: Builder, x: Tensor, *, weights: Array, bias: Array, labels: Array, post_transform: str
) -> tuple[Tensor, Tensor]:
    scores = b.store(_scores(b, x, weights, bias).cast(np.float32))
    best = position_of("max", scores, 1).reshape(b.shape)
    return b.take(b.constant(labels), {0: best}, b.shape), _transformed(b, scores, post_transform)


OPERATORS = [
    Operator(
        "LinearRegressor",
        domain=DOMAIN,
        shape=infer_linear_regressor,
        lower=lower_linear_regressor,
        declines=_unusual_transform,
        fuses_as="kernel",
    ),
    Operator(
        "LinearClassifier",
        domain=DOMAIN,
        shape=infer_linear_classifier,
        lower=lower_linear_classifier,
        declines=_unusual_transform,
        fuses_as="kernel",
    ),
]
