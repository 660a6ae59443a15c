"""Losses, and the optimizers of ai.onnx.preview.training."""

import functools
from collections.abc import Callable

import numpy as np

from clika_core.backend import Array, invalid
from clika_cpu.kernels.arguments import require_choice, require_rank, require_shape, single
from clika_cpu.kernels.numerics import widened
from clika_cpu.kernels.refusals import require_within
from clika_cpu.kernels.registry import kernel
from clika_cpu.kernels.softmax import log_softmax

optimizer = functools.partial(kernel, domain="ai.onnx.preview.training")


@kernel("NegativeLogLikelihoodLoss")
def negative_log_likelihood(
    x: Array, target: Array, weight: Array | None = None, *, ignore_index: int | None = None, reduction: str = "mean"
) -> Array:
    require_rank("the input", x, 2)
    require_shape("the target", target, x.shape[:1] + x.shape[2:])
    if weight is not None:
        require_shape("the weights", weight, x.shape[1:2])
    require_choice("reduction", reduction, ("none", "sum", "mean"))
    counted = np.not_equal(target, np.nan if ignore_index is None else ignore_index)
    classes = np.where(counted, target, 0)
    require_within("targets", classes, x.shape[1] - 1)
    picked = widened(np.take_along_axis(x, classes[:, None], axis=1)[:, 0])
    weights = counted.astype(picked.dtype) if weight is None else widened(weight)[classes] * counted
    losses = np.where(counted, -picked * weights, 0)
    if reduction == "none":
        return losses.astype(x.dtype)
    return np.asarray(losses.sum() / (weights.sum() if reduction == "mean" else 1)).astype(x.dtype)


@kernel("SoftmaxCrossEntropyLoss")
def softmax_cross_entropy(
    x: Array, labels: Array, weights: Array | None = None, *, ignore_index: int | None = None, reduction: str = "mean"
) -> tuple[Array, Array]:
    logs = log_softmax(widened(x), axis=1)
    loss = negative_log_likelihood(logs, labels, weights, ignore_index=ignore_index, reduction=reduction)
    return loss.astype(x.dtype), logs.astype(x.dtype, copy=False)


def _update_each(update: Callable[..., tuple[Array, ...]], tensors: tuple[Array, ...], kinds: int) -> tuple[Array, ...]:
    """Inputs and outputs list all tensors of one kind (values, gradients, moments) before those of the next."""
    count, surplus = divmod(len(tensors), kinds)
    if surplus or not count:
        raise invalid(f"there must be {kinds} tensors for each one optimized, but there are {len(tensors)} in all")
    updated = [update(*tensors[index::count]) for index in range(count)]
    return tuple(tensor for kind in zip(*updated, strict=True) for tensor in kind)


@optimizer("Adagrad")
def adagrad(
    rate: Array,
    step: Array,
    *tensors: Array,
    decay_factor: float = 0.0,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
) -> tuple[Array, ...]:
    decayed_rate = single("R", rate).item() / (1 + single("T", step).item() * decay_factor)

    def update(x: Array, gradient: Array, squares: Array) -> tuple[Array, ...]:
        gradient = gradient + norm_coefficient * x
        squares = squares + np.square(gradient)
        return x - decayed_rate * gradient / (np.sqrt(squares) + epsilon), squares

    return _update_each(update, tensors, 3)


@optimizer("Momentum")
def momentum(
    rate: Array, step: Array, *tensors: Array, alpha: float, beta: float, mode: str, norm_coefficient: float
) -> tuple[Array, ...]:
    require_choice("mode", mode, ("standard", "nesterov"))

    def update(x: Array, gradient: Array, velocity: Array) -> tuple[Array, ...]:
        gradient = gradient + norm_coefficient * x
        velocity = alpha * velocity + (beta if single("T", step).item() > 0 else 1) * gradient
        return x - single("R", rate).item() * (
            gradient + alpha * velocity if mode == "nesterov" else velocity
        ), velocity

    return _update_each(update, tensors, 3)


@optimizer("Adam")
def adam(
    rate: Array,
    step: Array,
    *tensors: Array,
    alpha: float = 0.9,
    beta: float = 0.999,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
    norm_coefficient_post: float = 0.0,
) -> tuple[Array, ...]:
    steps = np.float64(single("T", step).item())
    corrected_rate = single("R", rate).item() * (
        float(np.sqrt(1 - beta**steps) / (1 - alpha**steps)) if steps > 0 else 1
    )

    def update(x: Array, gradient: Array, mean: Array, squares: Array) -> tuple[Array, ...]:
        gradient = gradient + norm_coefficient * x
        mean = alpha * mean + (1 - alpha) * gradient
        squares = beta * squares + (1 - beta) * np.square(gradient)
        return (1 - norm_coefficient_post) * (x - corrected_rate * mean / (np.sqrt(squares) + epsilon)), mean, squares

    return _update_each(update, tensors, 4)
