"""Chooses the steps that compute each of a partition's kernels on a device."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from clika_core._errors import unsupported
from clika_core.gpu._attention import generate_attention
from clika_core.gpu._limits import fitted
from clika_core.gpu._loops import generate_loop
from clika_core.gpu._low_bit import LowBitMatMul, generate_low_bit
from clika_core.gpu._operands import Product
from clika_core.gpu._recurrence import Recurrence, generate_recurrence
from clika_core.gpu._scalars import is_half
from clika_core.gpu._splitting import unfused_attention, with_fewer_parameters, without_epilogue
from clika_core.gpu._steps import Launch, LibraryCall, Step
from clika_core.gpu._sweeps import Scan, Scatter, generate_scan, generate_scatter
from clika_core.gpu._target import Target
from clika_core.gpu._tiles import generate_tiled
from clika_core.gpu._top_k import TopK, generate_top_k
from clika_core.gpu._vectors import generate_vectorized
from clika_core.gpu._windows import generate_depthwise, generate_pool
from clika_core.loops import (
    Attention,
    Buffer,
    Convolution,
    Loop,
    LoopKernel,
    MatMul,
    Pool,
    Store,
    View,
    dims,
    expr,
    load,
)

#: Up to this many filters in a group would leave most of a tile empty.
FEW_FILTERS = 4
#: From this many weights on, a layer that the model declares in half precision has its input stored so for a library.
LARGE_LAYER = 1 << 16
#: Gives the call that computes `a @ b` into the third view, if a library can.
MatrixLibrary = Callable[[View, View, View], LibraryCall | None]


class Scheduler:
    def __init__(
        self, kernels: Sequence[LoopKernel], target: Target, library: MatrixLibrary, most_threads: Mapping[str, int]
    ) -> None:
        self._target, self._library, self._most_threads = target, library, most_threads
        #: The type that a buffer's elements were widened from, or their own.
        self._origins: dict[Buffer, set[np.dtype]] = {}
        for store in (store for kernel in kernels for store in kernel.stores):
            value = store.value.args[0] if store.value.op == "cast" else store.value
            self._origins.setdefault(store.target.buffer, set()).add(value.dtype)

    def steps(self, kernel: LoopKernel) -> list[Step]:
        steps = (isinstance(kernel, MatMul) and self._through_library(kernel)) or fitted(
            functools.partial(self._generated, kernel), self._target, self._most_threads
        )
        needed = max((step.parameter_bytes for step in steps if isinstance(step, Launch)), default=0)
        if needed <= (limit := self._target.parameter_bytes):
            return list(steps)
        if (parts := with_fewer_parameters(kernel)) is None:
            raise unsupported(f"a {steps[0].name} kernel needs {needed} bytes of arguments, past the limit of {limit}")
        return self._each(parts)

    def _each(self, kernels: Sequence[LoopKernel]) -> list[Step]:
        return [step for kernel in kernels for step in self.steps(kernel)]

    def _generated(self, kernel: LoopKernel, target: Target) -> Sequence[Step]:
        match kernel:
            case Scatter():
                return [generate_scatter(kernel, target)]
            case Scan():
                return [generate_scan(kernel, target)]
            case TopK():
                return [generate_top_k(kernel, target)]
            case Loop():
                return [generate_loop(kernel, target)]
            case Pool():
                return [generate_pool(kernel, target)]
            case Attention():
                return generate_attention(kernel, target) or self._each(unfused_attention(kernel))
            case LowBitMatMul():
                return generate_low_bit(kernel, target)
            case Recurrence():
                return [generate_recurrence(kernel, target)]
            case Convolution() if kernel.group > 1 and dims.at_most(kernel.shape[-1], FEW_FILTERS * kernel.group):
                return [generate_depthwise(kernel, target)]
            case Convolution() | MatMul():
                return (generate_vectorized if target.vector_width else generate_tiled)(Product(kernel), target)
        raise TypeError(f"no generator for a {type(kernel).__name__}")

    def _through_library(self, kernel: MatMul) -> list[Step] | None:
        a, before = kernel.a, list[LoopKernel]()
        is_lossless = self._origins.get(a.buffer) == {kernel.b.dtype}
        if is_half(kernel.b.dtype) and (is_lossless or _is_large_half_layer(kernel)):
            # A narrow copy lets the product run on the half-precision units.
            a = View.new(kernel.b.dtype, a.shape)
            before.append(Loop(shape=a.shape, stores=(Store(a, expr("cast", a.dtype, load(kernel.a))),)))
        first, *others = kernel.stores
        if not others and first.value.op == "accumulator" and (call := self._library(a, kernel.b, first.target)):
            return [*self._each(before), call]
        bare, epilogue = without_epilogue(kernel)
        call = self._library(a, kernel.b, bare.stores[0].target)
        return [*self._each(before), call, *self.steps(epilogue)] if call else None


def _is_large_half_layer(kernel: MatMul) -> bool:
    """A float32 model that only stores its weights in half precision reads them through a Cast node instead."""
    weights = kernel.b.buffer.constant
    layer = next((node for node in kernel.nodes if node.op_type.endswith(("MatMul", "Gemm"))), None)
    is_declared = layer is not None and any(x is not None and x.dtype == kernel.b.dtype for x in layer.inputs)
    return is_declared and weights is not None and weights.size >= LARGE_LAYER
