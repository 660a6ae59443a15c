"""Operators that read a shape, or rearrange elements without computing on them."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from clika_core.backend import Array, invalid
from clika_cpu.kernels.arguments import (
    checked_axes,
    checked_axis,
    checked_shape,
    integers,
    require_choice,
    require_same_type,
)
from clika_cpu.kernels.registry import kernel


@kernel("Identity")
def identity(value: Any) -> Any:
    return value


@kernel("Shape")
def shape_of(x: Array, *, start: int = 0, end: int | None = None) -> Array:
    return np.array(x.shape[start:end], np.int64)


@kernel("Size")
def size_of(x: Array) -> Array:
    return np.array(x.size, np.int64)


@kernel("Reshape")
def reshape(x: Array, shape: Array, *, allowzero: int = 0) -> Array:
    asked = integers("shape", shape)
    if not allowzero and 0 in asked[x.ndim :]:
        raise invalid(f"shape {asked} copies a size that shape {list(x.shape)} does not have")
    sizes = [x.shape[axis] if size == 0 and not allowzero else size for axis, size in enumerate(asked)]
    if sizes.count(-1) == 1 and (known := -math.prod(sizes)) > 0:
        sizes[sizes.index(-1)] = x.size // known
    if math.prod(sizes) != x.size or any(size < 0 for size in sizes):
        raise invalid(f"cannot reshape {list(x.shape)} to {asked}")
    return x.reshape(checked_shape(sizes, x.dtype))


@kernel("Flatten")
def flatten(x: Array, *, axis: int = 1) -> Array:
    axis = axis if axis == x.ndim else checked_axis(axis, x.ndim)
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@kernel("Squeeze")
def squeeze(x: Array, axes: Array | None = None) -> Array:
    if axes is None:
        return x.squeeze()
    chosen = tuple({checked_axis(axis, x.ndim) for axis in integers("axes", axes)})
    if any(x.shape[axis] != 1 for axis in chosen):
        raise invalid(f"axes {axes.tolist()} of shape {list(x.shape)} must all have size 1")
    return x.squeeze(chosen)


@kernel("Unsqueeze")
def unsqueeze(x: Array, axes: Array) -> Array:
    return np.expand_dims(x, checked_axes(integers("axes", axes), x.ndim + axes.size))


@kernel("Transpose")
def transpose(x: Array, *, perm: Sequence[int] | None = None) -> Array:
    if perm is not None and sorted(perm) != list(range(x.ndim)):
        raise invalid(f"perm must be an order of the {x.ndim} axes, found {list(perm)}")
    return x.transpose(perm)


@kernel("Expand")
def expand(x: Array, shape: Array) -> Array:
    asked = checked_shape(integers("shape", shape), x.dtype)
    return np.broadcast_to(x, checked_shape(np.broadcast_shapes(x.shape, asked), x.dtype))


@kernel("Tile")
def tile(x: Array, repeats: Array) -> Array:
    counts = integers("repeats", repeats)
    if len(counts) != x.ndim or any(count < 0 for count in counts):
        raise invalid(f"repeats must be {x.ndim} counts, none negative, found {counts}")
    shape = checked_shape([size * count for size, count in zip(x.shape, counts, strict=True)], x.dtype)
    return np.tile(x, counts) if all(shape) else np.empty(shape, x.dtype)


@kernel("Concat")
def concat(first: Array, *others: Array, axis: int) -> Array:
    require_same_type(first, *others)
    axis = checked_axis(axis, first.ndim)
    if any(x.ndim != first.ndim for x in others):
        raise invalid(f"the inputs must have one rank, found {[x.ndim for x in (first, *others)]}")
    # A part with nothing along the axis, such as a dummy cache, may differ in its other sizes.
    parts = [x for x in (first, *others) if x.shape[axis] > 0]
    return np.concatenate(parts or [first], axis)


@kernel("Split")
def split(x: Array, lengths: Array | None = None, *, axis: int = 0, num_outputs: int) -> tuple[Array, ...]:
    axis = checked_axis(axis, x.ndim)
    size = x.shape[axis]
    if lengths is None or lengths.size == 0:
        chunk = -(-size // num_outputs)
        parts = [chunk] * (num_outputs - 1) + [size - chunk * (num_outputs - 1)]
    else:
        parts = integers("split", lengths)
    if len(parts) != num_outputs or sum(parts) != size or min(parts) < 0:
        raise invalid(f"cannot split an axis of size {size} into {num_outputs} outputs of sizes {parts}")
    return tuple(np.split(x, list(itertools.accumulate(parts[:-1])), axis))


def _image_shape(x: Array, blocksize: int, mode: str) -> tuple[int, ...]:
    require_choice("mode", mode, ("DCR", "CRD"))
    if x.ndim != 4 or blocksize < 1:
        raise invalid(f"expected rank 4 and a positive blocksize, found shape {list(x.shape)} and {blocksize}")
    return x.shape


@kernel("DepthToSpace")
def depth_to_space(x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    batch, channels, height, width = _image_shape(x, blocksize, mode)
    depth, left_over = divmod(channels, blocksize**2)
    if left_over:
        raise invalid(f"{channels} channels do not divide into blocks of {blocksize} x {blocksize}")
    if mode == "DCR":
        blocks = x.reshape(batch, blocksize, blocksize, depth, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        blocks = x.reshape(batch, depth, blocksize, blocksize, height, width).transpose(0, 1, 4, 2, 5, 3)
    return blocks.reshape(batch, depth, height * blocksize, width * blocksize)


@kernel("SpaceToDepth")
def space_to_depth(x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    batch, channels, height, width = _image_shape(x, blocksize, mode)
    if height % blocksize or width % blocksize:
        raise invalid(f"a {height} x {width} image does not divide into blocks of {blocksize} x {blocksize}")
    rows, columns = height // blocksize, width // blocksize
    blocks = x.reshape(batch, channels, rows, blocksize, columns, blocksize)
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return blocks.transpose(order).reshape(batch, channels * blocksize**2, rows, columns)
