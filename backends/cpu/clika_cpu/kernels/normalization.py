"""Normalization layers. Variances are taken about the mean, which keeps them accurate when that is large."""

import math
from collections.abc import Sequence

import numpy as np

from clika_core.backend import Array, element_type, invalid
from clika_cpu.kernels.arguments import (
    along,
    checked_axis,
    require_broadcast,
    require_choice,
    require_rank,
    require_shape,
)
from clika_cpu.kernels.numerics import rounds_once, widened
from clika_cpu.kernels.padding import framed
from clika_cpu.kernels.reductions import average, l1_norm, l2_norm
from clika_cpu.kernels.registry import kernel


def _moments(x: Array, axes: tuple[int, ...]) -> tuple[Array, Array, Array]:
    """The deviations from the mean, the mean and the variance."""
    mean = average(x, axes)
    deviations = x - mean
    return deviations, mean, average(deviations * deviations, axes)


def _stashed(x: Array, stash_type: int) -> Array:
    """`x` in the type of its statistics. `stash_type` can raise their precision, but never lowers it."""
    return x.astype(np.float64, copy=False) if element_type(stash_type) == np.float64 else widened(x)


def _per_channel(name: str, values: Array, x: Array) -> Array:
    require_shape(name, values, [x.shape[1]])
    return along(widened(values), 1, x.ndim)


def _affine(x: Array, scale: Array, bias: Array | None = None) -> Array:
    require_broadcast("the scale", scale, x.shape)
    if bias is None:
        return x * widened(scale)
    require_broadcast("the bias", bias, x.shape)
    return x * widened(scale) + widened(bias)


@kernel("LayerNormalization")
def layer_norm(
    x: Array, scale: Array, bias: Array | None = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Array, Array, Array]:
    axes = tuple(range(checked_axis(axis, x.ndim), x.ndim))
    deviations, mean, variance = _moments(_stashed(x, stash_type), axes)
    inverse = 1 / np.sqrt(variance + epsilon)
    y = _affine(deviations * inverse, scale, bias).astype(x.dtype, copy=False)
    return y, mean.astype(element_type(stash_type)), inverse.astype(element_type(stash_type))


@kernel("RMSNormalization")
def rms_norm(x: Array, scale: Array, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Array:
    x = _stashed(x, stash_type)
    mean_square = average(x * x, tuple(range(checked_axis(axis, x.ndim), x.ndim)))
    return _affine(x / np.sqrt(mean_square + epsilon), scale).astype(scale.dtype, copy=False)


@kernel("GroupNormalization")
@rounds_once
def group_norm(
    x: Array, scale: Array, bias: Array, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Array:
    require_rank("the input", x, 2)
    if num_groups < 1 or x.shape[1] % num_groups:
        raise invalid(f"{x.shape[1]} channels do not divide into {num_groups} groups")
    groups = _stashed(x, stash_type).reshape(len(x), num_groups, math.prod(x.shape[1:]) // num_groups)
    deviations, _, variance = _moments(groups, (2,))
    standard = (deviations / np.sqrt(variance + epsilon)).reshape(x.shape)
    return standard * _per_channel("the scale", scale, x) + _per_channel("the bias", bias, x)


@kernel("InstanceNormalization")
def instance_norm(x: Array, scale: Array, bias: Array, *, epsilon: float = 1e-5) -> Array:
    require_rank("the input", x, 2)
    return group_norm(x, scale, bias, num_groups=max(x.shape[1], 1), epsilon=epsilon)


@kernel("BatchNormalization")
def batch_norm(
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> Array | tuple[Array, ...]:
    """In training it also gives the running statistics and then, as opsets before 14 ask, those of the batch."""
    require_rank("the input", x, 1)
    wide = widened(x[:, None] if x.ndim == 1 else x)
    gain, shift = _per_channel("the scale", scale, wide), _per_channel("the bias", bias, wide)
    given = _per_channel("the mean", mean, wide), _per_channel("the variance", variance, wide)
    used = _moments(wide, (0, *range(2, wide.ndim)))[1:] if training_mode else given
    y = ((wide - used[0]) * (gain / np.sqrt(used[1] + epsilon)) + shift).astype(x.dtype, copy=False).reshape(x.shape)
    if not training_mode:
        return y
    running = [old * momentum + new * (1 - momentum) for old, new in zip(given, used, strict=True)]
    return y, *(statistic.reshape(-1).astype(mean.dtype) for statistic in (*running, *used))


@kernel("MeanVarianceNormalization")
@rounds_once
def mean_variance_norm(x: Array, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9) -> Array:
    deviations, _, variance = _moments(x, tuple({checked_axis(axis, x.ndim) for axis in axes or range(x.ndim)}))
    return deviations / (np.sqrt(variance) + epsilon)


@kernel("LpNormalization")
@rounds_once
def lp_norm(x: Array, *, axis: int = -1, p: int = 2) -> Array:
    require_choice("p", p, (1, 2))
    norm = (l1_norm if p == 1 else l2_norm)(x, (checked_axis(axis, x.ndim),)).astype(x.dtype)
    return np.where(norm == 0, 0, x / norm)


@kernel("LRN")
@rounds_once
def local_response_norm(x: Array, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Array:
    require_rank("the input", x, 2)
    if size < 1:
        raise invalid(f"size must be positive, found {size}")
    channels = x.shape[1]
    before, after = min((size - 1) // 2, channels), min(size // 2, channels)
    squares = framed(x * x, [(0, 0), (before, after), *[(0, 0)] * (x.ndim - 2)], 0)
    nearby = sum(squares[:, start : start + channels] for start in range(before + after + 1))
    return x / (bias + alpha / size * nearby) ** beta
