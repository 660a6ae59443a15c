"""Operators that rearrange, cut and join tensors."""

import math

import numpy as np

from clika_core._ir import dims
from clika_core._ir.assumptions import Undecided
from clika_core._ir.dims import Dim, Sym, product
from clika_core._types import Array
from clika_core.ops._context import (
    Context,
    Fact,
    Inferred,
    axes_of,
    axis_of,
    check,
    common_type,
    element_type,
    result,
    rule,
)

# A slice bound up to this far from an end is taken to lie inside the axis, which keeps sizes simple.
NEAR_THE_END = 8


@rule("Reshape")
def reshape(c: Context, x: Fact, shape: Fact, *, allowzero: int = 0) -> Inferred:
    check(shape.rank == 1, f"the shape must have rank 1, found rank {shape.rank}")
    wanted = c.elements(shape)
    problem = f"cannot reshape [{c.show(*x.shape)}] to [{c.show(*wanted)}]"
    target = [_reshaped_size(c, x, axis, dim, allowzero, problem) for axis, dim in enumerate(wanted)]
    check(target.count(-1) <= 1, problem)
    if -1 in target:
        rest = product(dim for dim in target if dim != -1)
        c.require_at_most(1, rest, problem)
        target[target.index(-1)] = product(x.shape) // rest
    check(not isinstance(gap := product(x.shape) - product(target), int) or gap == 0, problem)
    check(c.sound or c.equal(product(x.shape), product(target)), problem)
    return result(x.dtype, target)


def _reshaped_size(c: Context, x: Fact, axis: int, dim: Dim, allowzero: int, problem: str) -> Dim:
    if axis < x.rank and dim == x.shape[axis]:
        return dim
    if c.sound and isinstance(dim, Sym):
        return dim if dim.low >= (0 if allowzero else 1) else c.unknown()
    if c.equal(dim, -1, usually=False):
        return -1
    if not allowzero and c.equal(dim, 0, usually=False):
        check(axis < x.rank, problem)
        return x.shape[axis]
    return c.size(dim, "a size")


@rule("Flatten")
def flatten(c: Context, x: Fact, *, axis: int = 1) -> Inferred:
    check(-x.rank <= axis <= x.rank, f"axis {axis} is out of range for rank {x.rank}")
    return result(x.dtype, (product(x.shape[:axis]), product(x.shape[axis:])))


@rule("Squeeze")
def squeeze(c: Context, x: Fact, axes: Fact | None = None) -> Inferred:
    if axes is None:
        return result(x.dtype, [dim for dim in x.shape if not c.equal(dim, 1, usually=False)])
    removed = axes_of(c.integers(axes), x.rank)
    if not removed:
        raise Undecided
    for axis in removed:
        c.require_equal(x.shape[axis], 1, "a squeezed size and 1")
    return result(x.dtype, [dim for axis, dim in enumerate(x.shape) if axis not in removed])


@rule("Unsqueeze")
def unsqueeze(c: Context, x: Fact, axes: Fact) -> Inferred:
    added = c.integers(axes)
    rank, kept = x.rank + len(added), iter(x.shape)
    positions = axes_of(added, rank)
    return result(x.dtype, [1 if axis in positions else next(kept) for axis in range(rank)])


@rule("Transpose")
def transpose(c: Context, x: Fact, *, perm: tuple[int, ...] | None = None) -> Inferred:
    order = tuple(reversed(range(x.rank))) if perm is None else perm
    check(sorted(order) == list(range(x.rank)), f"perm {list(order)} is no permutation of {x.rank} axes")
    return result(x.dtype, [x.shape[axis] for axis in order], perm=order)


@rule("Expand")
def expand(c: Context, x: Fact, shape: Fact) -> Inferred:
    return result(x.dtype, c.broadcast(x.shape, [c.size(dim, "a size") for dim in c.elements(shape)]))


