"""TopK. Each element counts those that come before it, and stops once it knows that it is not among the first k."""

from __future__ import annotations

from typing import ClassVar

import attrs

from clika_core.gpu._lowerings import lowering
from clika_core.gpu._source import Point, Source, each_point
from clika_core.gpu._steps import Launch
from clika_core.gpu._target import Target
from clika_core.loops import Builder, Dim, Expr, LoopKernel, Store, Tensor, View
from clika_core.ops._declining import unless_number


@attrs.define(eq=False, kw_only=True)
class TopK(LoopKernel):
    """An element's stores go to the place along `axis` that it has when the row is sorted by `key`."""

    takes_epilogue: ClassVar[bool] = False
    axis: int
    key: Expr
    count: Dim
    largest: bool

    def expressions(self) -> list[Expr]:
        return [self.key, *super().expressions()]


@lowering("TopK", declines=unless_number)
def top_k(b: Builder, x: Tensor, _: Tensor, *, axis: int, largest: bool) -> list[Tensor]:
    x, positions = b.store(x), b.positions(x.shape, axis).broadcast(x.shape)
    stores = tuple(Store(View.new(part.dtype, b.shape), part.expr) for part in (x, positions))
    b.kernels.append(
        TopK(
            shape=x.shape,
            stores=stores,
            axis=axis,
            nodes=(b.node,),
            key=x.expr,
            count=b.shape[axis],
            largest=largest,
        )
    )
    return [b.read(store.target, b.shape) for store in stores]


def generate_top_k(kernel: TopK, target: Target) -> Launch:
    s, axis = Source(target, "top_k"), kernel.axis
    length, count = s.size(kernel.shape[axis]), s.size(kernel.count)
    with each_point(s, kernel.shape) as at:
        point, rank = Point(s, at), s.let("0")
        own = point.value(kernel.key)

        def moved(coordinate: str) -> list[str]:
            return [*at[:axis], coordinate, *at[axis + 1 :]]

        # Looking outwards ends the search early in a sorted row too. Of equal elements, the first comes first.
        with s.block(f"for (idx reach = 1; reach < {length} && {rank} < {count}; reach++)"):
            for sign, wins_ties in (("-", True), ("+", False)):
                there = s.let(f"{at[axis]} {sign} reach")
                with s.block(f"if ({there} >= 0 && {there} < {length})"):
                    other = Point(s, moved(there)).value(kernel.key)
                    first, second = (other, own) if kernel.largest else (own, other)
                    s.line(f"{rank} += {f'!{_above(second, first)}' if wins_ties else _above(first, second)};")
        with s.block(f"if ({rank} < {count})"):
            for store in kernel.stores:
                value = point.value(store.value)
                s.line(f"{s.element(store.target, moved(rank), written=True)} = {value};")
    return s.finish()


def _above(a: str, b: str) -> str:
    """NaN counts as greater than any number."""
    return f"({a} > {b} || ({a} != {a} && {b} == {b}))"
