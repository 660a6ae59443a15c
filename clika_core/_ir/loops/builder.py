"""Collects the kernels of a partition while its nodes are lowered."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from clika_core._ir import dims
from clika_core._ir.dims import Dim, Shape, Sym
from clika_core._ir.loops.expressions import INT64, Expr, accumulator, const, expr, load, rewrite, walk
from clika_core._ir.loops.kernels import Loop, LoopKernel, Store
from clika_core._ir.loops.tensor import Tensor, combine
from clika_core._ir.loops.views import Buffer, Strides, View
from clika_core._ir.nodes import Node, Value
from clika_core._types import Array

# Past these, an expression is stored: they bound recursion, register pressure and the size of one kernel.
MAX_DEPTH = 60
MAX_OPERATIONS = 300
MAX_INSPECTED = 1 << 16
# A gather reads through an expression of up to this many operations, instead of having it stored.
MAX_GATHERED_OPERATIONS = 16


class Builder:
    """What a lowering makes tensors with, and stores them through. It collects the `kernels` of one partition.

    `node` is the node being lowered, and `shape` is the shape that the rule gave to that node's first output. The
    `Lowerer` makes the builder and passes it to each lowering.
    """

    node: Node
    #: Where the partition's outputs lie.
    outputs: Mapping[Value, View]

    def __init__(self, matrix_type: np.dtype | None = None) -> None:
        self.matrix_type = matrix_type
        #: Set while the lowering of an operator that is not built in runs.
        self.checks_misuse = False
        #: Whether the backend's `Attention` takes a sink.
        self.fuses_sinks = False
        self.kernels: list[LoopKernel] = []
        self._copies: dict[tuple[Expr, object, tuple[int, ...]], View] = {}
        self._ages: dict[object, int] = {}
        #: The inputs that kernels append to, for a state.
        self.cache_buffers: set[Buffer] = set()
        #: By the node that extends it and its view, each such cache's whole room, and the type that it rounds to.
        self._caches: dict[tuple[Node, View | None], tuple[View, np.dtype]] = {}

    @property
    def output(self) -> Value:
        """The node's first output that is not omitted."""
        return next(value for value in self.node.outputs if value is not None)

    @property
    def shape(self) -> Shape:
        """Of the node's first output."""
        assert self.output.shape is not None
        return self.output.shape

    def number(self, value: Sym | float, dtype: Any = INT64) -> Tensor:
        """A number, or a size that is known only in a run, as a tensor of rank 0."""
        if isinstance(value, Sym):
            return self.index((), (), value).cast(dtype)
        return Tensor(self, (), const(value, np.dtype(dtype)))

    def index(self, shape: Sequence[Dim], strides: Sequence[Dim], offset: Dim = 0) -> Tensor:
        """An int64 tensor that is an affine function of its coordinates."""
        return Tensor(self, tuple(shape), expr("index", INT64, payload=Strides.of(shape, strides, offset)))

    def positions(self, shape: Sequence[Dim], axis: int, start: Dim = 0, step: Dim = 1) -> Tensor:
        """`start + step * i` along one axis of `shape`, with size 1 on the others."""
        return self.index([shape[axis]], [step], start).along(axis, len(shape))

    def constant(self, array: Array) -> Tensor:
        """An array as a weight. An array that repeats one number, as zero points often do, needs no memory."""
        first = array.flat[:1]
        if 0 < array.size <= MAX_INSPECTED and array.tobytes() == first.tobytes() * array.size:
            return Tensor(self, array.shape, const(first[0], array.dtype))
        return self.read(View.of(array), array.shape)

    def read(self, view: View, shape: Sequence[Dim]) -> Tensor:
        """The elements of a view that some kernel writes, or of a weight."""
        return Tensor(self, tuple(shape), load(view))

    def store(self, x: Tensor) -> Tensor:
        """`x` in memory, laid out like what it is computed from."""
        return x if x.expr.view and not x.reduced else self.copy(x, self.natural_order(x))

    def shallow(self, x: Tensor) -> Tensor:
        """Stored, if its expression has grown too large to build on."""
        return self.store(x) if x.expr.depth > MAX_DEPTH or len(walk([x.expr])) > MAX_OPERATIONS else x

    def for_reduction(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        """Ready for several passes over `axes`: with other reductions stored, and with gathers along those axes."""
        along = {axis for axis in axes if x.shape[axis] != 1}
        if x.reduced:
            return x if {axis for axis, _ in x.reduced} == along else self.store(x)

        def gathered_once(part: Expr) -> Expr:
            offsets = walk(part.args) if part.op == "load" else ()
            if not any(leaf.strides and any(map(leaf.strides.varies, along)) for leaf in offsets):
                return part
            return self.copy(Tensor(self, x.shape, part), self.natural_order(x)).expr

        return attrs.evolve(x, expr=rewrite(x.expr, gathered_once))

    def copy(self, x: Tensor, order: Iterable[int]) -> Tensor:
        """`x` in a dense buffer whose axes run from slowest to fastest in `order`."""
        key = x.expr, (x.shape, x.reduced), tuple(order)
        if key not in self._copies:
            self._copies[key] = View.new(x.dtype, x.shape, key[2])
            self.write([self._copies[key]], [x])
        return self.read(self._copies[key], x.shape)

    def store_together(self, *tensors: Tensor) -> list[Tensor]:
        """Store tensors of one shape, and with the same reductions, in a single pass."""
        views = [View.new(x.dtype, x.shape) for x in tensors]
        self.write(views, tensors)
        return [self.read(view, x.shape) for view, x in zip(views, tensors, strict=True)]

    def write(self, targets: Sequence[View], tensors: Sequence[Tensor]) -> None:
        """Add a loop that stores each tensor in its target. The tensors have one shape and the same reductions."""
        first = tensors[0]
        stores = (
            Store(t.through(t.strides.broadcast(first.domain)), x.expr) for t, x in zip(targets, tensors, strict=True)
        )
        reduced, collapsed = tuple(axis for axis, _ in first.reduced), first.shape != first.domain
        loop = Loop(shape=first.domain, stores=tuple(stores), reduced=reduced, collapsed=collapsed)
        self._add(loop, [node for x in tensors for node in x.nodes] or [self.node])

    def growing(self, room: Tensor, axis: int, length: Dim, dtype: np.dtype) -> Tensor:
        """The first `length` positions of `room`, which `concatenate` then extends in place, rounding to `dtype`."""
        past = room.cut(axis, 0, length)
        self.cache_buffers.add(room.expr.payload.buffer)
        self._caches[self.node, past.expr.view] = room.expr.payload, dtype
        return past

    def grows_in_place(self, x: Tensor | None) -> bool:
        """Whether `x` came from `growing`, for this node. Any other node that extends the same past makes a copy."""
        return x is not None and (self.node, x.expr.view) in self._caches

    def concatenate(self, parts: Sequence[Tensor], axis: int, output: int | None = None) -> Tensor:
        """The parts side by side in memory. If they are the node's output at that position, in its place and type."""
        first = parts[0]
        shape = (*first.shape[:axis], sum(x.shape[axis] for x in parts), *first.shape[axis + 1 :])
        if self.grows_in_place(first):
            return self._append(parts, axis, shape)
        value = self.node.outputs[output] if output is not None and output < len(self.node.outputs) else None
        whole = self.outputs.get(value) if value is not None else None
        if whole is None:
            largest = max(parts, key=lambda x: dims.nominal(dims.product(x.shape)))
            whole = View.new(first.dtype, shape, self.natural_order(largest))
        start: Dim = 0
        for x in parts:
            if 0 not in x.shape:
                self.write([whole.through(whole.strides.cut(axis, start, x.shape[axis]))], [x.cast(whole.dtype)])
            start = start + x.shape[axis]
        return self.read(whole, shape).cast(first.dtype)

    def _append(self, parts: Sequence[Tensor], axis: int, shape: Shape) -> Tensor:
        (room, dtype), start = self._caches[self.node, parts[0].expr.view], parts[0].shape[axis]
        for x in (x for x in parts[1:] if 0 not in x.shape):
            self.write([room.through(room.strides.cut(axis, start, x.shape[axis]))], [x.cast(dtype).cast(room.dtype)])
            start = start + x.shape[axis]
        return self.read(room.through(room.strides.cut(axis, 0, start)), shape)

    def operand(self, x: Tensor, *, plain: Iterable[int], contiguous: int | None = None) -> View:
        """`x` in memory, with one stride along each `plain` axis, and with stride 1 along `contiguous`."""
        view = None if x.reduced else x.expr.view
        order = self.natural_order(x)
        if contiguous is not None:
            order.append(order.pop(order.index(contiguous % x.rank)))
        fits = view is not None and all(view.strides.stride(axis) is not None for axis in plain)
        if view is not None and fits and contiguous is not None:
            fits = x.shape[contiguous] == 1 or view.strides.stride(contiguous) == 1
        result = view if fits else self.copy(x, order).expr.view
        assert result is not None
        return result

    def accumulate(self, kind: Callable[..., LoopKernel], shape: Sequence[Dim], dtype: Any, **fields: Any) -> Tensor:
        """Add a kernel that stores its accumulator in a new dense buffer. Fusion gives it its epilogue later."""
        view = View.new(dtype, shape)
        self._add(kind(shape=tuple(shape), stores=(Store(view, accumulator(view.dtype)),), **fields), [self.node])
        return self.read(view, shape)

    def take(self, x: Tensor, indices: dict[int, Tensor], shape: Sequence[Dim]) -> Tensor:
        """Read `x` with computed coordinates on some axes; they must be in range.

        The indices broadcast to `shape`, which has `x`'s rank. The other axes are read from 0 on.
        """
        for axis in (axis for axis in range(x.rank) if axis not in indices):
            x = x.cut(axis, 0, shape[axis])
        if not _reads_through(x, indices, shape):
            x = self.read(self.operand(x, plain=indices), x.shape)
        indices = {axis: (self.store(at) if at.reduced else at).broadcast(shape) for axis, at in indices.items()}
        loads = [part for part in walk([x.expr]) if part.op == "load"]
        # Some load must take the indices even if none depends on them, or their checks would be lost.
        moving = [part for part in loads if any(map(part.payload.strides.varies, indices))] or loads

        def gathered(part: Expr) -> Expr:
            if part.op != "load":
                return part
            strides, still = part.payload.strides, Strides.of(shape, [0] * len(shape)).axes
            own = tuple(still[axis] if axis in indices else factors for axis, factors in enumerate(strides.axes))
            view = part.payload.through(Strides(own, strides.offset))
            if part not in moving:
                return load(view)
            steps = (self.number(strides.stride(axis)).broadcast(shape).expr for axis in indices)
            offsets = (expr("mul", INT64, at.expr, step) for at, step in zip(indices.values(), steps, strict=True))
            return load(view, functools.reduce(functools.partial(expr, "add", INT64), offsets))

        nodes = tuple(dict.fromkeys(node for source in (x, *indices.values()) for node in source.nodes))
        return Tensor(self, tuple(shape), rewrite(x.expr, gathered), (), nodes)

    def checked(self, index: Tensor, size: Dim, *, from_end: bool = True) -> Tensor:
        """An index from data as a position; a run fails if it is out of range. A negative one counts `from_end`."""
        operands = [index.cast(INT64), self.number(size)]
        return combine(operands, lambda *args: expr("checked", INT64, *args, payload=from_end))

    def natural_order(self, x: Tensor) -> list[int]:
        """The axes from slowest to fastest in the largest thing that `x` reads, the newest if several tie."""
        loads = [node for node in walk([x.expr]) if node.op == "load" and node.payload.buffer.constant is None]
        order = list(range(x.rank))
        if not loads:
            return order

        def weight(node: Expr) -> tuple[int, int]:
            varying = x.rank if node.args else sum(map(node.payload.strides.varies, order))
            return varying, self._ages.get(node.payload.buffer, 0)

        lead = max(loads, key=weight)
        strides = lead.payload.strides
        moving = [axis for axis in order if strides.varies(axis)]
        by_stride = sorted(moving, key=lambda axis: -_smallest_stride(strides, axis))
        for place, axis in zip(moving, by_stride, strict=True):
            order[place] = axis
        # The axes that are gathered along show no stride, and must not displace the one that is contiguous.
        if lead.args and moving and _smallest_stride(strides, by_stride[-1]) == 1:
            order.append(order.pop(order.index(by_stride[-1])))
        return order

    def _add(self, kernel: LoopKernel, nodes: Iterable[Node]) -> None:
        kernel.nodes = tuple(dict.fromkeys(nodes))
        self.kernels.append(kernel)
        self._ages.update((store.target.buffer, len(self.kernels)) for store in kernel.stores)


def _reads_through(x: Tensor, axes: Iterable[int], shape: Sequence[Dim]) -> bool:
    """Whether to compute only the gathered elements of `x`, as for a table that is dequantized or cast."""
    parts = walk([x.expr])
    leaves = [part for part in parts if part.strides is not None]
    views = [leaf.view for leaf in leaves if leaf.view is not None]
    if x.reduced or not views or len(views) < len(leaves) or len(parts) > MAX_GATHERED_OPERATIONS:
        return False
    is_table = all(view.buffer.constant is not None for view in views)
    shrinks = dims.nominal(dims.product(shape)) < dims.nominal(dims.product(x.shape))
    return (is_table or shrinks) and all(view.strides.stride(axis) is not None for view in views for axis in axes)


def _smallest_stride(strides: Strides, axis: int) -> int:
    return min(abs(dims.nominal(factor.stride)) for factor in strides.axes[axis] if factor.stride != 0)