@rule("Tile")
def tile(c: Context, x: Fact, repeats: Fact) -> Inferred:
    counts = [c.size(count, "a repeat count") for count in c.elements(repeats)]
    check(len(counts) == x.rank, f"expected {x.rank} repeat counts, found {len(counts)}")
    return result(x.dtype, [count * dim for count, dim in zip(counts, x.shape, strict=True)], repeats=tuple(counts))


@rule("Slice")
def slice_(
    c: Context, x: Fact, starts: Fact, ends: Fact, axes: Fact | None = None, steps: Fact | None = None
) -> Inferred:
    firsts, lasts = c.elements(starts), c.elements(ends)
    cut = axes_of(range(len(firsts)) if axes is None else c.integers(axes), x.rank)
    strides = [1] * len(firsts) if steps is None else c.integers(steps)
    check(len(firsts) == len(lasts) == len(cut) == len(strides), "starts, ends, axes and steps differ in length")
    check(0 not in strides, "a step must not be 0")
    shape, cuts = list(x.shape), []
    for axis, first, last, step in zip(cut, firsts, lasts, strides, strict=True):
        size, step = shape[axis], max(-dims.LARGEST_SIZE, min(step, dims.LARGEST_SIZE))
        top = size if step > 0 else size - 1
        if step < 0:
            c.require_at_most(0, size, "a size must not be negative")
            if not c.try_at_most(1, size):
                raise Undecided
        start, stop = _clamp(c, first, size, 0, top), _clamp(c, last, size, 0 if step > 0 else -1, top)
        span = stop - start if step > 0 else start - stop
        shape[axis] = dims.ceildiv(span if c.try_at_most(0, span) else dims.maximum(span, 0), abs(step))
        cuts.append((axis, start, 1 if shape[axis] in (0, 1) else step))
    return result(x.dtype, shape, cuts=tuple(cuts))


def _clamp(c: Context, bound: Dim, size: Dim, low: Dim, high: Dim) -> Dim:
    """A slice bound as a position in the axis."""
    likely_inside = isinstance(bound, Sym) or abs(bound) <= NEAR_THE_END
    if isinstance(bound, int) and abs(bound) >= 10**9 and c.try_at_most(size + 1, abs(bound)):
        return high if bound > 0 else low
    if c.at_most(0, bound):
        return bound if likely_inside and c.try_at_most(bound, high) else dims.minimum(bound, high)
    return bound + size if likely_inside and c.try_at_most(low, bound + size) else dims.maximum(bound + size, low)


@rule("Split")
def split(c: Context, x: Fact, sizes: Fact | None = None, *, axis: int = 0, num_outputs: int) -> Inferred:
    axis = axis_of(axis, x.rank)
    total = x.shape[axis]
    if sizes is not None:
        parts = [c.size(size, "a part's size") for size in c.elements(sizes)]
        check(len(parts) == num_outputs, f"expected {num_outputs} sizes, found {len(parts)}")
        c.require_equal(sum(parts), total, "the sum of the parts and the axis")
    else:
        each = dims.ceildiv(total, num_outputs)
        parts = [each] * (num_outputs - 1) + [total - each * (num_outputs - 1)]
        if not c.try_at_most(0, parts[-1]):
            raise Undecided
    return Inferred([(x.dtype, (*x.shape[:axis], part, *x.shape[axis + 1 :])) for part in parts], {"axis": axis})


@rule("Concat")
def concat(c: Context, first: Fact, *others: Fact, axis: int) -> Inferred:
    axis = axis_of(axis, first.rank)
    shape = list(first.shape)
    for x in others:
        check(x.rank == first.rank, f"the inputs must have one rank, found {first.rank} and {x.rank}")
        for i, dim in enumerate(x.shape):
            shape[i] = shape[i] + dim if i == axis else c.require_equal(shape[i], dim, f"the sizes of axis {i}")
    return result(common_type(first, *others), shape, axis=axis)


