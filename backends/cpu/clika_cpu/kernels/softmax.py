"""Softmax and its relatives. With `flatten`, as before opset 13, they span all axes from `axis` on."""

import numpy as np

from clika_core.backend import Array
from clika_cpu.kernels.arguments import checked_axis
from clika_cpu.kernels.numerics import rounds_once, total
from clika_cpu.kernels.registry import kernel


def _span(x: Array, axis: int, flatten: int) -> tuple[int, ...]:
    axis = checked_axis(axis, x.ndim)
    return tuple(range(axis, x.ndim if flatten else axis + 1))


def _below_peak(x: Array, axes: tuple[int, ...]) -> Array:
    return x - x.max(axes, keepdims=True, initial=-np.inf)


@kernel("Softmax")
@rounds_once
def softmax(x: Array, *, axis: int = -1, flatten: int = 0) -> Array:
    axes = _span(x, axis, flatten)
    powers = np.exp(_below_peak(x, axes))
    powers /= total(powers, axes).astype(x.dtype)
    return powers


@kernel("LogSoftmax")
@rounds_once
def log_softmax(x: Array, *, axis: int = -1, flatten: int = 0) -> Array:
    axes = _span(x, axis, flatten)
    shifted = _below_peak(x, axes)
    # The peak's own 1 stays out of the sum, where it would swallow the small terms.
    peaks = shifted == 0
    others = total(np.exp(shifted) - peaks, axes) + (total(peaks, axes) - 1)
    return shifted - np.log1p(others).astype(x.dtype)


@kernel("Hardmax")
@rounds_once
def hardmax(x: Array, *, axis: int = -1, flatten: int = 0) -> Array:
    axes = _span(x, axis, flatten)
    if x.size == 0:
        return x
    rows = x.reshape(*x.shape[: axes[0]], -1, *x.shape[axes[-1] + 1 :])
    marks = np.zeros_like(rows)
    np.put_along_axis(marks, rows.argmax(axes[0], keepdims=True), 1, axes[0])
    return marks.reshape(x.shape)
