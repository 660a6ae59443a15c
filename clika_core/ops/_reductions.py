"""Reductions and running totals."""

from collections.abc import Sequence

import numpy as np

from clika_core._ir import dims
from clika_core._ir.dims import Shape
from clika_core._ir.loops.builder import Builder
from clika_core._ir.loops.tensor import Tensor, equal, exp, is_nan, log, sqrt, where
from clika_core._ir.nodes import Node
from clika_core._plugins.operators import Operator
from clika_core.ops._catalog import several
from clika_core.ops._context import Context, Fact, Inferred, axis_of, result
from clika_core.ops._declining import input_shape, unless_few, unless_float, unless_number
from clika_core.ops._upgrading import axes_to_input

Axes = Sequence[int]
# Every element of a result looks at each term, or at each update.
MAX_TERMS = 256


def reduced_shape(x: Fact, axes: tuple[int, ...], keepdims: int = 1) -> Shape:
    return tuple(1 if axis in axes else dim for axis, dim in enumerate(x.shape) if keepdims or axis not in axes)


def infer_reduce(
    c: Context, x: Fact, axes: Fact | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Inferred:
    given = [] if axes is None else c.integers(axes)
    # A scalar counts as a vector of one element here, as it does in PyTorch.
    named = {axis_of(axis, max(x.rank, 1)) for axis in given}
    chosen = tuple(axis for axis in range(x.rank) if axis in named or not (given or noop_with_empty_axes))
    return result(x.dtype, reduced_shape(x, chosen, keepdims), axes=chosen)


def lower_reduce(b: Builder, x: Tensor, *_: Tensor, axes: Axes) -> Tensor:
    x = x.cast(np.uint8) if x.dtype == bool else x
    return x.reduce(b.node.op_type.removeprefix("Reduce").lower(), axes).reshape(b.shape)


def mean(x: Tensor, axes: Axes) -> Tensor:
    return x.reduce("sum", axes) / dims.product(x.shape[axis] for axis in axes)


def lower_reduce_mean(b: Builder, x: Tensor, *_: Tensor, axes: Axes) -> Tensor:
    return mean(x, axes).reshape(b.shape)


def lower_reduce_mapped(b: Builder, x: Tensor, *_: Tensor, axes: Axes) -> Tensor:
    name = b.node.op_type
    total = (abs(x) if name == "ReduceL1" else x if name == "ReduceLogSum" else x * x).reduce("sum", axes)
    return (sqrt(total) if name == "ReduceL2" else log(total) if name == "ReduceLogSum" else total).reshape(b.shape)


def lower_reduce_log_sum_exp(b: Builder, x: Tensor, *_: Tensor, axes: Axes) -> Tensor:
    peak = x.reduce("max", axes)
    shift = where(abs(peak) < np.inf, peak, 0)
    return (log(exp(x - shift).reduce("sum", axes)) + shift).reshape(b.shape)


def infer_arg_extreme(c: Context, x: Fact, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Inferred:
    axis = axis_of(axis, x.rank)
    c.require_at_most(1, x.shape[axis], f"axis {axis} is empty")
    return result(np.int64, reduced_shape(x, (axis,), keepdims), axis=axis, last=bool(select_last_index))


def position_of(op: str, x: Tensor, axis: int, *, last: bool = False) -> Tensor:
    """Of the "max" or the "min". NaN counts as either."""
    hit = equal(x, x.reduce(op, [axis])) | is_nan(x)
    positions = where(hit, x.builder.positions(x.shape, axis), 0 if last else x.shape[axis] - 1)
    return positions.reduce("max" if last else "min", [axis])


def lower_arg_extreme(b: Builder, x: Tensor, *, axis: int, last: bool) -> Tensor:
    return position_of(b.node.op_type[3:].lower(), x, axis, last=last).reshape(b.shape)


def infer_running_total(c: Context, x: Fact, axis: Fact, *, exclusive: int = 0, reverse: int = 0) -> Inferred:
    if c.sound:
        return result(x.dtype, x.shape)
    along = axis_of(c.fix(c.scalar(axis)), x.rank)
    return result(x.dtype, x.shape, axis=along, exclusive=bool(exclusive), reverse=bool(reverse))


def _long_axis(node: Node) -> str | None:
    return unless_number(node) or unless_few(input_shape(node, 0)[node.attributes["axis"]], MAX_TERMS)


def lower_running_total(b: Builder, x: Tensor, _: Tensor, *, axis: int, exclusive: bool, reverse: bool) -> Tensor:
    terms = b.store(x).reshape((*x.shape[:axis], 1, *x.shape[axis:]))
    square = (*x.shape[: axis + 1], *x.shape[axis:])
    behind = (b.positions(square, axis) - b.positions(square, axis + 1)) * (-1 if reverse else 1)
    op, neutral = ("sum", 0) if b.node.op_type == "CumSum" else ("prod", 1)
    return where(behind >= int(exclusive), terms, neutral).reduce(op, [axis + 1]).reshape(x.shape)


def axes_from(axis: int, x: Fact) -> tuple[int, ...]:
    return tuple(range(axis_of(axis, x.rank), x.rank))


OPERATORS = [
    Operator(
        "ReduceSum",
        upgrades={13: axes_to_input},
        shape=infer_reduce,
        lower=lower_reduce,
        declines=unless_number,
        fuses_as="reduce",
    ),
    Operator(
        "ReduceMean",
        upgrades={18: axes_to_input},
        shape=infer_reduce,
        lower=lower_reduce_mean,
        declines=unless_float,
        fuses_as="reduce",
    ),
    Operator(
        "ReduceProd",
        upgrades={18: axes_to_input},
        shape=infer_reduce,
        lower=lower_reduce,
        declines=unless_number,
        fuses_as="reduce",
    ),
    *several(
        "ReduceMax ReduceMin", upgrades={18: axes_to_input}, shape=infer_reduce, lower=lower_reduce, fuses_as="reduce"
    ),
    *several(
        "ReduceSumSquare ReduceL1",
        upgrades={18: axes_to_input},
        shape=infer_reduce,
        lower=lower_reduce_mapped,
        declines=unless_number,
        fuses_as="reduce",
    ),
    *several(
        "ReduceL2 ReduceLogSum",
        upgrades={18: axes_to_input},
        shape=infer_reduce,
        lower=lower_reduce_mapped,
        declines=unless_float,
        fuses_as="reduce",
    ),
    Operator(
        "ReduceLogSumExp",
        upgrades={18: axes_to_input},
        shape=infer_reduce,
        lower=lower_reduce_log_sum_exp,
        declines=unless_float,
        fuses_as="reduce",
    ),
    *several(
        "ArgMax ArgMin", shape=infer_arg_extreme, lower=lower_arg_extreme, declines=unless_number, fuses_as="reduce"
    ),
    *several(
        "CumSum CumProd", shape=infer_running_total, lower=lower_running_total, declines=_long_axis, fuses_as="kernel"
    ),
]
