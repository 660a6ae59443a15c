"""Normalizations."""

import numpy as np

from clika_core._ir import dims
from clika_core._ir.assumptions import Undecided
from clika_core._ir.dims import Dim
from clika_core._ir.loops.builder import Builder
from clika_core._ir.loops.expressions import walk
from clika_core._ir.loops.tensor import Tensor, equal, sqrt, where
from clika_core._plugins.operators import Operator
from clika_core.ops._context import Context, Fact, Inferred, axis_of, check, common_type, result
from clika_core.ops._declining import unless_float
from clika_core.ops._elementwise import raised
from clika_core.ops._reductions import Axes, axes_from, mean, reduced_shape
from clika_core.ops._upgrading import Rewrite, drop_hints, ints

# LRN's sum is written out term by term.
LARGEST_NEIGHBOURHOOD = 32


def infer_layer_normalization(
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
    axes = axes_from(axis, x)
    statistic = (np.dtype(np.float32), reduced_shape(x, axes))
    return Inferred([(common_type(x, scale, bias), x.shape), statistic, statistic], {"axes": axes, "epsilon": epsilon})


def standardized(x: Tensor, axes: Axes, epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """Also gives the mean and the inverse deviation. The variance is taken of the centred values, for accuracy."""
    x = x.builder.for_reduction(x, axes)
    centre = mean(x, axes)
    centred = x - centre
    inverse = 1 / sqrt(mean(centred * centred, axes) + epsilon)
    return centred * inverse, centre, inverse


def lower_layer_normalization(
    b: Builder, x: Tensor, scale: Tensor, bias: Tensor | None = None, *, axes: Axes, epsilon: float
) -> tuple[Tensor, ...]:
    y, centre, inverse = standardized(x, axes, epsilon)
    return y * scale if bias is None else y * scale + bias, centre, inverse


def infer_rms_normalization(
    c: Context, x: Fact, scale: Fact, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Inferred:
    if stash_type != 1 or scale.dtype != x.dtype:
        raise Undecided
    c.broadcast_to(scale, x.shape)
    return result(x.dtype, x.shape, axes=axes_from(axis, x), epsilon=epsilon)


def lower_rms_normalization(b: Builder, x: Tensor, scale: Tensor, *, axes: Axes, epsilon: float) -> Tensor:
    return x * (1 / sqrt(mean(x * x, axes) + epsilon)) * scale


def upgrade_parameters_per_group(rewrite: Rewrite) -> None:
    """The scale and the bias of each group are repeated for its channels."""
    channels = rewrite.compute("Shape", rewrite.input(0), start=1, end=2)
    for index in (1, 2):
        repeats = rewrite.compute("Div", channels, rewrite.compute("Shape", rewrite.input(index)))
        table = rewrite.compute("Expand", rewrite.compute("Unsqueeze", rewrite.input(index), ints(1)), repeats)
        rewrite.set_input(index, rewrite.compute("Reshape", table, ints(-1)))


def infer_group_normalization(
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


def _merged_channels(x: Tensor) -> tuple[Dim, Dim] | None:
    """Exporters write a group norm as an instance norm whose last axis has a group's channels, then the pixels.

    Gives the counts of the two, if those channels lie side by side in memory.
    """
    for part in walk([x.expr]) if x.rank == 3 else ():
        if part.view is not None and part.view.buffer.constant is None:
            factors = part.view.strides.axes[2]
            if len(factors) > 1 and factors[0].stride == 1:
                return factors[0].extent, dims.product(factor.extent for factor in factors[1:])
    return None


def _by_channel(x: Tensor, grouped: tuple[Dim, Dim, Dim], epsilon: float) -> Tensor:
    """With the channels last, vectors run along all of them, and only the channels' sums are added by group."""
    b, count = x.builder, grouped[2] * dims.product(x.shape[2:])

    def group_mean(terms: Tensor) -> Tensor:
        sums = b.store(terms.reduce("sum", range(2, x.rank))).reshape(grouped)
        return sums.reduce("sum", [2]) / count

    def by_channel(statistic: Tensor) -> Tensor:
        return b.copy(statistic.broadcast(grouped), range(3)).reshape((*x.shape[:2], *(1 for _ in x.shape[2:])))

    centred = x - by_channel(group_mean(x))
    return centred * by_channel(1 / sqrt(group_mean(centred * centred) + epsilon))


def lower_group_normalization(
    b: Builder, x: Tensor, scale: Tensor, bias: Tensor, *, groups: Dim, epsilon: float
) -> Tensor:
    if (merged := _merged_channels(x)) is not None:
        members, pixels = merged
        x = x.reshape((x.shape[0], x.shape[1] * members, pixels))
        repeated = (part.repeat([members], each=True) for part in (scale, bias))
        scale, bias = (part if part.expr.op == "const" else b.copy(part, [0]) for part in repeated)
    x = b.store(x)
    grouped = (x.shape[0], groups, x.shape[1] // groups)
    if grouped[2] != 1 and x.expr.payload.strides.stride(1) == 1:
        normalized = _by_channel(x, grouped, epsilon)
    else:
        parts = x.reshape((*grouped, *x.shape[2:]))
        centre, inverse = b.store_together(*standardized(parts, range(2, parts.rank), epsilon)[1:])
        normalized = ((parts - centre) * inverse).reshape(x.shape)
    return (normalized * scale.along(1, x.rank) + bias.along(1, x.rank)).reshape(b.shape)


def upgrade_statistics_per_element(rewrite: Rewrite) -> None:
    """With `spatial=0` each element of an image is a channel of its own."""
    if rewrite.attributes.pop("spatial", 1):
        return
    x, *parameters = (rewrite.input(index) for index in range(5))
    rewrite.finish_output(0, "Reshape", rewrite.compute("Shape", x), allowzero=1)
    for index in range(1, len(rewrite.node.outputs)):
        rewrite.finish_output(index, "Reshape", rewrite.compute("Shape", parameters[0]), allowzero=1)
    flat = [rewrite.compute("Reshape", parameter, ints(-1)) for parameter in parameters]
    rewrite.node.inputs = [rewrite.compute("Flatten", x), *flat]


def upgrade_training_by_outputs(rewrite: Rewrite) -> None:
    if any(output is not None for output in rewrite.node.outputs[1:]):
        rewrite.attributes["training_mode"] = 1


def infer_batch_normalization(
    c: Context, x: Fact, *statistics: Fact, epsilon: float = 1e-5, momentum: float = 0.9, training_mode: int = 0
) -> Inferred:
    if training_mode or x.rank < 2 or any(statistic.rank != 1 for statistic in statistics):
        raise Undecided
    for statistic in statistics:
        c.require_shape(statistic, x.shape[1:2])
    return result(x.dtype, x.shape, epsilon=epsilon)


def lower_batch_normalization(b: Builder, x: Tensor, *statistics: Tensor, epsilon: float) -> Tensor:
    scale, bias, centre, variance = (statistic.cast(x.dtype).along(1, x.rank) for statistic in statistics)
    return (x - centre) * b.store(scale / sqrt(variance + epsilon)) + bias


def upgrade_early_mean_variance_normalization(rewrite: Rewrite) -> None:
    if rewrite.attributes.pop("across_channels", 0):
        rewrite.attributes["axes"] = (0, 1, 2, 3)
    if not rewrite.attributes.pop("normalize_variance", 1):
        x, axes = rewrite.input(0), ints(*rewrite.attributes.pop("axes", (0, 2, 3)))
        rewrite.become("Sub", x, rewrite.compute("ReduceMean", x, axes))


def infer_mean_variance_normalization(
    c: Context, x: Fact, *, axes: tuple[int, ...] = (0, 2, 3), epsilon: float = 1e-9
) -> Inferred:
    chosen = {axis_of(axis, x.rank) for axis in axes or range(x.rank)}
    return result(x.dtype, x.shape, axes=tuple(sorted(chosen)), epsilon=epsilon)


def lower_mean_variance_normalization(b: Builder, x: Tensor, *, axes: Axes, epsilon: float) -> Tensor:
    x = b.for_reduction(x, axes)
    centred = x - mean(x, axes)
    return centred / (sqrt(mean(centred * centred, axes)) + epsilon)


def infer_lp_normalization(c: Context, x: Fact, *, axis: int = -1, p: int = 2) -> Inferred:
    check(p in (1, 2), f"p must be 1 or 2, found {p}")
    return result(x.dtype, x.shape, axes=(axis_of(axis, x.rank),), p=p)


def lower_lp_normalization(b: Builder, x: Tensor, *, axes: Axes, p: int) -> Tensor:
    norm = abs(x).reduce("sum", axes) if p == 1 else sqrt((x * x).reduce("sum", axes))
    return where(equal(norm, 0), 0, x / norm)


def infer_local_response_normalization(
    c: Context, x: Fact, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Inferred:
    if x.rank < 2 or not 1 <= size <= LARGEST_NEIGHBOURHOOD:
        raise Undecided
    return result(x.dtype, x.shape, size=size, alpha=alpha, beta=beta, bias=bias)


def lower_local_response_normalization(
    b: Builder, x: Tensor, *, size: int, alpha: float, beta: float, bias: float
) -> Tensor:
    x, zero = b.store(x), b.number(0, x.dtype)
    before, after = (zero.broadcast((x.shape[0], count, *x.shape[2:])) for count in ((size - 1) // 2, size // 2))
    squares = b.concatenate([before, x * x, after], 1)
    first, *others = (squares.cut(1, start, x.shape[1]) for start in range(size))
    return x / raised(sum(others, first) * (alpha / size) + bias, beta)


OPERATORS = [
    Operator(
        "LayerNormalization",
        shape=infer_layer_normalization,
        lower=lower_layer_normalization,
        declines=unless_float,
        fuses_as="reduce",
    ),
    Operator(
        "RMSNormalization",
        shape=infer_rms_normalization,
        lower=lower_rms_normalization,
        declines=unless_float,
        fuses_as="reduce",
    ),
    Operator(
        "GroupNormalization",
        upgrades={21: upgrade_parameters_per_group},
        shape=infer_group_normalization,
        lower=lower_group_normalization,
        declines=unless_float,
        fuses_as="reduce",
    ),
    Operator(
        "InstanceNormalization",
        shape=infer_group_normalization,
        lower=lower_group_normalization,
        declines=unless_float,
        fuses_as="reduce",
    ),
    Operator(
        "BatchNormalization",
        upgrades={7: drop_hints, 9: upgrade_statistics_per_element, 14: upgrade_training_by_outputs},
        shape=infer_batch_normalization,
        lower=lower_batch_normalization,
        declines=unless_float,
    ),
    Operator(
        "MeanVarianceNormalization",
        upgrades={9: upgrade_early_mean_variance_normalization},
        shape=infer_mean_variance_normalization,
        lower=lower_mean_variance_normalization,
        declines=unless_float,
        fuses_as="reduce",
    ),
    Operator(
        "LpNormalization",
        shape=infer_lp_normalization,
        lower=lower_lp_normalization,
        declines=unless_float,
        fuses_as="reduce",
    ),
    Operator(
        "LRN",
        shape=infer_local_response_normalization,
        lower=lower_local_response_normalization,
        declines=unless_float,
        fuses_as="kernel",
    ),
]
