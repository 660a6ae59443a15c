"""Padding: as a gather that fuses with its users, or in memory where that gather would be slow."""

from collections.abc import Sequence

import attrs

from clika_core._ir import dims
from clika_core._ir.assumptions import Undecided
from clika_core._ir.dims import Dim, product
from clika_core._ir.loops.builder import Builder
from clika_core._ir.loops.tensor import Tensor, clamp, where
from clika_core._ir.loops.views import View
from clika_core._plugins.operators import Operator
from clika_core.ops._context import Context, Fact, Inferred, axes_of, check, common_type, result
from clika_core.ops._upgrading import Rewrite

# From this many elements on, kernels of their own for the borders cost less than gathering every element.
FRAMED_ELEMENTS = 1 << 13


def upgrade_pad(rewrite: Rewrite) -> None:
    rewrite.move_to_input("paddings" if rewrite.opset < 2 else "pads", 1)
    if value := rewrite.attributes.pop("value", 0.0):
        rewrite.set_input(2, rewrite.like_data(value))


def infer_pad(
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


def padded(
    b: Builder, x: Tensor, before: Sequence[Dim], shape: Sequence[Dim], fill: Tensor, mode: str = "constant"
) -> Tensor:
    """`x` placed at `before` inside `shape`."""
    sources, inside = {}, b.number(True, bool)
    for axis, (start, size) in enumerate(zip(before, x.shape, strict=True)):
        if dims.at_most(start, 0) and dims.at_most(shape[axis] - start, size):
            x = x.cut(axis, -start, shape[axis])
            continue
        at = b.positions(shape, axis, -start)
        if mode == "reflect":
            sources[axis] = b.number(size - 1) - abs(abs(at) - (size - 1))
        elif mode == "wrap":
            sources[axis] = where(at < 0, at + size, where(at < size, at, at - size))
        else:
            sources[axis] = clamp(at, 0, size - 1)
            inside = inside & (at >= 0) & (at < size)
    if not sources:
        return x
    taken = b.take(x, sources, shape)
    return where(inside, taken, fill) if mode == "constant" else taken


def framed(
    b: Builder, x: Tensor, before: Sequence[Dim], shape: Sequence[Dim], fill: Tensor, mode: str = "constant"
) -> Tensor:
    """What `padded` gives, in memory: `x` is written into the middle, and then each border from there."""
    after = [full - size - start for full, size, start in zip(shape, x.shape, before, strict=True)]
    if not all(dims.at_most(0, amount) for amount in (*before, *after)):
        return b.store(padded(b, x, before, shape, fill, mode))
    middle = whole = View.new(x.dtype, shape, b.natural_order(x))
    for axis, start in enumerate(before):
        middle = middle.through(middle.strides.cut(axis, start, x.shape[axis]))
    b.write([middle], [attrs.evolve(x, nodes=(*x.nodes, b.node))])
    values = (
        fill.broadcast(shape) if mode == "constant" else padded(b, b.read(middle, x.shape), before, shape, fill, mode)
    )
    rest = whole
    for axis, (start, size, end) in enumerate(zip(before, x.shape, after, strict=True)):
        for first, count in ((0, start), (start + size, end)):
            if count != 0:
                b.write([rest.through(rest.strides.cut(axis, first, count))], [values.cut(axis, first, count)])
        rest, values = rest.through(rest.strides.cut(axis, start, size)), values.cut(axis, start, size)
    return b.read(whole, shape)


def lower_pad(b: Builder, x: Tensor, *others: Tensor | None, before: Sequence[Dim], mode: str) -> Tensor:
    fill = others[1].reshape(()) if others[1:] and others[1] is not None else b.number(0, x.dtype)
    fastest = next((axis for axis in reversed(b.natural_order(x)) if x.shape[axis] != 1), None)
    splits_vectors = fastest is not None and x.shape[fastest] != b.shape[fastest]
    is_large = dims.nominal(dims.product(x.shape)) >= FRAMED_ELEMENTS
    return (framed if splits_vectors and is_large else padded)(b, x, before, b.shape, fill, mode)


OPERATORS = [Operator("Pad", upgrades={11: upgrade_pad}, shape=infer_pad, lower=lower_pad, fuses_as="view")]
