"""Strided views: where each element of a tensor lies in a buffer.

An axis may consist of several factors, like digits, so that merging axes or repeating a tensor never needs a copy.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import attrs
import numpy as np

from clika_core._ir import dims
from clika_core._ir.dims import Dim, Shape
from clika_core._types import Array


class Factor(NamedTuple):
    """One digit of an axis: it takes `extent` values, and each step moves `stride` elements."""

    extent: Dim
    stride: Dim


#: The outermost factor comes first. An axis of size 1 has none.
Axis = tuple[Factor, ...]


def coalesce(factors: Iterable[Factor]) -> Axis:
    merged: list[Factor] = []
    for factor in factors:
        if factor.extent == 1:
            continue
        if merged and merged[-1].stride == factor.extent * factor.stride:
            factor = Factor(merged.pop().extent * factor.extent, factor.stride)
        merged.append(factor)
    return tuple(merged)


def _axis(extent: Dim, stride: Dim) -> Axis:
    return () if extent == 1 else (Factor(extent, stride),)


@attrs.frozen(cache_hash=True)
class Strides:
    """An affine map from coordinates to a position, counted in elements.

    Each of `axes` is a tuple of factors, the outermost first. A coordinate is split into digits by the factors'
    extents, and the position is `offset` plus each digit times its stride. A method gives None if strides cannot
    express its result.
    """

    axes: tuple[Axis, ...]
    offset: Dim = 0

    @classmethod
    def dense(cls, shape: Sequence[Dim], order: Sequence[int] | None = None) -> Strides:
        """`order` lists the axes from the slowest to the fastest."""
        axes: list[Axis] = [()] * len(shape)
        stride: Dim = 1
        for axis in reversed(range(len(shape)) if order is None else order):
            axes[axis], stride = _axis(shape[axis], stride), stride * shape[axis]
        return cls(tuple(axes))

    @classmethod
    def of(cls, shape: Sequence[Dim], strides: Sequence[Dim], offset: Dim = 0) -> Strides:
        """Strides with one factor for each axis."""
        return cls(tuple(map(_axis, shape, strides)), offset)

    @property
    def shape(self) -> Shape:
        """Each axis's size, which is the product of its factors' extents."""
        return tuple(dims.product(factor.extent for factor in axis) for axis in self.axes)

    def stride(self, axis: int) -> Dim | None:
        """The one stride of an axis; None if it has several factors."""
        factors = self.axes[axis]
        return 0 if not factors else factors[0].stride if len(factors) == 1 else None

    def plain(self) -> list[Dim]:
        """The stride of every axis, where each is known to have one."""
        assert all(len(axis) <= 1 for axis in self.axes)
        return [axis[0].stride if axis else 0 for axis in self.axes]

    def varies(self, axis: int) -> bool:
        """Whether a step along `axis` may change the position. It does not on a broadcast axis."""
        return any(factor.stride != 0 for factor in self.axes[axis])

    def transpose(self, order: Sequence[int]) -> Strides:
        """The axes in another order, as `np.transpose` gives them."""
        return Strides(tuple(self.axes[axis] for axis in order), self.offset)

    def broadcast(self, shape: Sequence[Dim]) -> Strides:
        """Stretched to `shape` as numpy broadcasts: new leading axes and those of size 1 get the stride 0."""
        padded = ((),) * (len(shape) - len(self.axes)) + self.axes
        axes = (
            axis if len(axis) > 1 and extent != 1 else _axis(extent, axis[0].stride if axis else 0)
            for axis, extent in zip(padded, shape, strict=True)
        )
        return Strides(tuple(axes), self.offset)

    def cut(self, axis: int, start: Dim, count: Dim, step: int = 1) -> Strides | None:
        """`count` elements of `axis`, from `start` and `step` apart; None if the axis has several factors."""
        if (stride := self.stride(axis)) is None:
            return None
        axes = (*self.axes[:axis], _axis(count, stride * step), *self.axes[axis + 1 :])
        return Strides(axes, self.offset + start * stride)

    def reshape(self, shape: Sequence[Dim]) -> Strides | None:
        """The same elements in row-major order under `shape`; None if that needs a copy."""
        axes = _reshaped(self.axes, tuple(shape))
        return None if axes is None else Strides(axes, self.offset)

    def merge(self, count: int) -> Strides:
        """The first `count` axes as one."""
        return Strides((coalesce(f for axis in self.axes[:count] for f in axis), *self.axes[count:]), self.offset)

    def split(self, axis: int, extents: Sequence[Dim]) -> Strides | None:
        """`axis` as several axes of these `extents`, the outermost first; None if that needs a copy."""
        parts = regroup(self.axes[axis], extents)
        return None if parts is None else Strides((*self.axes[:axis], *parts, *self.axes[axis + 1 :]), self.offset)


@functools.lru_cache(1 << 10)
def _reshaped(axes: tuple[Axis, ...], shape: Shape) -> tuple[Axis, ...] | None:
    """Layers repeat their shapes."""
    return regroup(coalesce(factor for axis in axes for factor in axis), shape)


def regroup(factors: Axis, shape: Sequence[Dim]) -> tuple[Axis, ...] | None:
    """Deal the factors out to the axes of `shape`, if every boundary falls between two or divides one."""
    if 0 in shape or any(factor.extent == 0 for factor in factors):
        return tuple(_axis(extent, 0) for extent in shape)
    left, axes = list(factors) or [Factor(1, 0)], []
    for extent in reversed(shape):
        taken: list[Factor] = []
        while extent != 1:
            size, stride = left.pop()
            if not left:  # The outermost factor holds whatever remains, which needs no proof.
                taken.append(Factor(extent, stride))
                left, extent = [Factor(1, stride * extent)], 1
            elif (rest := dims.exact_quotient(extent, size)) is not None:
                taken.append(Factor(size, stride))
                extent = rest
            elif (rest := dims.exact_quotient(size, extent)) is not None:
                taken.append(Factor(extent, stride))
                left.append(Factor(rest, stride * extent))
                extent = 1
            else:
                return None
        axes.append(tuple(reversed(taken)))
    return tuple(reversed(axes))


@attrs.define(eq=False)
class Buffer:
    """A block of `size` elements, each of which is written at most once, or once a trip. Buffers compare by identity.

    A weight has its elements in the flat array `constant`, and is never written.
    """

    dtype: np.dtype
    size: Dim
    constant: Array | None = attrs.field(default=None, repr=False)


@attrs.frozen(cache_hash=True)
class View:
    """A tensor in memory: a `buffer`, and the `strides` that give each element's position in it."""

    buffer: Buffer
    strides: Strides

    @classmethod
    def new(cls, dtype: np.dtype, shape: Sequence[Dim], order: Sequence[int] | None = None) -> View:
        """A dense view of a new buffer. `order` lists the axes from the slowest to the fastest."""
        return cls(Buffer(np.dtype(dtype), dims.product(shape)), Strides.dense(shape, order))

    @classmethod
    def of(cls, array: Array) -> View:
        """A constant. A transposed array is read in place."""
        order = sorted(range(array.ndim), key=lambda axis: -array.strides[axis])
        flat = array.transpose(order).reshape(-1)
        flat = flat if flat.flags.c_contiguous else flat.copy()
        return cls(Buffer(array.dtype, array.size, flat), Strides.dense(array.shape, order))

    @property
    def dtype(self) -> np.dtype:
        """The type of the buffer's elements."""
        return self.buffer.dtype

    @property
    def shape(self) -> Shape:
        """The size of each axis."""
        return self.strides.shape

    def through(self, strides: Strides | None) -> View:
        """The same buffer under strides that the caller knows to exist."""
        assert strides is not None
        return View(self.buffer, strides)

    def array(self) -> Array | None:
        """The elements of a constant at a static position, without a copy where numpy can avoid one."""
        flat, offset = self.buffer.constant, self.strides.offset
        factors = [factor for axis in self.strides.axes for factor in axis]
        if flat is None or not all(isinstance(n, int) for n in (offset, *(n for f in factors for n in f))):
            return None
        extents = [dims.static(factor.extent) for factor in factors]
        strides = [dims.static(factor.stride) * flat.itemsize for factor in factors]
        array: Array = np.ndarray(
            extents, flat.dtype, flat.view(np.uint8), dims.static(offset) * flat.itemsize, strides
        )
        return array.reshape([*map(dims.static, self.shape)])
