"""The activations that a fused operator names in an attribute."""

import math
from collections.abc import Callable, Iterable

from clika_core._ir.loops.tensor import Tensor, clamp, tanh
from clika_core.ops._activations import (
    lower_elu,
    lower_hard_sigmoid,
    lower_hard_swish,
    lower_leaky_relu,
    lower_relu,
    lower_selu,
    lower_sigmoid,
    lower_softplus,
    lower_softsign,
    lower_thresholded_relu,
)

#: By name in lower case: the lowering, and the names of the keywords that its parameters stand for.
ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[str, ...]]] = {
    "affine": (lambda b, x, alpha=1.0, beta=0.0: x * alpha + beta, ("alpha", "beta")),
    "clip": (lambda b, x, low=-math.inf, high=math.inf: clamp(x, low, high), ("low", "high")),
    "elu": (lower_elu, ("alpha",)),
    "hardsigmoid": (lower_hard_sigmoid, ("alpha", "beta")),
    "hardswish": (lower_hard_swish, ()),
    "leakyrelu": (lower_leaky_relu, ("alpha",)),
    "relu": (lower_relu, ()),
    "scaledtanh": (lambda b, x, alpha=1.0, beta=1.0: tanh(x * beta) * alpha, ("alpha", "beta")),
    "selu": (lower_selu, ("alpha", "gamma")),
    "sigmoid": (lower_sigmoid, ()),
    "softplus": (lower_softplus, ()),
    "softsign": (lower_softsign, ()),
    "tanh": (lambda b, x: tanh(x), ()),
    "thresholdedrelu": (lower_thresholded_relu, ("alpha",)),
}


def named_activation(x: Tensor, name: str, parameters: Iterable[float | None]) -> Tensor:
    """The activation that an attribute names. A parameter that is missing, or None, takes its default."""
    function, keywords = ACTIVATIONS[name.lower()]
    given = {keyword: value for keyword, value in zip(keywords, parameters, strict=False) if value is not None}
    return function(x.builder, x, **given)
