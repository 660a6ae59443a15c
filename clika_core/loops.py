"""The loop IR: a toolkit that lowers a partition to fused kernels, for backends that generate code.

See docs/loop-ir.md.
"""

from clika_core._compiler.lowering.lowerer import Lowered, Lowerer
from clika_core._compiler.lowering.memory import MemoryPlan, plan_memory
from clika_core._ir import dims
from clika_core._ir.dims import Dim, Shape, Sym
from clika_core._ir.loops.builder import Builder
from clika_core._ir.loops.canonical import canonical
from clika_core._ir.loops.expressions import REDUCTIONS, Expr, accumulator, const, expr, load, restride, rewrite, walk
from clika_core._ir.loops.kernels import Attention, Convolution, Loop, LoopKernel, MatMul, Pool, Store, strides_in
from clika_core._ir.loops.products import product
from clika_core._ir.loops.regions import Branch, Region, Repeat, Stack
from clika_core._ir.loops.signature import Signature
from clika_core._ir.loops.tensor import Tensor, where
from clika_core._ir.loops.views import Buffer, Factor, Strides, View
from clika_core._ir.windows import Window

__all__ = [
    "REDUCTIONS",
    "Attention",
    "Branch",
    "Buffer",
    "Builder",
    "Convolution",
    "Dim",
    "Expr",
    "Factor",
    "Loop",
    "LoopKernel",
    "Lowered",
    "Lowerer",
    "MatMul",
    "MemoryPlan",
    "Pool",
    "Region",
    "Repeat",
    "Shape",
    "Signature",
    "Stack",
    "Store",
    "Strides",
    "Sym",
    "Tensor",
    "View",
    "Window",
    "accumulator",
    "canonical",
    "const",
    "dims",
    "expr",
    "load",
    "plan_memory",
    "product",
    "restride",
    "rewrite",
    "strides_in",
    "walk",
    "where",
]
