"""Operators that rearrange, split and join tensors."""

import functools
from collections.abc import Sequence

from clika_core._element_types import TYPE_CODES
from clika_core._ir import dims
from clika_core._ir.assumptions import Undecided
from clika_core._ir.dims import Dim, Shape, Sym, product
from clika_core._ir.loops.builder import Builder
from clika_core._ir.loops.tensor import Tensor, equal, where
from clika_core._ir.nodes import Node
from clika_core._plugins.operators import Operator
from clika_core.ops._context import Context, Fact, Inferred, axes_of, axis_of, check, common_type, result
from clika_core.ops._elementwise import infer_unary
from clika_core.ops._upgrading import Rewrite, axes_to_input, ints


def lower_reshape(b: Builder, x: Tensor, *_: Tensor | None) -> Tensor:
    return x.reshape(b.shape)


def upgrade_reshape(rewrite: Rewrite) -> None:
    rewrite.move_to_input("shape", 1)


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


def infer_reshape(c: Context, x: Fact, shape: Fact, *, allowzero: int = 0) -> Inferred:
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


def infer_flatten(c: Context, x: Fact, *, axis: int = 1) -> Inferred:
    check(-x.rank <= axis <= x.rank, f"axis {axis} is out of range for rank {x.rank}")
    return result(x.dtype, (product(x.shape[:axis]), product(x.shape[axis:])))


def infer_squeeze(c: Context, x: Fact, axes: Fact | None = None) -> Inferred:
    if axes is None:
        return result(x.dtype, [dim for dim in x.shape if not c.equal(dim, 1, usually=False)])
    removed = sorted({axis_of(axis, x.rank) for axis in c.integers(axes)})
    if not removed:
        raise Undecided
    for axis in removed:
        c.require_equal(x.shape[axis], 1, "a squeezed size and 1")
    return result(x.dtype, [dim for axis, dim in enumerate(x.shape) if axis not in removed])


def infer_unsqueeze(c: Context, x: Fact, axes: Fact) -> Inferred:
    added = c.integers(axes)
    rank, kept = x.rank + len(added), iter(x.shape)
    positions = axes_of(added, rank)
    return result(x.dtype, [1 if axis in positions else next(kept) for axis in range(rank)])


def infer_transpose(c: Context, x: Fact, *, perm: tuple[int, ...] | None = None) -> Inferred:
    order = tuple(reversed(range(x.rank))) if perm is None else perm
    check(sorted(order) == list(range(x.rank)), f"perm {list(order)} is no permutation of {x.rank} axes")
    return result(x.dtype, [x.shape[axis] for axis in order], perm=order)


def lower_transpose(b: Builder, x: Tensor, *, perm: Sequence[int]) -> Tensor:
    return x.transpose(perm)


def infer_expand(c: Context, x: Fact, shape: Fact) -> Inferred:
    return result(x.dtype, c.broadcast(x.shape, [c.size(dim, "a size") for dim in c.elements(shape)]))


def lower_expand(b: Builder, x: Tensor, _: Tensor) -> Tensor:
    return x.broadcast(b.shape)


def upgrade_tile(rewrite: Rewrite) -> None:
    """One count and its axis become a count for every axis."""
    tiles = rewrite.compute("Reshape", rewrite.compute("Cast", rewrite.input(1), to=TYPE_CODES["INT64"]), ints(1))
    rank = rewrite.compute("Size", rewrite.compute("Shape", rewrite.input(0)))
    counts = rewrite.compute("OneHot", rewrite.input(2), rank, rewrite.compute("Concat", ints(1), tiles, axis=0))
    rewrite.node.inputs[1:] = [rewrite.compute("Reshape", counts, ints(-1))]


def infer_tile(c: Context, x: Fact, repeats: Fact) -> Inferred:
    counts = [c.size(count, "a repeat count") for count in c.elements(repeats)]
    check(len(counts) == x.rank, f"expected {x.rank} repeat counts, found {len(counts)}")
    return result(x.dtype, [count * dim for count, dim in zip(counts, x.shape, strict=True)], repeats=tuple(counts))


