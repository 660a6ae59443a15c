"""Operators that read or write at computed positions."""

import math
from fractions import Fraction
from typing import Any

import numpy as np

from clika_core._ir.assumptions import Undecided
from clika_core._ir.dims import LARGEST_SIZE, Dim
from clika_core.ops._context import Context, Fact, Inferred, axes_of, axis_of, check, only_floats, result, rule

_POLICIES = ("stretch", "not_larger", "not_smaller")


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


@rule("OneHot")
def one_hot(c: Context, indices: Fact, depth: Fact, values: Fact, *, axis: int = -1) -> Inferred:
    axis, known = axis_of(axis, indices.rank + 1), depth.value.constant
    is_number = known is not None and known.size == 1 and 1 <= known.item() <= LARGEST_SIZE
    classes = int(known.item()) if known is not None and is_number else c.scalar(depth)
    c.require_at_most(1, classes, f"the depth must be positive, found {c.show(classes)}")
    c.require_shape(values, [2])
    return result(values.dtype, (*indices.shape[:axis], c.size(classes, "the depth"), *indices.shape[axis:]), axis=axis)


@rule("ReverseSequence")
def reverse_sequence(c: Context, x: Fact, lengths: Fact, *, batch_axis: int = 1, time_axis: int = 0) -> Inferred:
    if x.rank < 2 or {batch_axis, time_axis} != {0, 1} or lengths.dtype.kind != "i":
        raise Undecided
    c.require_shape(lengths, [x.shape[batch_axis]])
    return result(x.dtype, x.shape, time_axis=time_axis)


@rule("TopK")
def top_k(c: Context, x: Fact, k: Fact, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> Inferred:
    axis, count = axis_of(axis, x.rank), c.size(c.scalar(k), "K")
    c.require_at_most(count, x.shape[axis], f"K must be between 0 and {c.show(x.shape[axis])}, found {c.show(count)}")
    shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
    return Inferred([(x.dtype, shape), (np.dtype(np.int64), shape)], {"axis": axis, "largest": bool(largest)})


@rule("GridSample")
def grid_sample(
    c: Context, x: Fact, grid: Fact, *, mode: str = "linear", padding_mode: str = "zeros", align_corners: int = 0
) -> Inferred:
    only_floats(x, grid)
    is_known = mode in ("linear", "nearest", "cubic") and padding_mode in ("zeros", "border", "reflection")
    if not is_known or not 3 <= x.rank == grid.rank <= 5:
        raise Undecided
    c.require_shape(grid, (x.shape[0], *grid.shape[1:-1], x.rank - 2))
    _require_elements(c, x, list(range(2, x.rank)))
    shape = (*x.shape[:2], *grid.shape[1:-1])
    return result(x.dtype, shape, mode=mode, padding=padding_mode, align_corners=bool(align_corners))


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
    if keep_aspect_ratio_policy not in _POLICIES or cropped or len(given) != 1 or given[0].shape != (len(resized),):
        raise Undecided
    if given[0] is sizes:
        for axis, size in zip(resized, c.elements(given[0]), strict=True):
            shape[axis] = c.size(size, "a size")
        if keep_aspect_ratio_policy != "stretch" or sampling.get("antialias"):
            for axis, factor in zip(resized, _factors(c, x, shape, resized, keep_aspect_ratio_policy), strict=True):
                factors[axis] = factor
                shape[axis] = x.shape[axis] if factor == 1 else math.floor(factor * c.fix(x.shape[axis]) + 0.5)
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


def _factors(c: Context, x: Fact, asked: list[Dim], axes: tuple[int, ...], policy: str) -> list[float]:
    """The scales behind sizes, where they must be numbers."""
    pairs = [(x.shape[axis], asked[axis]) for axis in axes]
    if not all(old == new or (isinstance(old, int) and old > 0) for old, new in pairs):
        raise Undecided
    factors = [1.0 if old == new else c.fix(new) / c.fix(old) for old, new in pairs]
    return factors if policy == "stretch" else [(min if policy == "not_larger" else max)(factors)] * len(factors)


def _scaled(size: Dim, factor: float) -> Dim:
    """Sizes scale in float32. Of an unknown size, only short binary fractions do so as they do in integers."""
    ratio = Fraction(factor)
    if ratio.denominator <= 64:
        return size * ratio.numerator // ratio.denominator
    if not isinstance(size, int):
        raise Undecided
    return int(np.float32(size) * np.float32(factor))
