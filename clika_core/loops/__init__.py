"""The loop IR: a toolkit that lowers a partition to fused kernels, for backends that generate code.

See docs/loop-ir.md.
"""

from clika_core._shapes import dims
from clika_core._shapes.dims import Dim, Shape, Sym
from clika_core._shapes.windows import Window
from clika_core.loops._builder import Builder
from clika_core.loops._canonical import canonical
from clika_core.loops._expressions import REDUCTIONS, Expr, accumulator, const, expr, load, restride, rewrite, walk
from clika_core.loops._kernels import Attention, Convolution, Loop, LoopKernel, MatMul, Pool, Store, strides_in
from clika_core.loops._lowering import Lowered, Lowerer
from clika_core.loops._memory import MemoryPlan, plan_memory
from clika_core.loops._products import product
from clika_core.loops._signature import Signature
from clika_core.loops._tensor import Tensor, where
from clika_core.loops._views import Buffer, Factor, Strides, View

__all__ = [
    "REDUCTIONS",
    "Attention",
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
    "Shape",
    "Signature",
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
