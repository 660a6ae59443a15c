"""Rounds [rows, width] weights in blocks along each row, into the layout of MatMulNBits."""

import numpy as np

from clika_core.backend import Array

#: The shares of a block's range that its 16 levels may span. Clipping an outlier makes all other steps finer.
_SPANS = np.linspace(1.04, 0.8, 9, dtype=np.float32)
#: So many weights are searched at once, which keeps the work in the processor's cache.
_CHUNK = 1 << 16
_TINY = np.finfo(np.float32).tiny


def round_to_4_bits(weights: Array, block_size: int) -> tuple[Array, Array, Array]:
    """Packed levels, scales and packed zero points. Each block gets the scale and zero point of least squared error."""
    blocks = _blocks(weights, block_size)
    flat, step = blocks.reshape(-1, block_size), _CHUNK // block_size
    found = [_search(flat[start : start + step].T.copy()) for start in range(0, len(flat), step)]
    levels, scales, zero_points = (np.concatenate(part) for part in zip(*found, strict=True))
    scales, zero_points = scales.reshape(len(weights), -1), zero_points.reshape(len(weights), -1)
    return _packed(levels.reshape(blocks.shape)), scales.astype(weights.dtype), _packed(zero_points)


def round_to_8_bits(weights: Array, block_size: int) -> tuple[Array, Array]:
    """Levels around the default zero point of 128, and scales."""
    blocks = _blocks(weights, block_size)
    scales = (np.abs(blocks).max(-1) / 127).astype(weights.dtype)
    levels = np.rint(blocks / np.maximum(scales.astype(np.float32), _TINY)[..., None]).clip(-127, 127) + 128
    return levels.astype(np.uint8), scales


def _blocks(weights: Array, block_size: int) -> Array:
    padded = np.zeros((len(weights), -(-weights.shape[1] // block_size) * block_size), np.float32)
    padded[:, : weights.shape[1]] = weights
    return padded.reshape(len(weights), -1, block_size)


def _search(columns: Array) -> tuple[Array, Array, Array]:
    """For blocks that are columns: their levels as rows, their scales and their zero points."""
    size = np.maximum(np.abs(columns).max(0), _TINY)
    columns /= size  # So that no square leaves the range of float32.
    low, high = np.minimum(columns.min(0), 0), np.maximum(columns.max(0), 0)
    best_gain, best_step, best_zero = np.full_like(low, -1), np.ones_like(low), np.zeros_like(low)
    for span in _SPANS:
        step = np.maximum(high - low, 1) * span / 15
        centred, nearest = 7.5 - (low + high) / 2 / step, np.rint(columns / step)
        for zero in (np.floor(centred).clip(0, 15), np.ceil(centred).clip(0, 15)):
            gain = _fit(columns, np.minimum(np.maximum(nearest, -zero), 15 - zero))[1]
            is_better = gain > best_gain
            best_gain[is_better], best_step[is_better] = gain[is_better], step[is_better]
            best_zero[is_better] = zero[is_better]
    steps = np.rint(columns / best_step).clip(-best_zero, 15 - best_zero)
    return (steps + best_zero).T.astype(np.uint8), _fit(columns, steps)[0] * size, best_zero.astype(np.uint8)


def _fit(columns: Array, steps: Array) -> tuple[Array, Array]:
    """The scale that brings the steps closest to the weights, and how much of the squared error that removes."""
    overlap = np.einsum("ij,ij->j", columns, steps)
    scale = overlap / np.maximum(np.einsum("ij,ij->j", steps, steps), 1)
    return scale, scale * overlap


def _packed(levels: Array) -> Array:
    """Two to a byte along the last axis, the first in the low bits."""
    even = np.pad(levels, [*[(0, 0)] * (levels.ndim - 1), (0, levels.shape[-1] % 2)])
    return even[..., ::2] | even[..., 1::2] << 4
