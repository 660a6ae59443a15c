"""Activation functions."""

import math

import numpy as np

from clika_core.backend import Array
from clika_cpu.kernels.arguments import require_broadcast, require_choice, require_same_type, require_shape
from clika_cpu.kernels.erf import erf
from clika_cpu.kernels.numerics import rounds_once
from clika_cpu.kernels.registry import kernel


@kernel("Relu")
@rounds_once
def relu(x: Array) -> Array:
    return np.maximum(x, 0)


@kernel("LeakyRelu")
@rounds_once
def leaky_relu(x: Array, *, alpha: float = 0.01) -> Array:
    return np.where(x < 0, alpha * x, x)


@kernel("PRelu")
@rounds_once
def prelu(x: Array, slope: Array) -> Array:
    require_same_type(x, slope)
    require_broadcast("slope", slope, x.shape)
    return np.where(x < 0, slope * x, x)


@kernel("ThresholdedRelu")
@rounds_once
def thresholded_relu(x: Array, *, alpha: float = 1.0) -> Array:
    # The specification gives zero unless x > alpha, so for NaN too.
    return np.where(x > alpha, x, 0)


@kernel("Shrink")
@rounds_once
def shrink(x: Array, *, bias: float = 0.0, lambd: float = 0.5) -> Array:
    # A whole bias stays an integer, so that int64 stays exact.
    shift = np.array(bias).astype(x.dtype) if float(bias).is_integer() else bias
    return np.where(x < -lambd, x + shift, np.where(x > lambd, x - shift, 0))


@kernel("Elu")
@rounds_once
def elu(x: Array, *, alpha: float = 1.0) -> Array:
    return np.where(x < 0, alpha * np.expm1(x), x)


@kernel("Selu")
@rounds_once
def selu(x: Array, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Array:
    return gamma * elu(x, alpha=alpha)


@kernel("Celu")
@rounds_once
def celu(x: Array, *, alpha: float = 1.0) -> Array:
    return np.maximum(x, 0) + np.minimum(alpha * np.expm1(x / alpha), 0)


@kernel("Sigmoid")
@rounds_once
def sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


@kernel("HardSigmoid")
@rounds_once
def hard_sigmoid(x: Array, *, alpha: float = 0.2, beta: float = 0.5) -> Array:
    return np.clip(alpha * x + beta, 0, 1)


@kernel("Swish")
@rounds_once
def swish(x: Array, *, alpha: float = 1.0) -> Array:
    return x * sigmoid(alpha * x)


@kernel("HardSwish")
@rounds_once
def hard_swish(x: Array) -> Array:
    return x * hard_sigmoid(x, alpha=1 / 6)


@kernel("Softplus")
@rounds_once
def softplus(x: Array) -> Array:
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


@kernel("Softsign")
@rounds_once
def softsign(x: Array) -> Array:
    return x / (1 + np.abs(x))


@kernel("Mish")
@rounds_once
def mish(x: Array) -> Array:
    return x * np.tanh(softplus(x))


@kernel("Gelu")
@rounds_once
def gelu(x: Array, *, approximate: str = "none") -> Array:
    require_choice("approximate", approximate, ("none", "tanh"))
    if approximate == "tanh":
        return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * (1 + erf(x * math.sqrt(0.5)))


@kernel("GeGLU")
@rounds_once
def geglu(gate: Array, value: Array, *, approximate: str = "none") -> Array:
    require_shape("B", value, gate.shape)
    return gelu(gate, approximate=approximate) * value


@kernel("SwiGLU")
@rounds_once
def swiglu(gate: Array, value: Array, *, alpha: float = 1.0) -> Array:
    require_shape("B", value, gate.shape)
    return swish(gate, alpha=alpha) * value
