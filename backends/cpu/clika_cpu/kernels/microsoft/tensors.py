"""General operators on tensors that ONNX has no twin of."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from clika_core.backend import Array, invalid
from clika_cpu.kernels.arguments import checked_axis, require_choice, require_rank, require_shape
from clika_cpu.kernels.microsoft import microsoft_kernel
from clika_cpu.kernels.numerics import rounds_once, widened


@microsoft_kernel("UnfoldTensor")
def unfold(x: Array, *, size: int, dim: int = -1, step: int = 1) -> Array:
    axis = checked_axis(dim, x.ndim)
    if step < 1 or not 0 < size <= x.shape[axis]:
        raise invalid(f"windows of {size} in steps of {step} do not fit an axis of size {x.shape[axis]}")
    return sliding_window_view(x, size, axis)[(slice(None),) * axis + (slice(None, None, step),)]


@microsoft_kernel("Inverse")
@rounds_once
def inverse(x: Array) -> Array:
    """A singular matrix gives NaN, and leaves the others of its batch alone."""
    require_rank("the input", x, 2)
    require_shape("the input", x, [*x.shape[:-1], x.shape[-2]])
    is_singular = np.asarray(np.linalg.slogdet(x).sign == 0)[..., None, None]
    return np.where(is_singular, np.nan, np.linalg.inv(np.where(is_singular, np.eye(x.shape[-1], dtype=x.dtype), x)))


@microsoft_kernel("CDist")
@rounds_once
def distances(a: Array, b: Array, *, metric: str = "sqeuclidean") -> Array:
    require_choice("metric", metric, ("sqeuclidean", "euclidean"))
    if a.ndim != 2 or b.ndim != 2 or a.shape[1] != b.shape[1]:
        raise invalid(f"A and B must be matrices of one width, found shapes {list(a.shape)} and {list(b.shape)}")
    # Differences are exact for close points, where |a|^2 + |b|^2 - 2ab cancels.
    squares = np.empty((len(a), len(b)), a.dtype)
    for row, point in zip(squares, a, strict=True):
        offsets = b - point
        row[:] = np.vecdot(offsets, offsets)
    return np.sqrt(squares) if metric == "euclidean" else squares


@microsoft_kernel("DynamicTimeWarping")
def dynamic_time_warping(x: Array) -> Array:
    """The rows and the columns along the cheapest path between two corners, as Whisper aligns words with sound."""
    require_rank("the input", x, 2)
    rows, columns = x.shape[-2:]
    require_shape("the input", x, [1] * (x.ndim - 2) + [rows, columns])
    costs = widened(x).reshape(rows, columns)
    totals = np.full((rows + 1, columns + 1), np.inf, costs.dtype)
    totals[0, 0] = 0
    moves = np.empty((rows, columns), np.int8)
    for diagonal in range(rows + columns - 1):  # the cells of an anti-diagonal do not depend on each other
        i = np.arange(max(0, diagonal - columns + 1), min(rows, diagonal + 1))
        j = diagonal - i
        both, above, left = totals[i, j], totals[i, j + 1], totals[i + 1, j]
        moves[i, j] = np.select([(both < above) & (both < left), (above < both) & (above < left)], [0, 1], 2)
        totals[i + 1, j + 1] = costs[i, j] + np.choose(moves[i, j], [both, above, left])
    path, row, column = [], rows - 1, columns - 1
    while row >= 0 and column >= 0:
        path.append((row, column))
        move = int(moves[row, column])
        row, column = row - (move != 2), column - (move != 1)
    return np.array(path[::-1], np.int32).reshape(-1, 2).T
