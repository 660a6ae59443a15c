"""Rounds weights to int16, for `precision="tf32"`. `steps/short_rows.py` describes the records that they become."""

from __future__ import annotations

import numpy as np

from clika_core.backend import Array, Device
from clika_cpu.jit.codegen.values import F32, I16
from clika_cpu.jit.packing import fill_panels, lay_out
from clika_cpu.jit.steps.short_rows import COLUMN_NORM, Runs
from clika_cpu.loader.memory import weight_zeros

#: Beyond these, a matrix's largest weight would give scales that are subnormal, or squares that overflow.
ORDINARY_WEIGHTS = 1e-12, 1e12
#: A column with a smaller scale is a dead channel's, and gives zeros instead of slow subnormal numbers.
LEAST_SCALE = 1e-32
#: Inputs get gains if one's weights are this many times smaller than the average.
UNEVEN = 4
LEAST_GAIN_EXPONENT = -40


def short_panels(
    weights: Array, device: Device, threads: int, width: int, count: int, length: int
) -> tuple[Array | None, Array | None]:
    """[*taps, depth, columns] as [panels, taps, runs, steps, width, 2], and the gains for the inputs, if any.

    There are no panels for a matrix that must stay in float32.
    """
    *_, depth, columns = weights.shape
    floats = weights.astype(F32, copy=False).reshape(-1, depth, columns)
    if not _is_roundable(floats):
        return None, None
    gains, runs = _input_gains(floats), Runs(count, length)
    packed = weight_zeros((-(-columns // width), len(floats), count, runs.record_width // 2, width, 2), I16)

    def fill(panel: int) -> None:
        part = floats[..., panel * width : (panel + 1) * width]
        padded = np.zeros((len(floats), count * length, part.shape[-1]), F32)
        padded[:, :depth] = part if gains is None else part / gains[:, None]
        integers, scales = _rounded(padded.reshape(len(floats), count, length, -1))
        lay_out(integers, packed[panel])
        packed[panel].view(F32)[:, :, -1, : part.shape[-1], 0] = scales

    fill_panels(fill, len(packed), weights.nbytes, threads)
    return packed.reshape(-1), gains


def _is_roundable(weights: Array) -> bool:
    """A sparse matrix picks a few inputs for each output, and those must not suffer from large neighbours."""
    least, most = ORDINARY_WEIGHTS
    largest = np.maximum(weights.max(), -weights.min())
    return bool(least < largest < most and 2 * np.count_nonzero(weights) > weights.size)


def _input_gains(weights: Array) -> Array | None:
    """Powers of two that move the differences among the inputs' weights into the inputs.

    A run's error follows its largest values. An input that is large only because its weights are small, as a feature in
    other units is, would otherwise drown the rest.
    """
    with np.errstate(all="ignore"):
        column_squares = np.einsum("tdc,tdc->c", weights, weights)
        shares = np.where(column_squares > LEAST_SCALE, 1 / column_squares, 0)
        sizes = np.sqrt(np.einsum("tdc,tdc,c->d", weights, weights, shares))
        if UNEVEN * sizes.min() > np.sqrt(np.mean(sizes**2)):
            return None
        gains: Array = np.exp2(np.rint(np.log2(sizes / sizes.max())).clip(LEAST_GAIN_EXPONENT, 0)).astype(F32)
    return gains


def _rounded(runs: Array) -> tuple[Array, Array]:
    """[..., length, columns] as whole numbers, with each column's scale."""
    largest = np.maximum(runs.max(-2), -runs.min(-2))
    scaled = runs / np.where(largest > 0, largest, 1)[..., None, :]
    norms = np.sqrt(np.einsum("...dc,...dc->...c", scaled, scaled))
    factors = COLUMN_NORM / np.maximum(norms, COLUMN_NORM / np.iinfo(I16).max)
    scaled *= factors[..., None, :]
    np.rint(scaled, out=scaled)
    # An infinite input must not meet a zero that the model does not have.
    np.sign(runs, out=scaled, where=scaled == 0)
    scales = largest / factors
    return scaled, np.where(scales > LEAST_SCALE, scales, 0)
