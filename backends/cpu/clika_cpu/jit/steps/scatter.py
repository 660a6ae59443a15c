"""ScatterElements and ScatterND: a copy, then the updates in their order, which settles repeated indices."""

from __future__ import annotations

from typing import ClassVar

import attrs

from clika_core.backend import KernelSet, Node
from clika_core.loops import Builder, Dim, Loop, LoopKernel, Store, Tensor, View, dims, load
from clika_cpu.jit.codegen import operations
from clika_cpu.jit.codegen.step_function import Step, StepFunction, ceildiv
from clika_cpu.jit.codegen.values import BOOL
from clika_cpu.jit.steps.loops import loop_step

#: Threads share the columns of long slices, in pieces of at least this many.
SHARED_COLUMNS = 32

lowering = KernelSet(family="kernel")


def _booleans(node: Node) -> str | None:
    is_bool = node.inputs[0] is not None and node.inputs[0].dtype == BOOL
    return "no generated kernel for bool" if is_bool and node.attributes["op"] else None


@lowering("ScatterElements", declines=_booleans)
def scatter_elements(b: Builder, x: Tensor, indices: Tensor, updates: Tensor, *, axis: int, op: str | None) -> Tensor:
    """An index that was expanded along the last axes, as graph networks do, moves a whole slice."""
    rank, view = x.rank, indices.expr.view
    for last in range(x.rank - 1, axis, -1):
        if view is None or view.strides.varies(last) or indices.shape[last] != x.shape[last]:
            break
        indices, rank = indices.cut(last, 0, 1), last
    places = b.number(0).broadcast(indices.shape)
    for other in range(rank):
        position = b.checked(indices, x.shape[axis]) if other == axis else b.positions(indices.shape, other)
        places = places + position * b.number(dims.product(x.shape[other + 1 :]))
    independent, count = dims.product(indices.shape[:axis]), dims.product(indices.shape[axis:])
    return _scattered(b, x, places.reshape((independent, count)), updates, dims.product(x.shape[rank:]), op)


@lowering("ScatterND", declines=_booleans)
def scatter_nd(b: Builder, x: Tensor, indices: Tensor, updates: Tensor, *, depth: int, op: str | None) -> Tensor:
    count = dims.product(indices.shape[:-1])
    indices, places = indices.reshape((1, count, depth)), b.number(0)
    for axis in range(depth):
        position = b.checked(indices.cut(2, axis, 1), x.shape[axis])
        places = places + position * b.number(dims.product(x.shape[axis + 1 :]))
    return _scattered(b, x, places.reshape((1, count)), updates, dims.product(x.shape[depth:]), op)


def _scattered(b: Builder, x: Tensor, places: Tensor, updates: Tensor, width: Dim, op: str | None) -> Tensor:
    slices = b.operand(updates.reshape((*places.shape, width)), plain=[2], contiguous=2)
    fields = {"x": b.operand(x, plain=[]), "places": b.operand(places, plain=[1]), "updates": slices, "op": op}
    return b.accumulate(Scatter, x.shape, x.dtype, **fields)


@attrs.define(eq=False, kw_only=True)
class Scatter(LoopKernel):
    """`places` is [groups, count], and has where each slice of `updates` starts. No two groups touch one element."""

    takes_epilogue: ClassVar[bool] = False
    x: View
    places: View
    updates: View
    op: str | None

    def operands(self) -> list[View]:
        return [self.x, self.places, self.updates]

    def step(self) -> list[Step]:
        result = self.stores[0].target
        copy = loop_step(Loop(shape=self.shape, stores=(Store(result, load(self.x)),)))
        return [copy, ScatterStep(result, self.places, self.updates, self.op)]


@attrs.frozen
class ScatterStep(Step):
    result: View
    places: View
    updates: View
    op: str | None

    @property
    def name(self) -> str:
        return "scatter"

    def emit(self, k: StepFunction) -> None:
        groups, count, width = k.dims(self.updates.shape)
        lanes = 1 if self.updates.shape[2] == 1 else k.target.lanes
        cycles = 2 * groups * count * ceildiv(width, lanes)
        pieces = k.min(k.threads_for(cycles), k.max(width // SHARED_COLUMNS, 1))
        for group, piece in k.units([groups, pieces], cycles):
            first, end = (k.min(ceildiv(width, lanes) * n // pieces * lanes, width) for n in (piece, piece + 1))
            for update in k.loop(0, count):
                target = k.start(self.result) + k.at(self.places, group, update).load()
                for at, mask in k.vectors(first, end, lanes):
                    value = k.at(self.updates, group, update, at).load(lanes, mask)
                    if self.op is not None:
                        value = operations.apply(self.op, (target + at).load(lanes, mask), value)
                    (target + at).store(value, mask)
