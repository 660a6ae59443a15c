"""CumSum and CumProd, at any length. Text models take their positions from one, ahead of all their layers."""

from __future__ import annotations

from typing import ClassVar

import attrs

from clika_core.backend import KernelSet, Node
from clika_core.loops import Builder, LoopKernel, Tensor, View, dims
from clika_cpu.jit.codegen import operations
from clika_cpu.jit.codegen.step_function import Step, StepFunction, ceildiv
from clika_cpu.jit.codegen.values import BOOL

lowering = KernelSet(family="kernel")


def _booleans(node: Node) -> str | None:
    return "no generated kernel for bool" if any(x is not None and x.dtype == BOOL for x in node.inputs) else None


@lowering("CumSum", "CumProd", declines=_booleans)
def running_total(b: Builder, x: Tensor, _: Tensor, *, axis: int, exclusive: bool, reverse: bool) -> Tensor:
    shape = dims.product(x.shape[:axis]), x.shape[axis], dims.product(x.shape[axis + 1 :])
    terms = b.operand(x.reshape(shape), plain=[1, 2], contiguous=2)
    op = "add" if b.node.op_type == "CumSum" else "mul"
    totals = b.accumulate(RunningTotal, shape, x.dtype, terms=terms, op=op, exclusive=exclusive, reverse=reverse)
    return totals.reshape(x.shape)


@attrs.define(eq=False, kw_only=True)
class RunningTotal(LoopKernel):
    """Along the second of three axes."""

    takes_epilogue: ClassVar[bool] = False
    terms: View
    op: str
    exclusive: bool
    reverse: bool

    def operands(self) -> list[View]:
        return [self.terms]

    def step(self) -> Step:
        return RunningTotalStep(self.terms, self.stores[0].target, self.op, self.exclusive, self.reverse)


@attrs.frozen
class RunningTotalStep(Step):
    terms: View
    totals: View
    op: str
    exclusive: bool
    reverse: bool

    @property
    def name(self) -> str:
        return "scan"

    def emit(self, k: StepFunction) -> None:
        (rows, length, columns), dtype = k.dims(self.totals.shape), self.totals.dtype
        lanes = 1 if self.totals.shape[2] == 1 else k.target.lanes
        vectors = ceildiv(columns, lanes)
        for row, vector in k.units([rows, vectors], 2 * rows * vectors * length):
            mask = None if lanes == 1 else k.first_lanes(columns - vector * lanes, lanes)
            total = k.variable(k.constant(operations.neutral(self.op, dtype), dtype, lanes))
            for done in k.loop(0, length):
                at = row, length - 1 - done if self.reverse else done, vector * lanes
                before = total.get()
                total.set(operations.apply(self.op, before, k.at(self.terms, *at).load(lanes, mask)))
                k.at(self.totals, *at).store(before if self.exclusive else total.get(), mask)
