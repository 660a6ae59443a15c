"""The operators of ai.onnx.ml that are arithmetic on rows of features."""

import numpy as np

from clika_core._ir.assumptions import Undecided
from clika_core._ir.dims import Shape, product
from clika_core._types import Array
from clika_core.ops._context import Context, Fact, Inferred, only_floats, only_integers, result, rule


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
    shape, weights, bias = _affine(c, x, coefficients, intercepts, targets)
    return result(np.float32, shape, weights=weights, bias=bias, post_transform=post_transform)


@rule("LinearClassifier", domain="ai.onnx.ml")
def linear_classifier(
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
    shape, weights, bias = _affine(c, x, coefficients, intercepts, len(classlabels_ints))
    labels = np.array(classlabels_ints, np.int64)
    resolved = {"weights": weights, "bias": bias, "labels": labels, "post_transform": post_transform}
    return Inferred([(labels.dtype, shape[:1]), (weights.dtype, shape)], resolved)


def _affine(
    c: Context, x: Fact, coefficients: tuple[float, ...], intercepts: tuple[float, ...], targets: int
) -> tuple[Shape, Array, Array]:
    """The shape of the scores, the weights as [features, targets], and the bias."""
    only_floats(x)
    fits = x.rank in (1, 2) and targets > 0 and len(intercepts) in (0, targets) and len(coefficients) > 0
    if not fits or not c.try_equal(x.shape[-1] * targets, len(coefficients)) or len(coefficients) % targets:
        raise Undecided
    weights, bias = np.array(coefficients, np.float32).reshape(targets, -1).T, np.array(intercepts or 0, np.float32)
    return (x.shape[0] if x.rank == 2 else 1, targets), weights, bias


@rule("ArrayFeatureExtractor", domain="ai.onnx.ml")
def array_feature_extractor(c: Context, x: Fact, indices: Fact) -> Inferred:
    only_integers(indices)
    if x.rank == 0 or not (c.sound or c.try_at_most(1, x.shape[-1])):
        raise Undecided
    return result(x.dtype, (*(x.shape[:-1] or (1,)), product(indices.shape)))