def lower_tile(b: Builder, x: Tensor, _: Tensor, *, repeats: Sequence[Dim]) -> Tensor:
    return x.repeat(repeats, each=False)


def upgrade_concat(rewrite: Rewrite) -> None:
    rewrite.attributes.setdefault("axis", 1)


def _counted_parts(c: Context, shapes: Sequence[Shape], axis: int) -> Sequence[Shape]:
    """The parts whose other sizes must agree. One with nothing along the axis, such as a dummy cache, may differ."""
    other_axes = [i for i in range(len(shapes[0])) if i != axis]
    if all(c.try_equal(shape[i], shapes[0][i]) for shape in shapes for i in other_axes):
        return shapes
    counted = []
    for shape in shapes:
        if not c.equal(shape[axis], 0, usually=False):
            counted.append(shape)
        elif c.resolve(shape[axis]) != 0:  # The lowering can leave out only a part that it sees to be empty.
            raise Undecided
    return counted or shapes[:1]


def _joined_size(c: Context, shapes: Sequence[Shape], axis: int, other_axis: int) -> Dim:
    """A size of Concat's result that holds in every run, whichever parts are empty."""
    certain = [shape for shape in shapes if dims.at_most(1, shape[axis])]
    if certain:
        sizes = (shape[other_axis] for shape in certain)
        return functools.reduce(lambda a, b: c.require_equal(a, b, f"the sizes of axis {other_axis}"), sizes)
    # If all the parts are empty, the result is the first.
    possible = {shape[other_axis] for shape in shapes if shape[axis] != 0} | {shapes[0][other_axis]}
    return possible.pop() if len(possible) == 1 else c.unknown()


def infer_concat(c: Context, first: Fact, *others: Fact, axis: int) -> Inferred:
    axis, dtype = axis_of(axis, first.rank), common_type(first, *others)
    for x in others:
        check(x.rank == first.rank, f"the inputs must have one rank, found {first.rank} and {x.rank}")
    shapes = [x.shape for x in (first, *others)]
    if c.sound:
        total = sum(shape[axis] for shape in shapes)
        sizes = [total if i == axis else _joined_size(c, shapes, axis, i) for i in range(first.rank)]
        return result(dtype, sizes, axis=axis)
    joined, *rest = map(list, _counted_parts(c, shapes, axis))
    for shape in rest:
        for i, dim in enumerate(shape):
            joined[i] = joined[i] + dim if i == axis else c.require_equal(joined[i], dim, f"the sizes of axis {i}")
    return result(dtype, joined, axis=axis)


def lower_concat_by_selection(b: Builder, *parts: Tensor, axis: int) -> Tensor:
    """Equal parts along the last axis, without a copy. Any other Concat has its parts written to one buffer."""
    spread = [x.reshape((*x.shape[:-1], 1, x.shape[-1])) for x in parts]
    which = b.positions((len(parts), 1), 0)
    joined = spread[-1]
    for position, x in enumerate(spread[:-1]):
        joined = where(equal(which, position), x, joined)
    return joined.reshape(b.shape)


def upgrade_split(rewrite: Rewrite) -> None:
    if rewrite.node.input(1) is not None:  # opset 1 takes the lengths in the type of the data
        rewrite.set_input(1, rewrite.compute("Cast", rewrite.input(1), to=TYPE_CODES["INT64"]))
    if lengths := rewrite.attributes.pop("split", None):
        rewrite.set_input(1, ints(*lengths))


def infer_split(c: Context, x: Fact, sizes: Fact | None = None, *, axis: int = 0, num_outputs: int) -> Inferred:
    axis = axis_of(axis, x.rank)
    total = x.shape[axis]
    if parts := [] if sizes is None else [c.size(size, "a part's size") for size in c.elements(sizes)]:
        check(len(parts) == num_outputs, f"expected {num_outputs} sizes, found {len(parts)}")
        c.require_equal(sum(parts), total, "the sum of the parts and the axis")
    else:
        each = dims.ceildiv(total, num_outputs)
        parts = [each] * (num_outputs - 1) + [total - each * (num_outputs - 1)]
        if not c.try_at_most(0, parts[-1]):
            raise Undecided
    return Inferred([(x.dtype, (*x.shape[:axis], part, *x.shape[axis + 1 :])) for part in parts], {"axis": axis})


