"""Lowers a region to one kernel that holds those of its bodies."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from clika_core._compiler.lowering.inlining import shape_of
from clika_core._ir import dims
from clika_core._ir.loops.builder import Builder
from clika_core._ir.loops.expressions import BOOL, INT64, Expr, accumulator, load, rewrite, walk
from clika_core._ir.loops.kernels import Loop, LoopKernel, Store
from clika_core._ir.loops.regions import Branch, Region, Repeat, Stack
from clika_core._ir.loops.tensor import Tensor
from clika_core._ir.loops.views import Buffer, View
from clika_core._ir.nodes import Value
from clika_core._ir.regions import Along, Body, Choice, Repetition

#: Lowers a body, from its builder, the tensors of its inputs, and the views to write values to.
LowerBody = Callable[[Body, Builder, Mapping[Value, Tensor], Sequence[tuple[Value, View]]], list[LoopKernel]]


class RegionLowering:
    """`b` is the builder around the region, and `inputs` are the node's."""

    def __init__(self, b: Builder, inputs: Sequence[Tensor], lower_body: LowerBody) -> None:
        self._b, self._inputs, self._lower_body = b, inputs, lower_body
        self._results = [value for value in b.node.outputs if value is not None]

    def lower(self, region: Choice | Repetition) -> list[Tensor]:
        return self._branch(region) if isinstance(region, Choice) else self._repeat(region)

    def _branch(self, region: Choice) -> list[Tensor]:
        views = [self._place(value) for value in self._results]
        then, otherwise = (
            self._kernels(body, self._inner(), {}, list(zip(body.outputs, views, strict=True)))
            for body in (region.then, region.otherwise)
        )
        condition = self._b.operand(self._inputs[0].reshape(()), plain=())
        self._add(Branch, views, condition=condition, then=then, otherwise=otherwise)
        return [self._b.read(view, view.shape) for view in views]

    def _repeat(self, region: Repetition) -> list[Tensor]:
        count, inner = len(region.carried), self._inner()
        counter, limit, condition = (View.new(dtype, ()) for dtype in (INT64, INT64, BOOL))
        carried = [self._place(value) for value in self._results[:count]]
        given = {value: inner.read(view, view.shape) for value, view in zip(region.carried, carried, strict=True)}
        given |= self._counted(region, inner.read(counter, ()))

        # A row that is also the next carried value is written once.
        outputs, row_count = region.body.outputs, len(region.stacked)
        following = [new_view(value) for value in outputs[:count]]
        places = dict(zip(outputs, following, strict=False))
        rows = [places.setdefault(value, new_view(value)) for value in outputs[count : count + row_count]]
        targets = [*dict.fromkeys(zip(outputs, following + rows, strict=False))]
        if region.may_exit:
            targets.append((outputs[-1], condition.through(condition.strides.reshape(shape_of(outputs[-1])))))
        body = self._kernels(region.body, inner, given, targets)

        updates = []
        for current, following_view in zip(carried, following, strict=True):
            if _overwrite(body, current.buffer, following_view.buffer):
                rows = [current if row == following_view else row for row in rows]
            else:
                updates.append(Loop(shape=current.shape, stores=(Store(current, load(following_view)),)))

        stacks = [*map(self._stack, self._results[count:], region.stacked)]
        self._add(
            Repeat,
            [*carried, *stacks],
            setup=self._setup(region, [counter, limit, condition, *carried]),
            counter=counter,
            limit=limit,
            condition=condition,
            body=body,
            stacks=[Stack(row.buffer, stack.buffer) for row, stack in zip(rows, stacks, strict=True)],
            updates=updates,
            room=dims.static(stacks[0].shape[0]) if stacks and region.trips is None else None,
        )
        finals = [self._b.read(view, view.shape) for view in carried]
        return finals + [self._laid_out(stack, along) for stack, along in zip(stacks, region.stacked, strict=True)]

    def _counted(self, region: Repetition, counter: Tensor) -> dict[Value, Tensor]:
        """The body's inputs that follow from the counter."""
        inner, given = counter.builder, {}
        if region.counter is not None:
            given[region.counter] = counter.reshape(shape_of(region.counter))
        for row, (position, along) in region.scanned.items():
            x, axis = self._captured(position, inner), along.axis
            at = inner.number(x.shape[axis] - 1) - counter if along.backwards else counter
            taken = inner.take(x, {axis: at}, (*x.shape[:axis], 1, *x.shape[axis + 1 :]))
            given[row] = taken.reshape(shape_of(row)).cast(row.dtype)
        return given

    def _setup(self, region: Repetition, views: Sequence[View]) -> list[LoopKernel]:
        """Writes the counter, the limit, the condition, and the first carried values."""
        b, setup = self._b, self._inner()
        limit = b.number(np.iinfo(INT64).max) if region.limit is None else self._inputs[region.limit]
        firsts = [
            b.number(0),
            limit if region.trips is None else b.number(region.trips),
            b.number(True, BOOL) if region.condition is None else self._inputs[region.condition],
            *(self._inputs[position] for position in region.carried.values()),
        ]
        firsts = [x if x.expr.op in ("const", "index") else b.store(x) for x in firsts]
        firsts = [Tensor(setup, x.shape, x.expr) for x in firsts]
        setup.write(views[:3], [x.reshape(()) for x in firsts[:3]])
        for view, x in zip(views[3:], firsts[3:], strict=True):
            setup.write([view], [x.cast(view.dtype)])
        return self._own(setup.kernels)

    def _kernels(
        self, body: Body, inner: Builder, given: Mapping[Value, Tensor], targets: Sequence[tuple[Value, View]]
    ) -> list[LoopKernel]:
        captured = {value: self._captured(at, inner).cast(value.dtype) for value, at in body.captured.items()}
        return self._own(self._lower_body(body, inner, {**given, **captured}, targets))

    def _captured(self, position: int, inner: Builder) -> Tensor:
        """An input, ready to be read on every trip: computed, and laid out so that no step needs to copy it."""
        x = self._inputs[position]
        is_weight = x.expr.view is not None and x.expr.view.buffer.constant is not None
        contiguous = -1 if x.rank and not is_weight else None
        return inner.read(self._b.operand(x, plain=range(x.rank), contiguous=contiguous), x.shape)

    def _place(self, result: Value) -> View:
        return self._b.outputs.get(result) or new_view(result)

    def _stack(self, result: Value, along: Along) -> View:
        """The rows in the order of the trips."""
        if along == Along():
            return self._place(result)
        shape = list(shape_of(result))
        return View.new(np.dtype(result.dtype), [shape.pop(along.axis), *shape])

    def _laid_out(self, stack: View, along: Along) -> Tensor:
        x, length = self._b.read(stack, stack.shape), stack.shape[0]
        return (x.cut(0, length - 1, length, -1) if along.backwards else x).move_axis(0, along.axis)

    def _inner(self) -> Builder:
        inner = Builder(self._b.matrix_type)
        inner.node, inner.outputs = self._b.node, {}
        return inner

    def _own(self, kernels: list[LoopKernel]) -> list[LoopKernel]:
        """The copies that the region itself needs belong to no node inside it."""
        for kernel in kernels:
            kernel.nodes = tuple(node for node in kernel.nodes if node is not self._b.node)
        return kernels

    def _add(self, kind: Callable[..., Region], results: Sequence[View], **fields: object) -> None:
        stores = tuple(Store(view, accumulator(view.dtype)) for view in results)
        self._b.kernels.append(kind(shape=(), stores=stores, nodes=(self._b.node,), **fields))


