"""Activation functions."""

import math
from typing import Any

from clika_core._ir.loops.builder import Builder
from clika_core._ir.loops.tensor import Tensor, apply, clamp, erf, exp, maximum, minimum, where
from clika_core._ir.nodes import Node
from clika_core._plugins.operators import Operator
from clika_core.ops._context import Context, Fact, Inferred, common_type, result
from clika_core.ops._declining import unless_float, unless_number
from clika_core.ops._elementwise import exp_minus_one, infer_unary
from clika_core.ops._upgrading import Rewrite, align_second_input


def lower_relu(b: Builder, x: Tensor) -> Tensor:
    return maximum(x, 0)


def lower_leaky_relu(b: Builder, x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return where(x < 0, x * alpha, x)


def upgrade_slope_per_channel(rewrite: Rewrite) -> None:
    align_second_input(rewrite, 1)


def infer_prelu(c: Context, x: Fact, slope: Fact) -> Inferred:
    c.broadcast_to(slope, x.shape)
    return result(common_type(x, slope), x.shape)


def lower_prelu(b: Builder, x: Tensor, slope: Tensor) -> Tensor:
    return where(x < 0, x * slope, x)


def lower_thresholded_relu(b: Builder, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return where(x > alpha, x, 0)


def lower_shrink(b: Builder, x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    return where(x < -lambd, x + bias, where(x > lambd, x - bias, 0))


def lower_elu(b: Builder, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return where(x < 0, exp_minus_one(x) * alpha, x)


def upgrade_selu(rewrite: Rewrite) -> None:
    rewrite.attributes.setdefault("alpha", 1.6732)
    rewrite.attributes.setdefault("gamma", 1.0507)


def lower_selu(
    b: Builder, x: Tensor, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323
) -> Tensor:
    return lower_elu(b, x, alpha=alpha) * gamma


def lower_celu(b: Builder, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    scaled = x / alpha
    return maximum(x, 0) + minimum(where(scaled < 0, exp_minus_one(scaled), exp(scaled) - 1) * alpha, 0)


def lower_sigmoid(b: Builder, x: Tensor) -> Tensor:
    return 1 / (1 + exp(-x))


def lower_hard_sigmoid(b: Builder, x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return clamp(x * alpha + beta, 0, 1)


def lower_swish(b: Builder, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return x * lower_sigmoid(b, x * alpha)


def lower_hard_swish(b: Builder, x: Tensor) -> Tensor:
    return x * lower_hard_sigmoid(b, x, alpha=1 / 6)


def lower_softplus(b: Builder, x: Tensor) -> Tensor:
    return maximum(x, 0) + apply("log1p", exp(-abs(x)))


def lower_softsign(b: Builder, x: Tensor) -> Tensor:
    return x / (1 + abs(x))


def lower_mish(b: Builder, x: Tensor) -> Tensor:
    # tanh(log(1 + e)) as a ratio, which is 1 in either precision from x = 20 on.
    power = exp(minimum(x, 20))
    grown = power * (power + 2)
    return x * (grown / (grown + 2))


def _unknown_gelu(node: Node) -> str | None:
    return unless_float(node) if node.attributes.get("approximate", "none") in ("none", "tanh") else "unknown form"


def lower_gelu(b: Builder, x: Tensor, *, approximate: str = "none") -> Tensor:
    if approximate == "tanh":
        return x * lower_sigmoid(b, x * (x * x * 0.044715 + 1) * math.sqrt(8 / math.pi))
    return x * 0.5 * (erf(x * math.sqrt(0.5)) + 1)


def infer_gated(c: Context, gate: Fact, value: Fact, **attributes: Any) -> Inferred:
    c.require_shape(value, gate.shape)
    return result(common_type(gate, value), gate.shape, **attributes)


def lower_geglu(b: Builder, gate: Tensor, value: Tensor, *, approximate: str = "none") -> Tensor:
    return lower_gelu(b, gate, approximate=approximate) * value


def lower_swiglu(b: Builder, gate: Tensor, value: Tensor, *, alpha: float = 1.0) -> Tensor:
    return lower_swish(b, gate, alpha=alpha) * value


OPERATORS = [
    Operator("Relu", shape=infer_unary, lower=lower_relu, declines=unless_number),
    Operator("LeakyRelu", shape=infer_unary, lower=lower_leaky_relu, declines=unless_float),
    Operator(
        "PRelu", upgrades={7: upgrade_slope_per_channel}, shape=infer_prelu, lower=lower_prelu, declines=unless_number
    ),
    Operator("ThresholdedRelu", shape=infer_unary, lower=lower_thresholded_relu, declines=unless_float),
    Operator("Shrink", shape=infer_unary, lower=lower_shrink, declines=unless_float),
    Operator("Elu", shape=infer_unary, lower=lower_elu, declines=unless_float),
    Operator("Selu", upgrades={6: upgrade_selu}, shape=infer_unary, lower=lower_selu, declines=unless_float),
    Operator("Celu", shape=infer_unary, lower=lower_celu, declines=unless_float),
    Operator("Sigmoid", shape=infer_unary, lower=lower_sigmoid, declines=unless_float),
    Operator("HardSigmoid", shape=infer_unary, lower=lower_hard_sigmoid, declines=unless_float),
    Operator("Swish", shape=infer_unary, lower=lower_swish, declines=unless_float),
    Operator("HardSwish", shape=infer_unary, lower=lower_hard_swish, declines=unless_float),
    Operator("Softplus", shape=infer_unary, lower=lower_softplus, declines=unless_float),
    Operator("Softsign", shape=infer_unary, lower=lower_softsign, declines=unless_float),
    Operator("Mish", shape=infer_unary, lower=lower_mish, declines=unless_float),
    Operator("Gelu", shape=infer_unary, lower=lower_gelu, declines=_unknown_gelu),
    Operator("GeGLU", shape=infer_gated, lower=lower_geglu, declines=_unknown_gelu),
    Operator("SwiGLU", shape=infer_gated, lower=lower_swiglu, declines=unless_float),
]
