"""Operators as their specification words them, in float64 and with no thought for speed."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.random import Generator

from clika_core._types import Array
from clika_core.conformance._suites.field.building import F32, F64, grid


def conv2d(
    x: Array,
    w: Array,
    strides: Sequence[int] = (1, 1),
    pads: Sequence[int] = (0, 0, 0, 0),
    dilations: Sequence[int] = (1, 1),
) -> Array:
    x = np.pad(x.astype(F64), [(0, 0), (0, 0), (pads[0], pads[2]), (pads[1], pads[3])])
    span = [(k - 1) * d + 1 for k, d in zip(w.shape[2:], dilations, strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(x, tuple(span), (2, 3))
    taps = windows[:, :, :: strides[0], :: strides[1], :: dilations[0], :: dilations[1]]
    return np.einsum("nchwij,fcij->nfhw", taps, w.astype(F64), optimize=True)


def batchnorm_weights(rng: Generator, channels: int) -> dict[str, Array]:
    return {
        "gain": grid(rng, channels) + F32(1 / 32),
        "shift": grid(rng, channels),
        "mean": grid(rng, channels),
        "var": np.abs(grid(rng, channels)) + F32(0.25),
    }


def batchnorm(x: Array, gain: Array, shift: Array, mean: Array, var: Array, epsilon: float) -> Array:
    gain, shift, mean, var = (v.astype(F64).reshape(-1, *[1] * (x.ndim - 2)) for v in (gain, shift, mean, var))
    return (x - mean) / np.sqrt(var + epsilon) * gain + shift


def softmax(x: Array) -> Array:
    with np.errstate(invalid="ignore"):
        e = np.exp(x.astype(F64) - x.max(-1, keepdims=True))
        return e / e.sum(-1, keepdims=True)


def saturate(x: Array, dtype: Any) -> Array:
    return np.clip(x, np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)


def requantize(real: Array, scale: np.floating, zero_point: np.integer) -> Array:
    """Quantize a computed value, refusing data so near a tie that float32 error could tip it."""
    steps = real / F64(scale)
    assert np.abs(steps - np.floor(steps) - 0.5).min() > 1e-3
    return saturate(np.rint(steps) + int(zero_point), zero_point.dtype)
