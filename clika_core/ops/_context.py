"""What a shape rule is given, and what it returns."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np

from clika_core._ir.assumptions import Assumptions, ShapeError, Undecided
from clika_core._ir.dims import Dim, Shape
from clika_core._ir.nodes import Value


@attrs.frozen
class Fact:
    """What a shape rule knows about an input: its `dtype`, and its `shape` of numbers and symbolic sizes.

    `value.constant` is the input's array if it is a weight, and else None.
    """

    dtype: np.dtype
    shape: Shape
    value: Value

    @property
    def rank(self) -> int:
        """How many axes the input has."""
        return len(self.shape)


@attrs.frozen
class Inferred:
    """What a shape rule returns: a pair of type and shape for each of the `outputs`, and the keywords for the lowering.

    `result` makes one for a single output. If the node has more outputs than are described, a kernel computes it.
    """

    outputs: Sequence[tuple[np.dtype, Shape]]
    resolved: dict[str, Any] = attrs.Factory(dict)


def result(dtype: Any, shape: Sequence[Dim], /, **resolved: Any) -> Inferred:
    """What a shape rule returns for one output of this type and shape. The lowering gets `resolved` as keywords."""
    return Inferred([(np.dtype(dtype), tuple(shape))], resolved)


def check(condition: bool, problem: str) -> None:
    """In a shape rule: refuse the node as INVALID_ARGUMENT, with `problem` as the message, unless `condition` holds."""
    if not condition:
        raise ShapeError(problem)


def axis_of(axis: int, rank: int) -> int:
    """In a shape rule: an axis that may count from the end, counted from 0. One out of range refuses the node."""
    check(-rank <= axis < rank, f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def axes_of(axes: Sequence[int], rank: int) -> tuple[int, ...]:
    """`axis_of` for several axes, in their order. Naming an axis twice refuses the node."""
    positive = tuple(axis_of(axis, rank) for axis in axes)
    check(len(set(positive)) == len(positive), f"axes {list(axes)} name an axis twice")
    return positive


def common_type(*inputs: Fact | None) -> np.dtype:
    """In a shape rule: the type of all the inputs that are not None. Different types refuse the node."""
    first, *others = [x.dtype for x in inputs if x is not None]
    for other in others:
        if other != first:
            raise ShapeError(f"the inputs must have one type, found {first} and {other}")
    return first


def only_integers(*inputs: Fact | None) -> None:
    if any(x is not None and x.dtype.kind != "i" for x in inputs):
        raise Undecided


def only_floats(first: Fact, *others: Fact | None) -> None:
    """All of one type. The numpy kernels take mixtures too."""
    if first.dtype.kind in "iub" or any(x is not None and x.dtype != first.dtype for x in others):
        raise Undecided


def only_absent(*inputs: Fact | None) -> None:
    if any(x is not None for x in inputs):
        raise Undecided


class Context(Assumptions):
    """What a shape rule asks about sizes, and about the elements of small integer inputs.

    A size may be symbolic, so Python's comparisons cannot decide about it. Each answer that is not proved leaves a
    guard, and a run that fails a guard gets another plan. Any method may raise `Undecided`, which the rule lets pass.

    With `sound`, the rule runs for the optimizer, where no guard can be left: only proved answers are given.
    """

    #: Makes symbols of the elements of a value that is computed from data.
    read: Callable[[Value], None]

    def elements(self, x: Fact) -> list[Dim]:
        """The elements of an integer or bool input of up to 64 elements, flattened, as sizes."""
        if x.dtype.kind not in "iub":
            raise Undecided
        if x.value.constant is not None:
            return [int(element) for element in x.value.constant.flat]
        if x.value.content is None:
            self.read(x.value)
        assert x.value.content is not None
        return [self.resolve(element) for element in x.value.content.flat]

    def integers(self, x: Fact) -> list[int]:
        """`elements` as plain numbers, which ties the plan to their values."""
        return [self.fix(element) for element in self.elements(x)]

    def scalar(self, x: Fact) -> Dim:
        """The one element of an integer or bool input, as a size. Any other count refuses the node."""
        elements = self.elements(x)
        check(len(elements) == 1, f"{x.value.name!r} must have one element, found {len(elements)}")
        return elements[0]

    def broadcast(self, *shapes: Sequence[Dim]) -> Shape:
        """The shape that these shapes broadcast to, as in numpy. Shapes that do not refuse the node."""
        merged: list[Dim] = [1] * max(map(len, shapes))
        for shape in shapes:
            for axis, dim in enumerate(shape, len(merged) - len(shape)):
                if (joined := self._broadcast(merged[axis], dim)) is None:
                    found = " and ".join(f"[{self.show(*shape)}]" for shape in shapes)
                    raise ShapeError(f"cannot broadcast the shapes {found}")
                merged[axis] = joined
        return tuple(merged)

    def broadcast_to(self, x: Fact | None, shape: Sequence[Dim]) -> None:
        """Require that an optional input stretches to `shape` without widening it."""
        if x is not None:
            fits = x.rank <= len(shape) and all(
                dim == 1 or self.try_equal(dim, target) or self.equal(dim, 1)
                for dim, target in zip(reversed(x.shape), reversed(shape), strict=False)
            )
            check(fits, f"cannot broadcast [{self.show(*x.shape)}] to [{self.show(*shape)}]")

    def require_shape(self, x: Fact | None, shape: Sequence[Dim]) -> None:
        """Refuse the node unless an input, if it is not None, has exactly this shape."""
        if x is not None:
            fits = x.rank == len(shape) and (self.sound or all(map(self.equal, x.shape, shape)))
            check(fits, f"{x.value.name!r} must have the shape [{self.show(*shape)}], found [{self.show(*x.shape)}]")

    def _broadcast(self, a: Dim, b: Dim) -> Dim | None:
        if a == b or b == 1:
            return a
        if a == 1:
            return b
        if self.sound and not (isinstance(a, int) and isinstance(b, int)):
            return a if isinstance(a, int) else b if isinstance(b, int) else self.unknown()
        if self.try_equal(a, b):
            return self.require_equal(a, b, "sizes")
        return b if self.equal(a, 1) else a if self.equal(b, 1) else None
