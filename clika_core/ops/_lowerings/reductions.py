"""Reductions, softmax and normalisations."""

from collections.abc import Sequence

import numpy as np

from clika_core._ir import dims
from clika_core._ir.loops.builder import Builder
from clika_core._ir.loops.tensor import Tensor, apply, equal, exp, is_nan, log, sqrt, where
from clika_core.ops._lowerings.arithmetic import raised
from clika_core.ops._lowerings.registry import lowering, unless_float, unless_number

Axes = Sequence[int]


def mean(x: Tensor, axes: Axes) -> Tensor:
    return x.reduce("sum", axes) / dims.product(x.shape[axis] for axis in axes)


@lowering("ReduceSum", "ReduceProd", family="reduce", declines=unless_number)
@lowering("ReduceMax", "ReduceMin", family="reduce")
def reduce(b: Builder, x: Tensor, *_: Tensor, axes: Axes) -> Tensor:
    x = x.cast(np.uint8) if x.dtype == bool else x
    return x.reduce(b.node.op_type.removeprefix("Reduce").lower(), axes).reshape(b.shape)


@lowering("GlobalMaxPool", family="reduce", declines=unless_number)
def global_max_pool(b: Builder, x: Tensor, *, axes: Axes) -> Tensor:
    return x.reduce("max", axes)


@lowering("ReduceMean", "GlobalAveragePool", family="reduce", declines=unless_float)
def reduce_mean(b: Builder, x: Tensor, *_: Tensor, axes: Axes) -> Tensor:
    return mean(x, axes).reshape(b.shape)


@lowering("ReduceL1", "ReduceSumSquare", family="reduce", declines=unless_number)
@lowering("ReduceL2", "ReduceLogSum", family="reduce", declines=unless_float)
def reduce_mapped(b: Builder, x: Tensor, *_: Tensor, axes: Axes) -> Tensor:
    name = b.node.op_type
    total = (abs(x) if name == "ReduceL1" else x if name == "ReduceLogSum" else x * x).reduce("sum", axes)
    return (sqrt(total) if name == "ReduceL2" else log(total) if name == "ReduceLogSum" else total).reshape(b.shape)


@lowering("ReduceLogSumExp", family="reduce", declines=unless_float)
def reduce_log_sum_exp(b: Builder, x: Tensor, *_: Tensor, axes: Axes) -> Tensor:
    peak = x.reduce("max", axes)
    shift = where(abs(peak) < np.inf, peak, 0)
    return (log(exp(x - shift).reduce("sum", axes)) + shift).reshape(b.shape)


@lowering("GlobalLpPool", family="reduce", declines=unless_float)
def global_lp_pool(b: Builder, x: Tensor, *, axes: Axes, p: float) -> Tensor:
    return raised(raised(abs(x), p).reduce("sum", axes), 1 / p)


def position_of(op: str, x: Tensor, axis: int, *, last: bool = False) -> Tensor:
    """Of the "max" or the "min". NaN counts as either."""
    hit = equal(x, x.reduce(op, [axis])) | is_nan(x)
    positions = where(hit, x.builder.positions(x.shape, axis), 0 if last else x.shape[axis] - 1)
    return positions.reduce("max" if last else "min", [axis])


@lowering("ArgMax", "ArgMin", family="reduce", declines=unless_number)
def arg_extreme(b: Builder, x: Tensor, *, axis: int, last: bool) -> Tensor:
    return position_of(b.node.op_type[3:].lower(), x, axis, last=last).reshape(b.shape)


@lowering("Hardmax", family="reduce", declines=unless_float)
def hardmax(b: Builder, x: Tensor, *, axes: Axes) -> Tensor:
    axis, span = axes[0], dims.product(x.shape[axis] for axis in axes)
    rows = x.reshape((*x.shape[:axis], span, *x.shape[axes[-1] + 1 :]))
    return equal(b.positions(rows.shape, axis), position_of("max", rows, axis)).cast(x.dtype).reshape(b.shape)


@lowering("Softmax", family="reduce", declines=unless_float)
def softmax(b: Builder, x: Tensor, *, axes: Axes) -> Tensor:
    x = b.for_reduction(x, axes)
    powers = exp(x - x.reduce("max", axes))
    return powers / powers.reduce("sum", axes)


@lowering("LogSoftmax", family="reduce", declines=unless_float)
def log_softmax(b: Builder, x: Tensor, *, axes: Axes) -> Tensor:
    x = b.for_reduction(x, axes)
    shifted = x - x.reduce("max", axes)
    # The peak's own 1 stays out of the sum, where it would swallow the terms that decide a result near zero.
    is_peak = equal(shifted, 0)
    others = where(is_peak, 0, exp(shifted)).reduce("sum", axes) + (is_peak.cast(x.dtype).reduce("sum", axes) - 1)
    return shifted - apply("log1p", others)


@lowering("LpNormalization", family="reduce", declines=unless_float)
def lp_normalization(b: Builder, x: Tensor, *, axes: Axes, p: int) -> Tensor:
    norm = abs(x).reduce("sum", axes) if p == 1 else sqrt((x * x).reduce("sum", axes))
    return where(equal(norm, 0), 0, x / norm)


def standardized(x: Tensor, axes: Axes, epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """Also gives the mean and the inverse deviation. The variance is taken of the centred values, for accuracy."""
    x = x.builder.for_reduction(x, axes)
    centre = mean(x, axes)
    centred = x - centre
    inverse = 1 / sqrt(mean(centred * centred, axes) + epsilon)
    return centred * inverse, centre, inverse


@lowering("MeanVarianceNormalization", family="reduce", declines=unless_float)
def mean_variance_normalization(b: Builder, x: Tensor, *, axes: Axes, epsilon: float) -> Tensor:
    x = b.for_reduction(x, axes)
    centred = x - mean(x, axes)
    return centred / (sqrt(mean(centred * centred, axes)) + epsilon)


@lowering("LRN", family="kernel", declines=unless_float)
def local_response_normalization(b: Builder, x: Tensor, *, size: int, alpha: float, beta: float, bias: float) -> Tensor:
    x, zero = b.store(x), b.number(0, x.dtype)
    before, after = (zero.broadcast((x.shape[0], count, *x.shape[2:])) for count in ((size - 1) // 2, size // 2))
    squares = b.concatenate([before, x * x, after], 1)
    first, *others = (squares.cut(1, start, x.shape[1]) for start in range(size))
    return x / raised(sum(others, first) * (alpha / size) + bias, beta)


@lowering("LayerNormalization", family="reduce", declines=unless_float)
def layer_normalization(
    b: Builder, x: Tensor, scale: Tensor, bias: Tensor | None = None, *, axes: Axes, epsilon: float
) -> tuple[Tensor, ...]:
    y, centre, inverse = standardized(x, axes, epsilon)
    return y * scale if bias is None else y * scale + bias, centre, inverse


@lowering("RMSNormalization", "SimplifiedLayerNormalization", family="reduce", declines=unless_float)
def rms_normalization(b: Builder, x: Tensor, scale: Tensor, *, axes: Axes, epsilon: float) -> Tensor:
    return x * (1 / sqrt(mean(x * x, axes) + epsilon)) * scale


@lowering("BatchNormalization", declines=unless_float)
def batch_normalization(b: Builder, x: Tensor, *statistics: Tensor, epsilon: float) -> Tensor:
    scale, bias, centre, variance = (statistic.cast(x.dtype).along(1, x.rank) for statistic in statistics)
    return (x - centre) * b.store(scale / sqrt(variance + epsilon)) + bias
