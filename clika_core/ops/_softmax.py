"""Softmax, LogSoftmax and Hardmax."""

from clika_core._ir import dims
from clika_core._ir.loops.builder import Builder
from clika_core._ir.loops.tensor import Tensor, apply, equal, exp, where
from clika_core._plugins.operators import Operator
from clika_core.ops._context import Context, Fact, Inferred, axis_of, result
from clika_core.ops._declining import unless_float
from clika_core.ops._reductions import Axes, axes_from, position_of
from clika_core.ops._upgrading import Rewrite


def upgrade_softmax(rewrite: Rewrite) -> None:
    if rewrite.attributes.setdefault("axis", 1) != -1:
        rewrite.attributes["flatten"] = 1


def infer_softmax(c: Context, x: Fact, *, axis: int = -1, flatten: int = 0) -> Inferred:
    return result(x.dtype, x.shape, axes=axes_from(axis, x) if flatten else (axis_of(axis, x.rank),))


def lower_softmax(b: Builder, x: Tensor, *, axes: Axes) -> Tensor:
    x = b.for_reduction(x, axes)
    powers = exp(x - x.reduce("max", axes))
    return powers / powers.reduce("sum", axes)


def lower_log_softmax(b: Builder, x: Tensor, *, axes: Axes) -> Tensor:
    x = b.for_reduction(x, axes)
    shifted = x - x.reduce("max", axes)
    # The peak's own 1 stays out of the sum, where it would swallow the terms that decide a result near zero.
    is_peak = equal(shifted, 0)
    others = where(is_peak, 0, exp(shifted)).reduce("sum", axes) + (is_peak.cast(x.dtype).reduce("sum", axes) - 1)
    return shifted - apply("log1p", others)


def lower_hardmax(b: Builder, x: Tensor, *, axes: Axes) -> Tensor:
    axis, span = axes[0], dims.product(x.shape[axis] for axis in axes)
    rows = x.reshape((*x.shape[:axis], span, *x.shape[axes[-1] + 1 :]))
    return equal(b.positions(rows.shape, axis), position_of("max", rows, axis)).cast(x.dtype).reshape(b.shape)


OPERATORS = [
    Operator(
        "Softmax",
        upgrades={13: upgrade_softmax},
        shape=infer_softmax,
        lower=lower_softmax,
        declines=unless_float,
        fuses_as="reduce",
    ),
    Operator(
        "LogSoftmax",
        upgrades={13: upgrade_softmax},
        shape=infer_softmax,
        lower=lower_log_softmax,
        declines=unless_float,
        fuses_as="reduce",
    ),
    Operator(
        "Hardmax",
        upgrades={13: upgrade_softmax},
        shape=infer_softmax,
        lower=lower_hardmax,
        declines=unless_float,
        fuses_as="reduce",
    ),
]
