"""TopK: a heap holds a row's best so far, and whole vectors that cannot join it are passed over."""

from __future__ import annotations

from typing import ClassVar

import attrs

from clika_core.backend import KernelSet, Node
from clika_core.loops import Builder, LoopKernel, Tensor, View, dims
from clika_cpu.jit.codegen import operations
from clika_cpu.jit.codegen.step_function import Step, StepFunction
from clika_cpu.jit.codegen.values import BOOL, I32, I64, Index, Value
from clika_cpu.jit.steps.heap import POSITION_BITS, Heap, key_of, rank_of

#: What each of the `k` costs, in cycles.
HEAP_CYCLES = 200

lowering = KernelSet(family="kernel")


def _too_wide(node: Node) -> str | None:
    dtype = None if node.inputs[0] is None else node.inputs[0].dtype
    return f"no generated kernel for {dtype}" if dtype is None or dtype == BOOL or dtype.itemsize > 4 else None


@lowering("TopK", declines=_too_wide)
def top_k(b: Builder, x: Tensor, _: Tensor, *, axis: int, largest: bool) -> list[Tensor]:
    x, count = x.move_axis(axis, -1), b.shape[axis]
    rows, shape = dims.product(x.shape[:-1]), (*x.shape[:-1], count)
    view = b.operand(x.reshape((rows, x.shape[-1])), plain=[1], contiguous=1)
    positions = b.accumulate(TopK, (rows, count), I64, x=view, largest=largest)
    values = b.take(b.read(view, (rows, x.shape[-1])), {1: positions}, (rows, count))
    return [result.reshape(shape).move_axis(-1, axis) for result in (values, positions)]


@attrs.define(eq=False, kw_only=True)
class TopK(LoopKernel):
    """The positions of the first few elements of each sorted row."""

    takes_epilogue: ClassVar[bool] = False
    x: View
    largest: bool

    def operands(self) -> list[View]:
        return [self.x]

    def step(self) -> Step:
        return TopKStep(self.x, self.stores[0].target, self.largest)


@attrs.frozen
class TopKStep(Step):
    x: View
    positions: View
    largest: bool

    @property
    def name(self) -> str:
        return "top_k"

    def emit(self, k: StepFunction) -> None:
        (rows, length), count, lanes = k.dims(self.x.shape), k.dim(self.positions.shape[1]), k.target.lanes
        for (row,) in k.units([k.select(k.value(count) > 0, rows, 0)], rows * (length // 4 + count * HEAP_CYCLES)):
            keys = k.at(self.positions, row)
            heap = Heap(k, keys)
            for at in k.loop(0, count):
                keys[at] = key_of(self._ranks(k, row, at), at)
            heap.arrange(count)
            for start, mask in k.vectors(count, length, lanes):
                best = operations.across("min", self._ranks(k, row, start, lanes, mask))
                with k.when(best < (keys[0] >> 32).cast(I32)):
                    for at in k.loop(start, k.min(start + lanes, length)):
                        with k.when((key := key_of(self._ranks(k, row, at), at)) < keys[0]):
                            heap.sink(key, 0, count)
            for done in k.loop(0, count):
                keys[count - 1 - done] = heap.pop(count - done) & POSITION_BITS

    def _ranks(self, k: StepFunction, row: Index, at: Index, lanes: int = 1, mask: Value | None = None) -> Value:
        return rank_of(k.at(self.x, row, at).load(lanes, mask), largest_first=self.largest)
