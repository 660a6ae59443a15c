"""The kernels that hold other kernels. Only a compiler that asks for regions meets them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import attrs

from clika_core._ir.loops.kernels import LoopKernel
from clika_core._ir.loops.views import Buffer, View


@attrs.define(eq=False, kw_only=True)
class Region(LoopKernel):
    """Its stores only name the results. The kernels inside write them, perhaps more than once."""

    takes_epilogue: ClassVar[bool] = False

    def kernels(self) -> Sequence[LoopKernel]:
        """Those directly inside it."""
        raise NotImplementedError

    def operands(self) -> list[View]:
        written = {store.target.buffer for kernel in self.kernels() for store in kernel.stores}
        return [view for kernel in self.kernels() for view in kernel.reads() if view.buffer not in written]


@attrs.define(eq=False, kw_only=True)
class Branch(Region):
    """Runs `then` if the one bool of `condition` is true, and else `otherwise`."""

    condition: View
    then: Sequence[LoopKernel]
    otherwise: Sequence[LoopKernel]

    def kernels(self) -> Sequence[LoopKernel]:
        return [*self.then, *self.otherwise]

    def operands(self) -> list[View]:
        return [self.condition, *super().operands()]


class Stack(NamedTuple):
    """Each trip copies all of `row` to the place in `whole` that its counter names."""

    row: Buffer
    whole: Buffer


@attrs.define(eq=False, kw_only=True)
class Repeat(Region):
    """Runs `setup`, then takes trips while the int64 `counter` is below `limit` and the bool `condition` holds.

    A trip runs `body`, adds a row to each of `stacks`, runs `updates`, and adds one to the counter. `setup` gives the
    three scalars their first values. With a `room`, the number of trips is not known beforehand. The stacks are then
    outputs of the partition that start with that many rows, a power of two, and the program resizes them as it goes.
    """

    setup: Sequence[LoopKernel]
    counter: View
    limit: View
    condition: View
    body: Sequence[LoopKernel]
    stacks: Sequence[Stack]
    updates: Sequence[LoopKernel]
    room: int | None

    def kernels(self) -> Sequence[LoopKernel]:
        return [*self.setup, *self.body, *self.updates]
