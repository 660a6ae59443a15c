"""Random operators. A node with a seed draws one repeatable stream, which goes on from run to run."""

from collections.abc import Callable

import numpy as np

from clika_core.backend import Array, element_type, invalid
from clika_cpu.kernels.arguments import checked_shape, single
from clika_cpu.kernels.numerics import widened
from clika_cpu.kernels.refusals import require_within
from clika_cpu.kernels.registry import kernel

Shape = tuple[int, ...]


def _sampler(distribution: str, seed: float | None) -> Callable[[Shape], Array]:
    """The function from a shape to float64 draws; `distribution` names a method of numpy's generators."""
    if seed is None:
        # Fresh entropy for each call, so that forked processes do not repeat each other.
        return lambda shape: getattr(np.random.default_rng(), distribution)(shape)
    # numpy promises that this generator's streams never change.
    return getattr(np.random.RandomState(hash(seed) % 2**32), distribution)


@kernel("RandomNormal", "RandomNormalLike", factory=True)
def random_normal(
    *, shape: Shape = (), dtype: int | None = None, mean: float = 0.0, scale: float = 1.0, seed: float | None = None
) -> Callable[..., Array]:
    draw = _sampler("standard_normal", seed)
    return _shaped(lambda shape, dtype: np.asarray(mean + scale * draw(shape)).astype(dtype), shape, dtype)


@kernel("RandomUniform", "RandomUniformLike", factory=True)
def random_uniform(
    *, shape: Shape = (), dtype: int | None = None, low: float = 0.0, high: float = 1.0, seed: float | None = None
) -> Callable[..., Array]:
    draw = _sampler("random", seed)

    def sample(shape: Shape, dtype: np.dtype) -> Array:
        values = np.asarray(low + (high - low) * draw(shape)).astype(dtype)
        # Rounding to a narrow type must not reach the end that the interval leaves out.
        end = np.array(high, dtype)
        return np.where(values == end, np.nextafter(end, np.array(low, dtype)), values)

    return _shaped(sample, shape, dtype)


def _shaped(sample: Callable[[Shape, np.dtype], Array], shape: Shape, dtype: int | None) -> Callable[..., Array]:
    """Takes the shape and the default type from the input, for the operators that have one."""

    def generate(like: Array | None = None) -> Array:
        default = np.dtype(np.float32) if like is None else like.dtype
        chosen = default if dtype is None else element_type(dtype)
        return sample(checked_shape(shape, chosen) if like is None else like.shape, chosen)

    return generate


@kernel("Bernoulli", factory=True)
def bernoulli(*, dtype: int | None = None, seed: float | None = None) -> Callable[[Array], Array]:
    draw = _sampler("random", seed)

    def sample(p: Array) -> Array:
        require_within("probabilities", widened(p), 1)
        return (draw(p.shape) < widened(p)).astype(p.dtype if dtype is None else element_type(dtype))

    return sample


@kernel("Multinomial", factory=True)
def multinomial(*, dtype: int = 6, sample_size: int = 1, seed: float | None = None) -> Callable[[Array], Array]:
    draw = _sampler("random", seed)

    def sample(logits: Array) -> Array:
        if logits.ndim != 2 or not logits.shape[1]:
            raise invalid(f"the input must have the shape [batch, classes], found {list(logits.shape)}")
        logits = logits.astype(np.float64)
        cumulative = np.exp(logits - logits.max(axis=1, keepdims=True)).cumsum(axis=1)
        if np.isnan(cumulative).any():
            raise invalid("each row of log-probabilities needs a finite largest entry, and no NaN")
        # Row r is laid out on [r, r + 1], so that one search serves the whole batch.
        rows = np.arange(len(logits))[:, None]
        points = np.minimum(rows + draw((len(logits), sample_size)), np.nextafter(rows + 1, 0))
        found = np.searchsorted((rows + cumulative / cumulative[:, -1:]).ravel(), points, "right")
        return (found - rows * logits.shape[1]).astype(element_type(dtype))

    return sample


@kernel("Dropout", factory=True)
def dropout(*, seed: int | None = None, num_outputs: int = 1) -> Callable[..., tuple[Array, ...]]:
    draw = _sampler("random", seed)

    def drop(x: Array, ratio: Array | None = None, training_mode: Array | None = None) -> tuple[Array, ...]:
        if training_mode is None or not single("training_mode", training_mode).item():
            return (x, np.ones(x.shape, bool)) if num_outputs > 1 else (x,)
        rate = 0.5 if ratio is None else float(single("ratio", ratio).item())
        if not 0 <= rate < 1:
            raise invalid(f"ratio must be in [0, 1), found {rate}")
        kept = np.asarray(draw(x.shape) >= rate)
        return (widened(x) * kept / (1 - rate)).astype(x.dtype), kept

    return drop
