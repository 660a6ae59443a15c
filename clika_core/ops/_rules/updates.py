"""Scatters and running totals, whose results have the shape of their data."""

from clika_core._ir.assumptions import Undecided
from clika_core.ops._context import Context, Fact, Inferred, axis_of, check, common_type, only_integers, result, rule

_COMBINATIONS = {"none": None, "add": "add", "mul": "mul", "max": "max", "min": "min"}


def _scattered(c: Context, x: Fact, indices: Fact, updates: Fact, axes: range, reduction: str, **more: int) -> Inferred:
    check(indices.dtype.kind == "i", f"the indices must be int32 or int64, found {indices.dtype}")
    # Generated code writes position 0 in place of a bad index, so there must be one.
    if reduction not in _COMBINATIONS or not axes or not all(c.try_at_most(1, x.shape[axis]) for axis in axes):
        raise Undecided
    return result(common_type(x, updates), x.shape, op=_COMBINATIONS[reduction], **more)


@rule("ScatterElements")
def scatter_elements(
    c: Context, x: Fact, indices: Fact, updates: Fact, *, axis: int = 0, reduction: str = "none"
) -> Inferred:
    if c.sound:
        return result(x.dtype, x.shape)
    axis = axis_of(axis, x.rank)
    check(indices.rank == x.rank, f"the indices must have rank {x.rank}, found rank {indices.rank}")
    c.require_shape(updates, indices.shape)
    for other in set(range(x.rank)) - {axis}:
        c.require_at_most(indices.shape[other], x.shape[other], f"the indices are larger than the data on axis {other}")
    return _scattered(c, x, indices, updates, range(axis, axis + 1), reduction, axis=axis)


@rule("ScatterND")
def scatter_nd(c: Context, x: Fact, indices: Fact, updates: Fact, *, reduction: str = "none") -> Inferred:
    if c.sound:
        return result(x.dtype, x.shape)
    check(indices.rank > 0, "the indices must have rank 1 or more")
    depth = c.fix(indices.shape[-1])
    check(depth <= x.rank, f"an index of {depth} parts does not fit data of rank {x.rank}")
    c.require_shape(updates, (*indices.shape[:-1], *x.shape[depth:]))
    return _scattered(c, x, indices, updates, range(depth), reduction, depth=depth)


@rule("CumSum", "CumProd")
def running_total(c: Context, x: Fact, axis: Fact, *, exclusive: int = 0, reverse: int = 0) -> Inferred:
    if c.sound:
        return result(x.dtype, x.shape)
    along = axis_of(c.fix(c.scalar(axis)), x.rank)
    return result(x.dtype, x.shape, axis=along, exclusive=bool(exclusive), reverse=bool(reverse))


@rule("TensorScatter")
def tensor_scatter(
    c: Context, cache: Fact, update: Fact, starts: Fact | None = None, *, axis: int = -2, mode: str = "linear"
) -> Inferred:
    if c.sound:
        return result(cache.dtype, cache.shape)
    only_integers(starts)
    axis = axis_of(axis, cache.rank)
    if axis == 0 or mode not in ("linear", "circular") or update.rank != cache.rank:
        raise Undecided
    tokens = update.shape[axis]
    if not (c.try_at_most(1, tokens) and c.try_at_most(tokens, cache.shape[axis])):
        raise Undecided
    c.require_shape(update, (*cache.shape[:axis], tokens, *cache.shape[axis + 1 :]))
    c.require_shape(starts, cache.shape[:1])
    return result(common_type(cache, update), cache.shape, axis=axis, circular=mode == "circular")
