"""Reductions and running reductions."""

import math
from collections.abc import Callable

import numpy as np

from clika_core.backend import Array, invalid
from clika_cpu.kernels.arguments import checked_axis, integer, integers
from clika_cpu.kernels.numerics import extremes, is_float, rounds_once, total, truncated_quotient, widened
from clika_cpu.kernels.registry import kernel

Axes = tuple[int, ...]
Reduction = Callable[[Array, Axes], Array]


def _reduction(op_type: str) -> Callable[[Reduction], Reduction]:
    """Make a kernel of a function that reduces the given axes and keeps them."""

    def register(reduce: Reduction) -> Reduction:
        @kernel(op_type)
        @rounds_once
        def run(x: Array, axes: Array | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Array:
            listed = [] if axes is None else integers("axes", axes)
            # A scalar counts as a vector of one element here, as it does in PyTorch.
            named = {checked_axis(axis, max(x.ndim, 1)) for axis in listed}
            chosen = tuple(axis for axis in range(x.ndim) if axis in named or not (listed or noop_with_empty_axes))
            result = reduce(x, chosen)
            return result if keepdims else np.squeeze(result, chosen)

        return reduce

    return register


_reduction("ReduceSum")(total)


@_reduction("ReduceMean")
def average(x: Array, axes: Axes) -> Array:
    sums = total(x, axes)
    count = np.array(math.prod(x.shape[axis] for axis in axes), sums.dtype)
    return (sums / count).astype(x.dtype) if is_float(x.dtype) else truncated_quotient(sums, count)


@_reduction("ReduceProd")
def product(x: Array, axes: Axes) -> Array:
    return x.prod(axes, keepdims=True)


@_reduction("ReduceMax")
def greatest(x: Array, axes: Axes) -> Array:
    return x.max(axes, keepdims=True, initial=extremes(x.dtype)[0])


@_reduction("ReduceMin")
def least(x: Array, axes: Axes) -> Array:
    return x.min(axes, keepdims=True, initial=extremes(x.dtype)[1])


@_reduction("ReduceSumSquare")
def sum_of_squares(x: Array, axes: Axes) -> Array:
    return total(x * x, axes)


@_reduction("ReduceL1")
def l1_norm(x: Array, axes: Axes) -> Array:
    return total(np.abs(x), axes)


@_reduction("ReduceL2")
def l2_norm(x: Array, axes: Axes) -> Array:
    return np.sqrt(sum_of_squares(x if is_float(x.dtype) else x.astype(np.float64), axes))


@_reduction("ReduceLogSum")
def log_sum(x: Array, axes: Axes) -> Array:
    return np.log(total(x, axes))


@_reduction("ReduceLogSumExp")
def log_sum_exp(x: Array, axes: Axes) -> Array:
    x = x if is_float(x.dtype) else x.astype(np.float64)
    peak = greatest(x, axes)
    shift = np.where(np.isfinite(peak), peak, 0)
    return log_sum(np.exp(x - shift), axes) + shift


def _position(find: Callable[..., Array], x: Array, axis: int, keepdims: int, last: int) -> Array:
    axis = checked_axis(axis, x.ndim)
    if x.shape[axis] == 0:
        raise invalid(f"axis {axis} of shape {list(x.shape)} has no element to choose")
    found = find(widened(np.flip(x, axis) if last else x), axis, keepdims=bool(keepdims)).astype(np.int64)
    return x.shape[axis] - 1 - found if last else found


@kernel("ArgMax")
def arg_max(x: Array, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Array:
    return _position(np.argmax, x, axis, keepdims, select_last_index)


@kernel("ArgMin")
def arg_min(x: Array, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Array:
    return _position(np.argmin, x, axis, keepdims, select_last_index)


def _running(ufunc: np.ufunc, x: Array, axis: int, exclusive: int, reverse: int) -> Array:
    axis = checked_axis(axis, x.ndim)
    order = slice(None, None, -1 if reverse else 1)
    rows = np.moveaxis(x, axis, -1)[..., order]
    if exclusive:
        rows = np.concatenate([np.full_like(rows[..., :1], ufunc.identity), rows[..., :-1]], -1)
    return np.moveaxis(ufunc.accumulate(rows, -1, x.dtype)[..., order], -1, axis)


@kernel("CumSum")
@rounds_once
def cum_sum(x: Array, axis: Array, *, exclusive: int = 0, reverse: int = 0) -> Array:
    return _running(np.add, x, integer("axis", axis), exclusive, reverse)


@kernel("CumProd")
@rounds_once
def cum_prod(x: Array, axis: Array, *, exclusive: int = 0, reverse: int = 0) -> Array:
    return _running(np.multiply, x, integer("axis", axis), exclusive, reverse)


@kernel("LogCumSumExp")
@rounds_once
def log_cum_sum_exp(x: Array, *, axis: int = 0) -> Array:
    return np.logaddexp.accumulate(x, checked_axis(axis, x.ndim), np.float64)
