"""InstanceNormalization and GroupNormalization, in the layout that their input has."""

from clika_core._ir import dims
from clika_core._ir.dims import Dim
from clika_core._ir.loops.builder import Builder
from clika_core._ir.loops.expressions import walk
from clika_core._ir.loops.tensor import Tensor, sqrt
from clika_core.ops._lowerings.reductions import standardized
from clika_core.ops._lowerings.registry import lowering, unless_float


@lowering("InstanceNormalization", "GroupNormalization", family="reduce", declines=unless_float)
def group_normalization(b: Builder, x: Tensor, scale: Tensor, bias: Tensor, *, groups: Dim, epsilon: float) -> Tensor:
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