def _omits_a_part(node: Node) -> str | None:
    return None if all(node.outputs) else "an output is omitted"


def lower_split(b: Builder, x: Tensor, *_: Tensor, axis: int) -> list[Tensor]:
    parts: list[Tensor] = []
    for value in b.node.outputs:
        assert value is not None and value.shape is not None
        parts.append(x.cut(axis, sum(part.shape[axis] for part in parts), value.shape[axis]))
    return parts


def _image(x: Fact, blocksize: int, mode: str) -> dims.Shape:
    check(x.rank == 4, f"the input must have rank 4, found rank {x.rank}")
    check(blocksize > 0 and mode in ("DCR", "CRD"), f"invalid blocksize {blocksize} or mode {mode!r}")
    return x.shape


def infer_depth_to_space(c: Context, x: Fact, *, blocksize: int, mode: str = "DCR") -> Inferred:
    batch, channels, height, width = _image(x, blocksize, mode)
    depth = channels // blocksize**2
    c.require_equal(depth * blocksize**2, channels, "a whole number of blocks and the channels")
    return result(x.dtype, (batch, depth, height * blocksize, width * blocksize), block=blocksize, mode=mode)


def lower_depth_to_space(b: Builder, x: Tensor, *, block: int, mode: str) -> Tensor:
    (batch, _, height, width), depth = x.shape, b.shape[1]
    if mode == "DCR":
        return x.reshape((batch, block, block, depth, height, width)).transpose((0, 3, 4, 1, 5, 2)).reshape(b.shape)
    return x.reshape((batch, depth, block, block, height, width)).transpose((0, 1, 4, 2, 5, 3)).reshape(b.shape)


def infer_space_to_depth(c: Context, x: Fact, *, blocksize: int, mode: str = "DCR") -> Inferred:
    batch, channels, *sides = _image(x, blocksize, mode)
    for side in sides:
        c.require_equal(side // blocksize * blocksize, side, "a whole number of blocks and the side")
    shape = (batch, channels * blocksize**2, *(side // blocksize for side in sides))
    return result(x.dtype, shape, block=blocksize, mode=mode)


def lower_space_to_depth(b: Builder, x: Tensor, *, block: int, mode: str) -> Tensor:
    blocks = x.reshape((*x.shape[:2], b.shape[2], block, b.shape[3], block))
    return blocks.transpose((0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)).reshape(b.shape)


OPERATORS = [
    Operator("Identity", shape=infer_unary, lower=lower_reshape, fuses_as="view"),
    Operator("Reshape", upgrades={5: upgrade_reshape}, shape=infer_reshape, lower=lower_reshape, fuses_as="view"),
    Operator("Flatten", shape=infer_flatten, lower=lower_reshape, fuses_as="view"),
    Operator("Squeeze", upgrades={13: axes_to_input}, shape=infer_squeeze, lower=lower_reshape, fuses_as="view"),
    Operator("Unsqueeze", upgrades={13: axes_to_input}, shape=infer_unsqueeze, lower=lower_reshape, fuses_as="view"),
    Operator("Transpose", shape=infer_transpose, lower=lower_transpose, fuses_as="view"),
    Operator("Expand", shape=infer_expand, lower=lower_expand, fuses_as="view"),
    Operator("Tile", upgrades={6: upgrade_tile}, shape=infer_tile, lower=lower_tile, fuses_as="view"),
    Operator(
        "Concat", upgrades={4: upgrade_concat}, shape=infer_concat, lower=lower_concat_by_selection, fuses_as="view"
    ),
    Operator(
        "Split",
        upgrades={13: upgrade_split},
        shape=infer_split,
        lower=lower_split,
        declines=_omits_a_part,
        fuses_as="view",
    ),
    Operator("DepthToSpace", shape=infer_depth_to_space, lower=lower_depth_to_space, fuses_as="view"),
    Operator("SpaceToDepth", shape=infer_space_to_depth, lower=lower_space_to_depth, fuses_as="view"),
]
