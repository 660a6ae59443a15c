"""Operators that read or write at computed positions."""

from fractions import Fraction
from typing import Any

import numpy as np

from clika_core._shapes.assumptions import Undecided
from clika_core._shapes.context import Context, Fact, Inferred, axes_of, axis_of, check, result, rule
from clika_core._shapes.dims import Dim


def _check_indices(indices: Fact) -> None:
    check(indices.dtype.kind == "i", f"the indices must be int32 or int64, found {indices.dtype}")


@rule("Gather")
def gather(c: Context, x: Fact, indices: Fact, *, axis: int = 0) -> Inferred:
    _check_indices(indices)
    axis = axis_of(axis, x.rank)
    size, position = x.shape[axis], None
    if not c.sound and all(dim == 1 for dim in indices.shape):
        known = indices.value.constant is not None or indices.value.content is not None
        if known and c.try_at_most(-size, index := c.scalar(indices)) and c.try_at_most(index + 1, size):
            position = index if c.at_most(0, index) else index + size
    _require_elements(c, x, [axis])
    return result(x.dtype, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), axis=axis, position=position)


@rule("GatherElements")
def gather_elements(c: Context, x: Fact, indices: Fact, *, axis: int = 0) -> Inferred:
    _check_indices(indices)
    axis = axis_of(axis, x.rank)
    check(indices.rank == x.rank, f"the indices must have rank {x.rank}, found rank {indices.rank}")
    for other in set(range(x.rank)) - {axis}:
        c.require_at_most(indices.shape[other], x.shape[other], f"the indices are larger than the data on axis {other}")
    _require_elements(c, x, [axis])
    return result(x.dtype, indices.shape, axis=axis)


@rule("GatherND")
def gather_nd(c: Context, x: Fact, indices: Fact, *, batch_dims: int = 0) -> Inferred:
    _check_indices(indices)
    check(0 <= batch_dims < min(x.rank, indices.rank), f"batch_dims {batch_dims} is out of range")
    depth = c.fix(indices.shape[-1])
    check(1 <= depth <= x.rank - batch_dims, f"an index of {depth} parts does not fit data of rank {x.rank}")
    if not all(map(c.try_equal, x.shape[:batch_dims], indices.shape[:batch_dims])):
        raise Undecided
    _require_elements(c, x, list(range(batch_dims, batch_dims + depth)))
    shape = (*indices.shape[:-1], *x.shape[batch_dims + depth :])
    return result(x.dtype, shape, batch_dims=batch_dims, depth=depth)


def _require_elements(c: Context, x: Fact, axes: list[int]) -> None:
    """Generated code reads position 0 in place of a bad index, so there must be one."""
    if not c.sound and not all(c.try_at_most(1, x.shape[axis]) for axis in axes):
        raise Undecided


@rule("Hardmax")
def same_as_data(c: Context, x: Fact, *others: Fact, **attributes: Any) -> Inferred:
    return result(x.dtype, x.shape)


@rule("Trilu")
def trilu(c: Context, x: Fact, k: Fact | None = None, *, upper: int = 1) -> Inferred:
    check(x.rank >= 2, f"the input must have rank 2 or more, found rank {x.rank}")
    if k is not None and (k.dtype != np.int64 or any(dim != 1 for dim in k.shape)):
        raise Undecided
    return result(x.dtype, x.shape, upper=upper)


@rule("Resize")
def resize(
    c: Context,
    x: Fact,
    roi: Fact | None = None,
    scales: Fact | None = None,
    sizes: Fact | None = None,
    *,
    axes: tuple[int, ...] | None = None,
    keep_aspect_ratio_policy: str = "stretch",
    **sampling: Any,
) -> Inferred:
    resized = tuple(range(x.rank)) if axes is None else axes_of(axes, x.rank)
    cropped = sampling.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    shape = list(x.shape)
    factors: list[float | None] = [None] * x.rank
    given = [part for part in (scales, sizes) if part is not None and part.shape != (0,)]
    if keep_aspect_ratio_policy != "stretch" or cropped or len(given) != 1 or given[0].shape != (len(resized),):
        raise Undecided
    if given[0] is sizes:
        for axis, size in zip(resized, c.elements(given[0]), strict=True):
            shape[axis] = c.size(size, "a size")
    elif given[0].value.constant is not None:
        for axis, factor in zip(resized, given[0].value.constant.tolist(), strict=True):
            check(0 < factor < float("inf"), f"a scale must be positive, found {factor}")
            shape[axis], factors[axis] = _scaled(shape[axis], factor), factor
    else:
        raise Undecided
    changed = {
        axis: factors[axis] for axis in resized if shape[axis] != x.shape[axis] or factors[axis] not in (None, 1)
    }
    _require_elements(c, x, list(changed))
    return result(x.dtype, shape, scales=changed, **sampling)


def _scaled(size: Dim, factor: float) -> Dim:
    """Only short binary fractions scale alike in float32, in float64 and in integers."""
    ratio = Fraction(factor)
    if ratio.denominator > 64:
        raise Undecided
    return size * ratio.numerator // ratio.denominator
