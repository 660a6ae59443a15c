"""The kernels that a partition is lowered to. A backend generates code for each kind."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import ClassVar, Self

import attrs

from clika_core._ir import dims
from clika_core._ir.dims import Dim, Shape
from clika_core._ir.loops.expressions import Expr, NotAView, restride, walk
from clika_core._ir.loops.views import Buffer, Strides, View
from clika_core._ir.nodes import Node
from clika_core._ir.windows import Window


@attrs.frozen
class Store:
    """`target = value` at every point of a kernel's shape."""

    target: View
    value: Expr

    def restride(self, change: Callable[[Strides], Strides | None]) -> Store:
        """This store with `change` applied to all its strides. Raises NotAView if `change` gives None."""
        if (strides := change(self.target.strides)) is None:
            raise NotAView
        return Store(self.target.through(strides), restride(self.value, change))


@attrs.define(eq=False, kw_only=True)
class LoopKernel:
    """The base of all kernels: it computes its `stores` at every point of `shape`, for the model's `nodes`.

    In every kind but `Loop`, the stored values start from an `accumulator`. A backend may subclass it for a kernel of
    its own, which an extra lowering adds with `Builder.accumulate`.
    """

    #: Whether fusion may change its stores.
    takes_epilogue: ClassVar[bool] = True
    shape: Shape
    stores: tuple[Store, ...]
    nodes: Sequence[Node] = attrs.field(default=(), repr=False)

    @property
    def precedence(self) -> int:
        """Of the kernels that are ready, the highest rank runs first."""
        return max((node.precedence for node in self.nodes), default=0)

    @property
    def flops(self) -> Dim:
        """The floating-point operations of its products, for profiles."""
        return 0

    def operands(self) -> list[View]:
        """The views that it reads outside of expressions."""
        return []

    def expressions(self) -> list[Expr]:
        """The roots of all its expressions."""
        return [store.value for store in self.stores]

    def reads(self) -> list[View]:
        """Every view that it reads, as an operand or in an expression."""
        return self.operands() + [node.payload for node in walk(self.expressions()) if node.op == "load"]

    def buffers(self) -> list[Buffer]:
        """Every buffer that it reads or writes, once each."""
        views = (*self.reads(), *(store.target for store in self.stores))
        return list(dict.fromkeys(view.buffer for view in views))

    def reshaped(self, shape: Sequence[Dim]) -> Self:
        """The same stores over merged axes."""
        stores = tuple(store.restride(lambda strides: strides.reshape(shape)) for store in self.stores)
        return attrs.evolve(self, shape=tuple(shape), stores=stores)


@attrs.define(eq=False, kw_only=True)
class Loop(LoopKernel):
    """Elementwise work, with reductions over the axes in `reduced`.

    If it is `collapsed`, the stores do not vary along those axes and happen once, even if they are empty.
    """

    takes_epilogue: ClassVar[bool] = False
    reduced: tuple[int, ...] = ()
    collapsed: bool = False


@attrs.define(eq=False, kw_only=True)
class MatMul(LoopKernel):
    """[batch, M, K] times [batch, K, N], with the shape [batch, M, N]. K, and N in `b`, have one stride each.

    uint8 times int8 accumulates in int32, and a bfloat16 `a` in float32.
    `b` may hold half-precision floats if it is a constant.
    """

    a: View
    b: View

    @property
    def flops(self) -> Dim:
        return 2 * dims.product(self.shape) * self.a.shape[2]

    def operands(self) -> list[View]:
        return [self.a, self.b]


@attrs.define(eq=False, kw_only=True)
class Pool(LoopKernel):
    """The maximum or sum of each window, padding left out. `x` and the shape are [batch, *spatial, channels]."""

    x: View
    windows: tuple[Window, ...]
    op: str

    def operands(self) -> list[View]:
        return [self.x]


@attrs.define(eq=False, kw_only=True)
class Convolution(LoopKernel):
    """`x` and the shape are [batch, *spatial, channels]; `w` is [*window, channels / group, filters].

    Every axis of both has one stride. The types are as for `MatMul`, and `padding` is the value outside `x`.
    """

    x: View
    w: View
    windows: tuple[Window, ...]
    group: int
    padding: int = 0

    @property
    def flops(self) -> Dim:
        return 2 * dims.product(self.shape) * dims.product(self.w.shape[:-1])

    def operands(self) -> list[View]:
        return [self.x, self.w]


@attrs.define(eq=False, kw_only=True)
class Attention(LoopKernel):
    """softmax(score(q . k)) times v, with the shape [batch, queries, v's depth].

    `q`, `k` and `v` are [batch, length, depth], with one stride along the last two. `score` is an expression of
    the accumulator over [batch, queries, keys]. With `nan_to_zero`, a row whose softmax is NaN gives zeros.
    A `sink` is the score of one more key, whose value is zero. `lookups` has an int64 expression or None
    for each of `q`, `k` and `v`: a further offset for each of its rows. Only a backend that asks gets either.
    """

    q: View
    k: View
    v: View
    score: Expr
    nan_to_zero: bool
    sink: Expr | None = None
    lookups: tuple[Expr | None, ...] = (None, None, None)

    @property
    def flops(self) -> Dim:
        return 2 * dims.product(self.shape[:2]) * self.k.shape[1] * (self.k.shape[2] + self.v.shape[2])

    def operands(self) -> list[View]:
        return [self.q, self.k, self.v]

    def expressions(self) -> list[Expr]:
        return [self.score, *filter(None, (self.sink, *self.lookups)), *super().expressions()]


def strides_in(stores: Iterable[Store]) -> list[Strides]:
    """All the strides in some stores: those of the targets first, then those of every load and index."""
    stores = list(stores)
    leaves = walk(store.value for store in stores)
    return [store.target.strides for store in stores] + [leaf.strides for leaf in leaves if leaf.strides is not None]
