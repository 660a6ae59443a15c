"""Activations that an attribute names, as in recurrent layers and fused operators."""

from collections.abc import Callable, Iterable

import numpy as np

from clika_core.backend import Array
from clika_cpu.kernels import activations
from clika_cpu.kernels.arguments import require_choice

# By name in lower case: the function, and the defaults of the parameters that follow its input.
ACTIVATIONS: dict[str, tuple[Callable[..., Array], tuple[float, ...]]] = {
    "affine": (lambda x, alpha, beta: alpha * x + beta, (1.0, 0.0)),
    "celu": (lambda x, alpha: activations.celu(x, alpha=alpha), (1.0,)),
    "clip": (np.clip, (-np.inf, np.inf)),
    "elu": (lambda x, alpha: activations.elu(x, alpha=alpha), (1.0,)),
    "hardsigmoid": (lambda x, alpha, beta: activations.hard_sigmoid(x, alpha=alpha, beta=beta), (0.2, 0.5)),
    "hardswish": (activations.hard_swish, ()),
    "leakyrelu": (lambda x, alpha: activations.leaky_relu(x, alpha=alpha), (0.01,)),
    "parametricsoftplus": (lambda x, alpha, beta: alpha * activations.softplus(beta * x), (1.0, 1.0)),
    "relu": (activations.relu, ()),
    "scaledtanh": (lambda x, alpha, beta: alpha * np.tanh(beta * x), (1.0, 1.0)),
    "selu": (lambda x, alpha, gamma: activations.selu(x, alpha=alpha, gamma=gamma), (1.6732632, 1.050701)),
    "sigmoid": (activations.sigmoid, ()),
    "softplus": (activations.softplus, ()),
    "softsign": (activations.softsign, ()),
    "tanh": (np.tanh, ()),
    "thresholdedrelu": (lambda x, alpha: activations.thresholded_relu(x, alpha=alpha), (1.0,)),
}


def named_activation(name: str, parameters: Iterable[float | None]) -> Callable[[Array], Array]:
    """Consumes as many `parameters` as the activation has; a missing one, or None, takes its default."""
    require_choice("an activation", name.lower(), ACTIVATIONS)
    function, defaults = ACTIVATIONS[name.lower()]
    supply = iter(parameters)
    values = [default if (given := next(supply, None)) is None else given for default in defaults]
    return (lambda x: function(x, *values)) if values else function
