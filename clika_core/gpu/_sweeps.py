"""Scatters and running totals: their kernels, in which one thread walks some axes in order, and their lowerings."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar

import attrs

from clika_core.gpu._lowerings import lowering
from clika_core.gpu._scalars import c_type, identity, operation
from clika_core.gpu._source import Point, Source, each_point
from clika_core.gpu._steps import Launch
from clika_core.gpu._target import Target
from clika_core.loops import Builder, Expr, LoopKernel, Store, Strides, Tensor, View, dims
from clika_core.ops._declining import unless_number


@attrs.define(eq=False, kw_only=True)
class Sweep(LoopKernel):
    """It has one store, and one thread walks the `ordered` axes."""

    takes_epilogue: ClassVar[bool] = False
    ordered: tuple[int, ...]


@attrs.define(eq=False, kw_only=True)
class Scatter(Sweep):
    """Its store lands `offset` elements past its target. With an `op`, it is combined with what is there."""

    offset: Expr
    op: str | None

    def operands(self) -> list[View]:
        return [self.stores[0].target]

    def expressions(self) -> list[Expr]:
        return [self.offset, *super().expressions()]


@attrs.define(eq=False, kw_only=True)
class Scan(Sweep):
    """Stores the running total of its store's value. If `exclusive`, each element's own term is left out."""

    op: str
    exclusive: bool


@lowering("ScatterElements", declines=unless_number)
def scatter_elements(b: Builder, x: Tensor, indices: Tensor, updates: Tensor, *, axis: int, op: str | None) -> Tensor:
    return _scatter(b, x, {axis: b.checked(b.store(indices), x.shape[axis])}, updates, op)


@lowering("ScatterND", declines=unless_number)
def scatter_nd(b: Builder, x: Tensor, indices: Tensor, updates: Tensor, *, depth: int, op: str | None) -> Tensor:
    picks = (dims.product(indices.shape[:-1]), *[1] * (x.rank - 1))
    parts = {axis: b.store(indices).cut(-1, axis, 1).reshape(picks) for axis in range(depth)}
    chosen = {axis: b.checked(part, x.shape[axis]) for axis, part in parts.items()}
    return _scatter(b, x, chosen, updates.reshape((*picks[:depth], *x.shape[depth:])), op)


def _scatter(b: Builder, x: Tensor, chosen: Mapping[int, Tensor], updates: Tensor, op: str | None) -> Tensor:
    result = View.new(x.dtype, x.shape)
    b.write([result], [x])
    shape, strides = updates.shape, result.strides.plain()
    offsets = [index * b.number(strides[axis]) for axis, index in chosen.items()]
    target = result.through(Strides.of(shape, [0 if axis in chosen else s for axis, s in enumerate(strides)]))
    # Updates that are combined may name one place twice, so one thread applies all that could meet.
    ordered = tuple(chosen) if op else ()
    store, offset = Store(target, b.store(updates).expr), sum(offsets[1:], offsets[0]).broadcast(shape)
    b.kernels.append(Scatter(shape=shape, stores=(store,), ordered=ordered, offset=offset.expr, op=op, nodes=(b.node,)))
    return b.read(result, x.shape)


@lowering("CumSum", "CumProd", declines=unless_number)
def running_total(b: Builder, x: Tensor, _: Tensor, *, axis: int, exclusive: bool, reverse: bool) -> Tensor:
    def turned(tensor: Tensor) -> Tensor:
        return tensor.cut(axis, x.shape[axis] - 1, x.shape[axis], -1) if reverse else tensor

    result = b.read(View.new(x.dtype, x.shape), x.shape)
    store, op = (
        Store(turned(result).expr.payload, turned(b.store(x)).expr),
        "add" if b.node.op_type == "CumSum" else "mul",
    )
    b.kernels.append(Scan(shape=x.shape, stores=(store,), ordered=(axis,), op=op, exclusive=exclusive, nodes=(b.node,)))
    return result


def generate_scatter(kernel: Scatter, target: Target) -> Launch:
    s, (store,) = Source(target, "scatter"), kernel.stores
    with _each_start(s, kernel) as start, _in_order(s, kernel, start) as at:
        point = Point(s, at)
        value = point.value(store.value)
        place = s.element(store.target, at, written=True, extra=point.value(kernel.offset))
        s.line(f"{place} = {operation(kernel.op, store.value.dtype, [place, value]) if kernel.op else value};")
    return s.finish()


def generate_scan(kernel: Scan, target: Target) -> Launch:
    s, (store,) = Source(target, "scan"), kernel.stores
    dtype = store.value.dtype
    with _each_start(s, kernel) as start:
        total = s.let(identity(kernel.op, dtype), c_type(dtype))
        with _in_order(s, kernel, start) as at:
            before = s.let(total, c_type(dtype))
            s.line(f"{total} = {operation(kernel.op, dtype, [total, Point(s, at).value(store.value)])};")
            s.line(f"{s.element(store.target, at, written=True)} = {before if kernel.exclusive else total};")
    return s.finish()


def _each_start(s: Source, kernel: Sweep) -> contextlib.AbstractContextManager[list[str]]:
    return each_point(s, [1 if axis in kernel.ordered else extent for axis, extent in enumerate(kernel.shape)])


@contextlib.contextmanager
def _in_order(s: Source, kernel: Sweep, start: Sequence[str]) -> Iterator[list[str]]:
    with contextlib.ExitStack() as loops:
        walked = {axis: loops.enter_context(s.loop(s.size(kernel.shape[axis]))) for axis in kernel.ordered}
        yield [walked.get(axis, coordinate) for axis, coordinate in enumerate(start)]
