"""Looks up tied embeddings in the panels of the product that shares them, so that the table is held once."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import attrs

from clika_core.loops import Expr, Loop, LoopKernel, MatMul, Store, Strides, View, const, dims, expr, load, rewrite
from clika_cpu.jit.codegen.values import BF16, BOOL, F32, I64
from clika_cpu.jit.steps.gemm import GemmStep

# A lookup in panels touches a cache line for each element, which a small saving does not pay for.
LEAST_BYTES = 1 << 20


class TiedTables:
    """The constant matrices whose columns are the rows of a table. `select` gives the step for a product."""

    def __init__(self, kernels: Sequence[LoopKernel], select: Callable[[MatMul], GemmStep], lanes: int) -> None:
        self._select, self._lanes = select, lanes
        self._products = {_memory(k.b): k for k in kernels if isinstance(k, MatMul) and _reads_a_table(k)}

    def untied(self, loop: Loop) -> Loop:
        if not self._products:
            return loop
        return attrs.evolve(loop, stores=tuple(Store(s.target, rewrite(s.value, self._lookup)) for s in loop.stores))

    def _lookup(self, part: Expr) -> Expr:
        if part.op != "load" or not part.args or (product := self._products.get(_memory(part.payload))) is None:
            return part
        (offset,), view, depth = part.args, part.payload, dims.static(product.b.shape[1])
        moving = [factor for axis in view.strides.axes for factor in axis if factor.stride != 0]
        is_row = offset.op == "mul" and offset.args[1] is const(depth, I64) and moving == [(depth, 1)]
        if not is_row or view.strides.offset != 0 or (step := self._select(product)).dot_lanes or step.lifted:
            return part
        row, width = offset.args[0], step.vectors * self._lanes
        start = _apply("add", _apply("mul", _apply("div", row, width), width * depth), self._place(step, row, width))
        axes = tuple(tuple(f._replace(stride=f.stride * width) for f in axis) for axis in view.strides.axes)
        value = load(step.b.through(Strides(axes)), start)
        return value if value.dtype == part.dtype else expr("cast", part.dtype, value)

    def _place(self, step: GemmStep, row: Expr, width: int) -> Expr:
        """Of a column within its panel. In bfloat16, each two vectors are interleaved."""
        column, lanes = _apply("rem", row, width), self._lanes
        if step.b.dtype != BF16:
            return column
        pair = _apply("mul", _apply("div", column, 2 * lanes), 2 * lanes)
        lane, half = _apply("rem", column, lanes), _apply("rem", _apply("div", column, lanes), 2)
        interleaved = _apply("add", pair, _apply("add", _apply("mul", lane, 2), half))
        is_paired = expr("lt", BOOL, column, const(step.vectors // 2 * 2 * lanes, I64))
        return expr("select", I64, is_paired, interleaved, column)


def _reads_a_table(product: MatMul) -> bool:
    b, table = product.b, product.b.buffer.constant
    if table is None or table.nbytes < LEAST_BYTES or product.a.dtype != F32 or b.strides.varies(0):
        return False
    _, depth, columns = b.shape
    is_turned = (b.strides.stride(1), b.strides.stride(2), b.strides.offset) == (1, depth, 0)
    return is_turned and depth * columns == table.size


def _memory(view: View) -> tuple[object, ...] | None:
    array = view.buffer.constant
    return None if array is None else (array.ctypes.data, array.size, array.dtype)


def _apply(op: str, a: Expr, b: Expr | int) -> Expr:
    return expr(op, I64, a, b if isinstance(b, Expr) else const(b, I64))
