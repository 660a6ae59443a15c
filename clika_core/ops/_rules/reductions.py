"""Reductions, and the normalisations that are built on them."""

import numpy as np

from clika_core._ir.assumptions import Undecided
from clika_core._ir.dims import Shape
from clika_core.ops._context import Context, Fact, Inferred, axes_of, axis_of, check, common_type, result, rule

# LRN's sum is written out term by term.
LARGEST_NEIGHBOURHOOD = 32


def _reduced(x: Fact, axes: tuple[int, ...], keepdims: int = 1) -> Shape:
    return tuple(1 if axis in axes else dim for axis, dim in enumerate(x.shape) if keepdims or axis not in axes)


def _from(axis: int, x: Fact) -> tuple[int, ...]:
    return tuple(range(axis_of(axis, x.rank), x.rank))


@rule("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd", "ReduceSumSquare", "ReduceL1", "ReduceL2")
@rule("ReduceLogSum", "ReduceLogSumExp")
def reduce(
    c: Context, x: Fact, axes: Fact | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Inferred:
    given = [] if axes is None else c.integers(axes)
    if len({axis_of(axis, x.rank) for axis in given}) < len(given):
        raise Undecided
    chosen = axes_of(given, x.rank) if given or noop_with_empty_axes else tuple(range(x.rank))
    return result(x.dtype, _reduced(x, chosen, keepdims), axes=tuple(sorted(chosen)))


@rule("GlobalAveragePool", "GlobalMaxPool")
def global_pool(c: Context, x: Fact) -> Inferred:
    if x.rank < 3:
        raise Undecided
    return result(x.dtype, _reduced(x, _from(2, x)), axes=_from(2, x))


@rule("GlobalLpPool")
def global_lp_pool(c: Context, x: Fact, *, p: float = 2) -> Inferred:
    check(p > 0, f"p must be positive, found {p}")
    inferred = global_pool(c, x)
    return Inferred(inferred.outputs, {**inferred.resolved, "p": p})


@rule("ArgMax", "ArgMin")
def arg_extreme(c: Context, x: Fact, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Inferred:
    axis = axis_of(axis, x.rank)
    c.require_at_most(1, x.shape[axis], f"axis {axis} is empty")
    return result(np.int64, _reduced(x, (axis,), keepdims), axis=axis, last=bool(select_last_index))


@rule("Softmax", "LogSoftmax", "Hardmax")
def softmax(c: Context, x: Fact, *, axis: int = -1, flatten: int = 0) -> Inferred:
    return result(x.dtype, x.shape, axes=_from(axis, x) if flatten else (axis_of(axis, x.rank),))


@rule("LpNormalization")
def lp_normalization(c: Context, x: Fact, *, axis: int = -1, p: int = 2) -> Inferred:
    check(p in (1, 2), f"p must be 1 or 2, found {p}")
    return result(x.dtype, x.shape, axes=(axis_of(axis, x.rank),), p=p)


@rule("MeanVarianceNormalization")
def mean_variance_normalization(
    c: Context, x: Fact, *, axes: tuple[int, ...] = (0, 2, 3), epsilon: float = 1e-9
) -> Inferred:
    return result(x.dtype, x.shape, axes=tuple(sorted(axes_of(axes or range(x.rank), x.rank))), epsilon=epsilon)


@rule("LRN")
def local_response_normalization(
    c: Context, x: Fact, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Inferred:
    if x.rank < 2 or not 1 <= size <= LARGEST_NEIGHBOURHOOD:
        raise Undecided
    return result(x.dtype, x.shape, size=size, alpha=alpha, beta=beta, bias=bias)


@rule("LayerNormalization")
def layer_normalization(
    c: Context,
    x: Fact,
    scale: Fact,
    bias: Fact | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Inferred:
    if stash_type != 1:
        raise Undecided
    c.broadcast_to(scale, x.shape)
    c.broadcast_to(bias, x.shape)
    axes = _from(axis, x)
    statistic = (np.dtype(np.float32), _reduced(x, axes))
    return Inferred([(common_type(x, scale, bias), x.shape), statistic, statistic], {"axes": axes, "epsilon": epsilon})


@rule("RMSNormalization", "SimplifiedLayerNormalization")
def rms_normalization(
    c: Context, x: Fact, scale: Fact, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Inferred:
    if stash_type != 1 or scale.dtype != x.dtype:
        raise Undecided
    c.broadcast_to(scale, x.shape)
    return result(x.dtype, x.shape, axes=_from(axis, x), epsilon=epsilon)


@rule("InstanceNormalization", "GroupNormalization")
def group_normalization(
    c: Context,
    x: Fact,
    scale: Fact,
    bias: Fact,
    *,
    epsilon: float = 1e-5,
    num_groups: int | None = None,
    stash_type: int = 1,
) -> Inferred:
    if stash_type != 1 or x.rank < 3:
        raise Undecided
    c.require_shape(scale, x.shape[1:2])
    c.require_shape(bias, x.shape[1:2])
    channels = c.resolve(x.shape[1])
    if num_groups is not None:
        check(num_groups > 0, f"num_groups must be positive, found {num_groups}")
        c.require_equal(channels // num_groups * num_groups, channels, "a whole number of groups and the channels")
    groups = channels if num_groups is None else num_groups
    return result(common_type(x, scale, bias), x.shape, groups=groups, epsilon=epsilon)


@rule("BatchNormalization")
def batch_normalization(
    c: Context, x: Fact, *statistics: Fact, epsilon: float = 1e-5, momentum: float = 0.9, training_mode: int = 0
) -> Inferred:
    if training_mode or x.rank < 2 or any(statistic.rank != 1 for statistic in statistics):
        raise Undecided
    for statistic in statistics:
        c.require_shape(statistic, x.shape[1:2])
    return result(x.dtype, x.shape, epsilon=epsilon)
