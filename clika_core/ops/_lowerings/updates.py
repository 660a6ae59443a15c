"""Scatters and running totals that are small enough to be selections, for backends with no kernel of their own."""

import numpy as np

from clika_core._ir import dims
from clika_core._ir.dims import Dim, Shape
from clika_core._ir.loops.builder import Builder
from clika_core._ir.loops.tensor import Tensor, apply, clamp, equal, where
from clika_core._ir.nodes import Node
from clika_core.ops._lowerings.registry import lowering, unless_number

# Every element of a result looks at each term, or at each update.
MAX_TERMS = 256
MAX_UPDATES = 16


def _shape_of(node: Node, position: int) -> Shape:
    value = node.inputs[position]
    assert value is not None and value.shape is not None
    return value.shape


def _unless_few(count: Dim, limit: int) -> str | None:
    return None if dims.at_most(count, limit) else f"it may take more than {limit} steps"


def _long_axis(node: Node) -> str | None:
    return unless_number(node) or _unless_few(_shape_of(node, 0)[node.attributes["axis"]], MAX_TERMS)


@lowering("CumSum", "CumProd", family="kernel", declines=_long_axis)
def running_total(b: Builder, x: Tensor, _: Tensor, *, axis: int, exclusive: bool, reverse: bool) -> Tensor:
    terms = b.store(x).reshape((*x.shape[:axis], 1, *x.shape[axis:]))
    square = (*x.shape[: axis + 1], *x.shape[axis:])
    behind = (b.positions(square, axis) - b.positions(square, axis + 1)) * (-1 if reverse else 1)
    op, neutral = ("sum", 0) if b.node.op_type == "CumSum" else ("prod", 1)
    return where(behind >= int(exclusive), terms, neutral).reduce(op, [axis + 1]).reshape(x.shape)


def _updated(b: Builder, x: Tensor, is_hit: Tensor, update: Tensor, op: str | None) -> Tensor:
    return b.shallow(where(is_hit, apply(op, x, update) if op else update, x))


def _many_elements(node: Node) -> str | None:
    axis, data, indices = node.attributes["axis"], _shape_of(node, 0), _shape_of(node, 1)
    if any(data[other] != indices[other] for other in range(len(data)) if other != axis):
        return "the indices do not span the data"
    return unless_number(node) or _unless_static(indices[axis])


def _unless_static(count: Dim) -> str | None:
    return _unless_few(count, MAX_UPDATES) if isinstance(count, int) else "the count of updates varies"


@lowering("ScatterElements", family="kernel", declines=_many_elements)
def scatter_elements(b: Builder, x: Tensor, indices: Tensor, updates: Tensor, *, axis: int, op: str | None) -> Tensor:
    indices, updates = b.store(b.checked(indices, x.shape[axis])), b.store(updates)
    for i in range(dims.nominal(indices.shape[axis])):
        x = _updated(b, x, equal(indices.cut(axis, i, 1), b.positions(x.shape, axis)), updates.cut(axis, i, 1), op)
    return x


def _many_slices(node: Node) -> str | None:
    return unless_number(node) or _unless_static(dims.product(_shape_of(node, 1)[:-1]))


@lowering("ScatterND", family="kernel", declines=_many_slices)
def scatter_nd(b: Builder, x: Tensor, indices: Tensor, updates: Tensor, *, depth: int, op: str | None) -> Tensor:
    count = dims.nominal(dims.product(indices.shape[:-1]))
    indices, updates = indices.reshape((count, depth)), b.store(updates).reshape((count, *x.shape[depth:]))
    chosen = [b.store(b.checked(indices.cut(1, axis, 1), x.shape[axis])) for axis in range(depth)]
    for i in range(count):
        is_hit = b.number(True, bool)
        for axis, positions in enumerate(chosen):
            is_hit &= equal(positions.cut(0, i, 1).reshape(()), b.positions(x.shape, axis))
        x = _updated(b, x, is_hit, updates.cut(0, i, 1), op)
    return x


@lowering("TensorScatter", family="kernel")
def tensor_scatter(
    b: Builder, cache: Tensor, update: Tensor, starts: Tensor | None = None, *, axis: int, circular: bool
) -> Tensor:
    room, tokens = cache.shape[axis], update.shape[axis]
    first = b.number(0) if starts is None else starts.cast(np.int64).along(0, cache.rank)
    if circular:
        first = apply("rem", apply("rem", first, room) + room, room)
    else:
        first = b.checked(first, room - tokens + 1, from_end=False)
    token = b.positions(cache.shape, axis) - b.store(first)
    token = where(token < 0, token + room, token)
    return where(token < tokens, b.take(update, {axis: clamp(token, 0, tokens - 1)}, cache.shape), cache)
