"""The operators of ai.onnx.ml that are arithmetic on rows of features."""

import numpy as np

from clika_core._ir.loops.builder import Builder
from clika_core._ir.loops.products import product
from clika_core._ir.loops.tensor import Tensor, equal, sqrt, where
from clika_core._ir.nodes import Node
from clika_core._types import Array
from clika_core.ops._lowerings.activations import sigmoid
from clika_core.ops._lowerings.reductions import position_of, softmax
from clika_core.ops._lowerings.registry import lowering


@lowering("Scaler", domain="ai.onnx.ml")
def scaler(b: Builder, x: Tensor, *, offset: Array, scale: Array) -> Tensor:
    return (x - b.constant(offset.squeeze()).cast(x.dtype)) * b.constant(scale.squeeze()).cast(x.dtype)


@lowering("Normalizer", domain="ai.onnx.ml", family="reduce")
def normalizer(b: Builder, x: Tensor, *, norm: str) -> Tensor:
    axes = [x.rank - 1]
    if norm == "MAX":
        divisor = x.reduce("max", axes)
    else:
        divisor = abs(x).reduce("sum", axes) if norm == "L1" else sqrt((x * x).reduce("sum", axes))
    return x / where(equal(divisor, 0), 1, divisor)


def _unusual_transform(node: Node) -> str | None:
    name = node.attributes["post_transform"]
    return None if name in ("NONE", "LOGISTIC", "SOFTMAX") else f"no generated kernel for {name}"


def _scores(b: Builder, x: Tensor, weights: Array, bias: Array) -> Tensor:
    rows = x.reshape((b.shape[0], x.shape[-1]))
    return product(rows, b.constant(weights).cast(x.dtype)) + b.constant(bias).cast(x.dtype)


def _transformed(b: Builder, scores: Tensor, name: str) -> Tensor:
    return softmax(b, scores, axes=[1]) if name == "SOFTMAX" else sigmoid(b, scores) if name == "LOGISTIC" else scores


@lowering("LinearRegressor", domain="ai.onnx.ml", family="kernel", declines=_unusual_transform)
def linear_regressor(b: Builder, x: Tensor, *, weights: Array, bias: Array, post_transform: str) -> Tensor:
    return _transformed(b, _scores(b, x, weights, bias), post_transform)


@lowering("LinearClassifier", domain="ai.onnx.ml", family="kernel", declines=_unusual_transform)
def linear_classifier(
    b: Builder, x: Tensor, *, weights: Array, bias: Array, labels: Array, post_transform: str
) -> tuple[Tensor, Tensor]:
    scores = b.store(_scores(b, x, weights, bias).cast(np.float32))
    best = position_of("max", scores, 1).reshape(b.shape)
    return b.take(b.constant(labels), {0: best}, b.shape), _transformed(b, scores, post_transform)


@lowering("ArrayFeatureExtractor", domain="ai.onnx.ml", family="view")
def array_feature_extractor(b: Builder, x: Tensor, indices: Tensor) -> Tensor:
    x, last = x.reshape((*b.shape[:-1], x.shape[-1])), len(b.shape) - 1
    return b.take(x, {last: b.checked(indices, x.shape[last], from_end=False).along(last, x.rank)}, b.shape)
