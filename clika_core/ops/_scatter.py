"""Scatters. Small ones are lowered to selections, for backends with no kernel of their own."""

from clika_core._ir import dims
from clika_core._ir.assumptions import Undecided
from clika_core._ir.dims import Dim
from clika_core._ir.loops.builder import Builder
from clika_core._ir.loops.tensor import Tensor, apply, equal, where
from clika_core._ir.nodes import Node
from clika_core._plugins.operators import Operator
from clika_core.ops._context import Context, Fact, Inferred, axis_of, check, common_type, result
from clika_core.ops._declining import input_shape, unless_few, unless_number
from clika_core.ops._upgrading import EVERY_VERSION, Rewrite

_COMBINATIONS = {"none": None, "add": "add", "mul": "mul", "max": "max", "min": "min"}
MAX_UPDATES = 16


def upgrade_empty_reduction(rewrite: Rewrite) -> None:
    """ONNX Runtime takes an empty name for "none"."""
    if isinstance(name := rewrite.attributes.get("reduction"), str) and not name:
        rewrite.take("reduction")


def _scattered(c: Context, x: Fact, indices: Fact, updates: Fact, axes: range, reduction: str, **more: int) -> Inferred:
    check(indices.dtype.kind == "i", f"the indices must be int32 or int64, found {indices.dtype}")
    # Generated code writes position 0 in place of a bad index, so there must be one.
    if reduction not in _COMBINATIONS or not axes or not all(c.try_at_most(1, x.shape[axis]) for axis in axes):
        raise Undecided
    return result(common_type(x, updates), x.shape, op=_COMBINATIONS[reduction], **more)


def infer_scatter_elements(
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


def _unless_static(count: Dim) -> str | None:
    return unless_few(count, MAX_UPDATES) if isinstance(count, int) else "the count of updates varies"


def _many_elements(node: Node) -> str | None:
    axis, data, indices = node.attributes["axis"], input_shape(node, 0), input_shape(node, 1)
    if any(data[other] != indices[other] for other in range(len(data)) if other != axis):
        return "the indices do not span the data"
    return unless_number(node) or _unless_static(indices[axis])


def _updated(b: Builder, x: Tensor, is_hit: Tensor, update: Tensor, op: str | None) -> Tensor:
    return b.shallow(where(is_hit, apply(op, x, update) if op else update, x))


def lower_scatter_elements(
    b: Builder, x: Tensor, indices: Tensor, updates: Tensor, *, axis: int, op: str | None
) -> Tensor:
    indices, updates = b.store(b.checked(indices, x.shape[axis])), b.store(updates)
    for i in range(dims.nominal(indices.shape[axis])):
        x = _updated(b, x, equal(indices.cut(axis, i, 1), b.positions(x.shape, axis)), updates.cut(axis, i, 1), op)
    return x


def infer_scatter_nd(c: Context, x: Fact, indices: Fact, updates: Fact, *, reduction: str = "none") -> Inferred:
    if c.sound:
        return result(x.dtype, x.shape)
    check(indices.rank > 0, "the indices must have rank 1 or more")
    depth = c.fix(indices.shape[-1])
    check(depth <= x.rank, f"an index of {depth} parts does not fit data of rank {x.rank}")
    c.require_shape(updates, (*indices.shape[:-1], *x.shape[depth:]))
    return _scattered(c, x, indices, updates, range(depth), reduction, depth=depth)


def _many_slices(node: Node) -> str | None:
    return unless_number(node) or _unless_static(dims.product(input_shape(node, 1)[:-1]))


def lower_scatter_nd(b: Builder, x: Tensor, indices: Tensor, updates: Tensor, *, depth: int, op: str | None) -> Tensor:
    count = dims.nominal(dims.product(indices.shape[:-1]))
    indices, updates = indices.reshape((count, depth)), b.store(updates).reshape((count, *x.shape[depth:]))
    chosen = [b.store(b.checked(indices.cut(1, axis, 1), x.shape[axis])) for axis in range(depth)]
    for i in range(count):
        is_hit = b.number(True, bool)
        for axis, positions in enumerate(chosen):
            is_hit &= equal(positions.cut(0, i, 1).reshape(()), b.positions(x.shape, axis))
        x = _updated(b, x, is_hit, updates.cut(0, i, 1), op)
    return x


def upgrade_scatter(rewrite: Rewrite) -> None:
    rewrite.node.op_type = "ScatterElements"


OPERATORS = [
    Operator(
        "ScatterElements",
        upgrades={EVERY_VERSION: upgrade_empty_reduction},
        shape=infer_scatter_elements,
        lower=lower_scatter_elements,
        declines=_many_elements,
        fuses_as="kernel",
    ),
    Operator(
        "ScatterND",
        upgrades={EVERY_VERSION: upgrade_empty_reduction},
        shape=infer_scatter_nd,
        lower=lower_scatter_nd,
        declines=_many_slices,
        fuses_as="kernel",
    ),
    Operator("Scatter", upgrades={EVERY_VERSION: upgrade_scatter}),
]
