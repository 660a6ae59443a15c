"""Activation functions."""

import math
from collections.abc import Callable, Iterable

from clika_core._ir.loops.builder import Builder
from clika_core._ir.loops.tensor import Tensor, apply, clamp, erf, exp, maximum, minimum, tanh, where
from clika_core._ir.nodes import Node
from clika_core.ops._lowerings.registry import lowering, unless_float, unless_number


@lowering("Relu", declines=unless_number)
def relu(b: Builder, x: Tensor) -> Tensor:
    return maximum(x, 0)


@lowering("LeakyRelu", declines=unless_float)
def leaky_relu(b: Builder, x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return where(x < 0, x * alpha, x)


@lowering("PRelu", declines=unless_number)
def prelu(b: Builder, x: Tensor, slope: Tensor) -> Tensor:
    return where(x < 0, x * slope, x)


@lowering("ThresholdedRelu", declines=unless_float)
def thresholded_relu(b: Builder, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return where(x > alpha, x, 0)


def _exp_minus_one(x: Tensor) -> Tensor:
    """For x <= 1, without cancellation near zero."""
    half = tanh(x * 0.5)
    return (half + half) / (1 - half)


@lowering("Expm1", declines=unless_float)
def expm1(b: Builder, x: Tensor) -> Tensor:
    return where(abs(x) < 1, _exp_minus_one(x), exp(x) - 1)


@lowering("Elu", declines=unless_float)
def elu(b: Builder, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return where(x < 0, _exp_minus_one(x) * alpha, x)


@lowering("Selu", declines=unless_float)
def selu(b: Builder, x: Tensor, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Tensor:
    return elu(b, x, alpha=alpha) * gamma


@lowering("Celu", declines=unless_float)
def celu(b: Builder, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    scaled = x / alpha
    return maximum(x, 0) + minimum(where(scaled < 0, _exp_minus_one(scaled), exp(scaled) - 1) * alpha, 0)


@lowering("Sigmoid", declines=unless_float)
def sigmoid(b: Builder, x: Tensor) -> Tensor:
    return 1 / (1 + exp(-x))


@lowering("HardSigmoid", declines=unless_float)
def hard_sigmoid(b: Builder, x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return clamp(x * alpha + beta, 0, 1)


@lowering("HardSwish", declines=unless_float)
def hard_swish(b: Builder, x: Tensor) -> Tensor:
    return x * hard_sigmoid(b, x, alpha=1 / 6)


@lowering("Swish", declines=unless_float)
def swish(b: Builder, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return x * sigmoid(b, x * alpha)


@lowering("Softplus", declines=unless_float)
def softplus(b: Builder, x: Tensor) -> Tensor:
    return maximum(x, 0) + apply("log1p", exp(-abs(x)))


@lowering("Mish", declines=unless_float)
def mish(b: Builder, x: Tensor) -> Tensor:
    # tanh(log(1 + e)) as a ratio, which is 1 in either precision from x = 20 on.
    power = exp(minimum(x, 20))
    grown = power * (power + 2)
    return x * (grown / (grown + 2))


@lowering("Softsign", declines=unless_float)
def softsign(b: Builder, x: Tensor) -> Tensor:
    return x / (1 + abs(x))


@lowering("Shrink", declines=unless_float)
def shrink(b: Builder, x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    return where(x < -lambd, x + bias, where(x > lambd, x - bias, 0))


def _unknown_gelu(node: Node) -> str | None:
    return unless_float(node) if node.attributes.get("approximate", "none") in ("none", "tanh") else "unknown form"


@lowering("Gelu", declines=_unknown_gelu)
def gelu(b: Builder, x: Tensor, *, approximate: str = "none") -> Tensor:
    if approximate == "tanh":
        return x * sigmoid(b, x * (x * x * 0.044715 + 1) * math.sqrt(8 / math.pi))
    return x * 0.5 * (erf(x * math.sqrt(0.5)) + 1)


@lowering("GeGLU", declines=_unknown_gelu)
def geglu(b: Builder, gate: Tensor, value: Tensor, *, approximate: str = "none") -> Tensor:
    return gelu(b, gate, approximate=approximate) * value


@lowering("SwiGLU", declines=unless_float)
def swiglu(b: Builder, gate: Tensor, value: Tensor, *, alpha: float = 1.0) -> Tensor:
    return swish(b, gate, alpha=alpha) * value


#: By name in lower case: the lowering, and the names of the keywords that its parameters stand for.
NAMED: dict[str, tuple[Callable[..., Tensor], tuple[str, ...]]] = {
    "affine": (lambda b, x, alpha=1.0, beta=0.0: x * alpha + beta, ("alpha", "beta")),
    "clip": (lambda b, x, low=-math.inf, high=math.inf: clamp(x, low, high), ("low", "high")),
    "elu": (elu, ("alpha",)),
    "hardsigmoid": (hard_sigmoid, ("alpha", "beta")),
    "hardswish": (hard_swish, ()),
    "leakyrelu": (leaky_relu, ("alpha",)),
    "relu": (relu, ()),
    "scaledtanh": (lambda b, x, alpha=1.0, beta=1.0: tanh(x * beta) * alpha, ("alpha", "beta")),
    "selu": (selu, ("alpha", "gamma")),
    "sigmoid": (sigmoid, ()),
    "softplus": (softplus, ()),
    "softsign": (softsign, ()),
    "tanh": (lambda b, x: tanh(x), ()),
    "thresholdedrelu": (thresholded_relu, ("alpha",)),
}


def named(x: Tensor, name: str, parameters: Iterable[float | None]) -> Tensor:
    """The activation that an attribute names. A parameter that is missing, or None, takes its default."""
    function, keywords = NAMED[name.lower()]
    given = {keyword: value for keyword, value in zip(keywords, parameters, strict=False) if value is not None}
    return function(x.builder, x, **given)