@rule("Pad")
def pad(
    c: Context, x: Fact, pads: Fact, value: Fact | None = None, axes: Fact | None = None, *, mode: str = "constant"
) -> Inferred:
    amounts = c.elements(pads)
    padded = tuple(range(x.rank)) if axes is None else axes_of(c.integers(axes), x.rank)
    check(len(amounts) == 2 * len(padded), f"expected {2 * len(padded)} pads, found {len(amounts)}")
    if mode not in ("constant", "edge", "reflect", "wrap") or (value is not None and product(value.shape) != 1):
        raise Undecided
    shape = list(x.shape)
    before: list[Dim] = [0] * x.rank
    for axis, first, last in zip(padded, amounts, amounts[len(padded) :], strict=False):
        size = shape[axis]
        if (first, last) == (0, 0):
            continue
        # One reflection or wrap at most, and no cropping past the other end.
        least, most = (-size, dims.LARGEST_SIZE) if mode == "constant" else (0, size - (mode == "reflect"))
        fits = all(c.try_at_most(least, n) and (mode == "edge" or c.try_at_most(n, most)) for n in (first, last))
        if not (c.sound or (fits and c.try_at_most(1, size))):
            raise Undecided
        shape[axis], before[axis] = c.size(size + first + last, "a padded size"), first
    return result(common_type(x, value), shape, before=tuple(before), mode=mode)


@rule("DepthToSpace")
def depth_to_space(c: Context, x: Fact, *, blocksize: int, mode: str = "DCR") -> Inferred:
    batch, channels, height, width = _image(x, blocksize, mode)
    depth = channels // blocksize**2
    c.require_equal(depth * blocksize**2, channels, "a whole number of blocks and the channels")
    return result(x.dtype, (batch, depth, height * blocksize, width * blocksize), block=blocksize, mode=mode)


@rule("SpaceToDepth")
def space_to_depth(c: Context, x: Fact, *, blocksize: int, mode: str = "DCR") -> Inferred:
    batch, channels, *sides = _image(x, blocksize, mode)
    for side in sides:
        c.require_equal(side // blocksize * blocksize, side, "a whole number of blocks and the side")
    shape = (batch, channels * blocksize**2, *(side // blocksize for side in sides))
    return result(x.dtype, shape, block=blocksize, mode=mode)


def _image(x: Fact, blocksize: int, mode: str) -> dims.Shape:
    check(x.rank == 4, f"the input must have rank 4, found rank {x.rank}")
    check(blocksize > 0 and mode in ("DCR", "CRD"), f"invalid blocksize {blocksize} or mode {mode!r}")
    return x.shape


@rule("ConstantOfShape")
def constant_of_shape(c: Context, shape: Fact, *, value: np.ndarray | None = None) -> Inferred:
    fill = np.zeros(1, np.float32) if value is None else value
    check(fill.size == 1, f"the value must have one element, found {fill.size}")
    return result(fill.dtype, [c.size(dim, "a size") for dim in c.elements(shape)], value=fill.reshape(()))


@rule("Range")
def range_(c: Context, start: Fact, limit: Fact, delta: Fact, *, stash_type: int = 1) -> Inferred:
    dtype = common_type(start, limit, delta)
    if dtype in (np.float32, np.float64):
        return _real_range(*(x.value.constant for x in (start, limit, delta)))
    first, last, step = c.scalar(start), c.scalar(limit), c.fix(c.scalar(delta))
    check(step != 0, "delta must not be 0")
    span = last - first if step > 0 else first - last
    return result(dtype, [dims.ceildiv(dims.maximum(span, 0), abs(step))], start=first, step=step)


def _real_range(start: Array | None, limit: Array | None, delta: Array | None) -> Inferred:
    if start is None or limit is None or delta is None or not start.size == limit.size == delta.size == 1:
        raise Undecided
    if delta.item() == 0 or not math.isfinite(steps := (limit.item() - start.item()) / delta.item()):
        raise Undecided
    return result(start.dtype, [max(math.ceil(steps), 0)], start=start.reshape(()), step=delta.reshape(()))


@rule("EyeLike")
def eye_like(c: Context, x: Fact, *, dtype: int | None = None, k: int = 0) -> Inferred:
    check(x.rank == 2, f"the input must be a matrix, found rank {x.rank}")
    return result(x.dtype if dtype is None else element_type(dtype), x.shape, k=k)
