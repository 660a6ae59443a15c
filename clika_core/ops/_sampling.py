"""GridSample."""

import itertools
import math

import numpy as np

from clika_core._ir import dims
from clika_core._ir.assumptions import Undecided
from clika_core._ir.dims import Dim
from clika_core._ir.loops.builder import Builder
from clika_core._ir.loops.tensor import Tensor, apply, clamp, maximum, where
from clika_core._plugins.operators import Operator
from clika_core.ops._context import Context, Fact, Inferred, only_floats, result
from clika_core.ops._indexing import require_elements
from clika_core.ops._resize import filter_taps
from clika_core.ops._upgrading import rename_interpolation

# With this many channels side by side, a tap is a plain load and no gather. That pays for turning an input which is
# up to that many times larger than the result.
MANY_CHANNELS, TURNED_RATIO = 8, 16
CUBIC_SHARPNESS = -0.75


def infer_grid_sample(
    c: Context, x: Fact, grid: Fact, *, mode: str = "linear", padding_mode: str = "zeros", align_corners: int = 0
) -> Inferred:
    only_floats(x, grid)
    is_known = mode in ("linear", "nearest", "cubic") and padding_mode in ("zeros", "border", "reflection")
    if not is_known or not 3 <= x.rank == grid.rank <= 5:
        raise Undecided
    c.require_shape(grid, (x.shape[0], *grid.shape[1:-1], x.rank - 2))
    require_elements(c, x, list(range(2, x.rank)))
    shape = (*x.shape[:2], *grid.shape[1:-1])
    return result(x.dtype, shape, mode=mode, padding=padding_mode, align_corners=bool(align_corners))


def _source(pixel: Tensor, extent: Dim, padding: str, align_corners: bool) -> tuple[Tensor, Tensor]:
    """The position that a whole coordinate reads, and whether it reads at all."""
    size = pixel.builder.number(extent, pixel.dtype)
    if padding == "border":
        pixel = clamp(pixel, 0, size - 1)
    elif padding == "reflection":
        period = maximum(size * 2 - 2, 1) if align_corners else size * 2
        pixel = pixel - apply("floor", pixel / period) * period
        pixel = where(pixel < size, pixel, period - pixel - (not align_corners))
    is_inside = (pixel >= 0) & (pixel < size)
    return where(is_inside, pixel, 0).cast(np.int64), is_inside


def lower_grid_sample(b: Builder, x: Tensor, grid: Tensor, *, mode: str, padding: str, align_corners: bool) -> Tensor:
    grid, axes = b.store(grid), range(2, x.rank)
    pixels_in, pixels_out = (dims.nominal(dims.product(shape[2:])) for shape in (x.shape, b.shape))
    by_pixel = dims.nominal(x.shape[1]) >= MANY_CHANNELS and pixels_in <= TURNED_RATIO * pixels_out
    x = b.read(b.operand(x, plain=axes, contiguous=1), x.shape) if by_pixel else b.store(x)
    choices = []
    for axis in axes:
        size = b.number(x.shape[axis], x.dtype)
        point = grid.cut(-1, x.rank - 1 - axis, 1).reshape((b.shape[0], 1, *b.shape[2:])) + 1
        at = point / 2 * (size - 1) if align_corners else (point * size - 1) / 2
        # Far outside, all positions read alike; an infinite one would give NaN weights.
        at = at if padding == "reflection" else clamp(at, -3, size + 2)
        if mode == "nearest":
            taps = [(apply("round", at), b.number(1, x.dtype).broadcast(at.shape))]
        else:
            taps = filter_taps(at, CUBIC_SHARPNESS if mode == "cubic" else None)
        choices.append(
            [b.store_together(*_source(pixel, x.shape[axis], padding, align_corners), weight) for pixel, weight in taps]
        )
    total = b.number(0, x.dtype)
    for corner in itertools.product(*choices):
        pixels, are_inside, weights = zip(*corner, strict=True)
        value = b.take(x, dict(zip(axes, pixels, strict=True)), b.shape)
        for is_inside in are_inside:
            value = where(is_inside, value, 0)
        total = b.shallow(total) + value * math.prod(weights[1:], start=weights[0])
    return b.copy(total, [0, *axes, 1]) if by_pixel else total


OPERATORS = [
    Operator(
        "GridSample",
        upgrades={20: rename_interpolation},
        shape=infer_grid_sample,
        lower=lower_grid_sample,
        fuses_as="kernel",
    )
]
