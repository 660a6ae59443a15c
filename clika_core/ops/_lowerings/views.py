"""Operators that only change how a tensor is addressed, or make one from its coordinates."""

from collections.abc import Sequence

import numpy as np

from clika_core._ir.dims import Dim
from clika_core._ir.loops.builder import Builder
from clika_core._ir.loops.tensor import Tensor, equal, where
from clika_core._ir.nodes import Node
from clika_core._types import Array
from clika_core.ops._lowerings.registry import lowering


@lowering("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", family="view")
def reshape(b: Builder, x: Tensor, *_: Tensor | None) -> Tensor:
    return x.reshape(b.shape)


@lowering("Dropout", family="view")
def dropout(b: Builder, x: Tensor, *_: Tensor | None) -> tuple[Tensor, Tensor]:
    return x, b.number(True, bool)


@lowering("Transpose", family="view")
def transpose(b: Builder, x: Tensor, *, perm: Sequence[int]) -> Tensor:
    return x.transpose(perm)


@lowering("Expand", family="view")
def expand(b: Builder, x: Tensor, _: Tensor) -> Tensor:
    return x.broadcast(b.shape)


@lowering("Tile", family="view")
def tile(b: Builder, x: Tensor, _: Tensor, *, repeats: Sequence[Dim]) -> Tensor:
    return x.repeat(repeats, each=False)


@lowering("Slice", family="view")
def slice_(b: Builder, x: Tensor, *_: Tensor | None, cuts: Sequence[tuple[int, Dim, int]]) -> Tensor:
    for axis, start, step in cuts:
        x = x.cut(axis, start, b.shape[axis], step)
    return x


def _omits_a_part(node: Node) -> str | None:
    return None if all(node.outputs) else "an output is omitted"


@lowering("Split", family="view", declines=_omits_a_part)
def split(b: Builder, x: Tensor, *_: Tensor, axis: int) -> list[Tensor]:
    parts: list[Tensor] = []
    for value in b.node.outputs:
        assert value is not None and value.shape is not None
        parts.append(x.cut(axis, sum(part.shape[axis] for part in parts), value.shape[axis]))
    return parts


@lowering("Concat", family="view")
def concat_by_selection(b: Builder, *parts: Tensor, axis: int) -> Tensor:
    """Equal parts along the last axis, without a copy. Any other Concat has its parts written to one buffer."""
    spread = [x.reshape((*x.shape[:-1], 1, x.shape[-1])) for x in parts]
    which = b.positions((len(parts), 1), 0)
    joined = spread[-1]
    for position, x in enumerate(spread[:-1]):
        joined = where(equal(which, position), x, joined)
    return joined.reshape(b.shape)


@lowering("DepthToSpace", family="view")
def depth_to_space(b: Builder, x: Tensor, *, block: int, mode: str) -> Tensor:
    (batch, _, height, width), depth = x.shape, b.shape[1]
    if mode == "DCR":
        return x.reshape((batch, block, block, depth, height, width)).transpose((0, 3, 4, 1, 5, 2)).reshape(b.shape)
    return x.reshape((batch, depth, block, block, height, width)).transpose((0, 1, 4, 2, 5, 3)).reshape(b.shape)


@lowering("SpaceToDepth", family="view")
def space_to_depth(b: Builder, x: Tensor, *, block: int, mode: str) -> Tensor:
    blocks = x.reshape((*x.shape[:2], b.shape[2], block, b.shape[3], block))
    return blocks.transpose((0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)).reshape(b.shape)


@lowering("ConstantOfShape", family="view")
def constant_of_shape(b: Builder, _: Tensor, *, value: Array) -> Tensor:
    return b.constant(value)


@lowering("Range", family="view")
def range_(b: Builder, *_: Tensor, start: Dim | Array, step: int | Array) -> Tensor:
    if isinstance(start, np.ndarray) or isinstance(step, np.ndarray):
        first, stride = b.constant(np.asarray(start)), b.constant(np.asarray(step))
        return first + b.positions(b.shape, 0).cast(first.dtype) * stride
    return b.positions(b.shape, 0, start, step)


@lowering("EyeLike", family="view")
def eye_like(b: Builder, x: Tensor, *, k: int) -> Tensor:
    return equal(b.index(b.shape, (-1, 1)), k)


@lowering("Trilu")
def trilu(b: Builder, x: Tensor, k: Tensor | None = None, *, upper: int) -> Tensor:
    above = b.index(x.shape[-2:], (-1, 1))
    diagonal = b.number(0) if k is None else k.reshape(())
    return where(above >= diagonal if upper else above <= diagonal, x, 0)