def new_view(value: Value) -> View:
    assert value.dtype is not None
    return View.new(value.dtype, shape_of(value))


def _overwrite(body: Sequence[LoopKernel], current: Buffer, following: Buffer) -> bool:
    """Have the body write a carried value's successor in its place, if nothing needs the old one by then."""
    users = [kernel for kernel in body if following in kernel.buffers()]
    if not users or not all(type(kernel) is Loop for kernel in users):
        return False
    first, *later = body[body.index(users[0]) :]
    assert isinstance(first, Loop)
    if any(view.buffer is current for kernel in later for view in kernel.reads()):
        return False
    # The first writer may read the very element that it replaces.
    loads = (part for part in walk(first.expressions()) if part.op == "load" and part.payload.buffer is current)
    written = [store.target.strides for store in first.stores if store.target.buffer is following]
    if any(first.reduced or part.args or [part.payload.strides] != written for part in loads):
        return False

    def redirected(view: View) -> View:
        return View(current, view.strides) if view.buffer is following else view

    def reloaded(part: Expr) -> Expr:
        return load(redirected(part.payload), *part.args) if part.op == "load" else part

    for kernel in users:
        kernel.stores = tuple(Store(redirected(s.target), rewrite(s.value, reloaded)) for s in kernel.stores)
    return True
