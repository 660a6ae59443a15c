"""The operators of ai.onnx.ml that are arithmetic on rows of features."""

from clika_core._nodes import Node
from clika_core._types import Array
from clika_core.loops._builder import Builder
from clika_core.loops._operators.activations import sigmoid
from clika_core.loops._operators.reductions import softmax
from clika_core.loops._operators.registry import lowering
from clika_core.loops._products import product
from clika_core.loops._tensor import Tensor, equal, sqrt, where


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


@lowering("LinearRegressor", domain="ai.onnx.ml", family="kernel", declines=_unusual_transform)
def linear_regressor(b: Builder, x: Tensor, *, weights: Array, bias: Array, post_transform: str) -> Tensor:
    rows = x.reshape((b.shape[0], x.shape[-1]))
    y = product(rows, b.constant(weights).cast(x.dtype)) + b.constant(bias).cast(x.dtype)
    return (
        softmax(b, y, axes=[1]) if post_transform == "SOFTMAX" else sigmoid(b, y) if post_transform == "LOGISTIC" else y
    )
