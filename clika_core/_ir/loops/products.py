"""Matrix products and convolutions of lazy tensors."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from clika_core._ir import dims
from clika_core._ir.loops import misuse
from clika_core._ir.loops.kernels import Convolution, MatMul
from clika_core._ir.loops.tensor import Tensor, broadcast_shapes
from clika_core._ir.loops.views import View
from clika_core._ir.windows import Window

# With fewer channels a convolution is bound by memory, or is depthwise, and narrower inputs gain nothing.
NARROWED_CHANNELS = 16


def product(x: Tensor, y: Tensor) -> Tensor:
    """The matrix product of `[..., M, K]` and `[..., K, N]`, as a `MatMul` kernel. The leading axes broadcast.

    Both have rank 2 or more. They are floats of one type, or else uint8 and int8, which give int32.
    """
    b, batch = x.builder, broadcast_shapes(x.shape[:-2], y.shape[:-2])
    rows, depth, columns = x.shape[-2], x.shape[-1], y.shape[-1]
    if b.checks_misuse:
        misuse.check_product(x.shape, y.shape, batch, x.dtype, y.dtype)
    if depth == 0:
        return b.number(0, _sum_type(x)).broadcast((*batch, rows, columns))
    right = _weights(y, plain=[-2, -1])
    left = b.operand(_narrowed(x, y) if y.rank == 2 else x, plain=[-1])
    left = left.through(left.strides.broadcast((*batch, rows, depth)).merge(len(batch)))
    right = right.through(right.strides.broadcast((*batch, depth, columns)).merge(len(batch)))
    result = b.accumulate(MatMul, (dims.product(batch), rows, columns), _sum_type(x), a=left, b=right)
    return result.reshape((*batch, rows, columns))


def summed_product(x: Tensor, y: Tensor) -> Tensor:
    """`product` in the operands' own type, as a reduction: for the integers that no kernel multiplies."""
    x, y = x.builder.store(x), y.builder.store(y)
    terms = x.reshape((*x.shape, 1)) * y.reshape((*y.shape[:-2], 1, *y.shape[-2:]))
    return terms.reduce("sum", [terms.rank - 2]).reshape((*terms.shape[:-2], terms.shape[-1]))


def convolve(
    x: Tensor, w: Tensor, windows: tuple[Window, ...], group: int, sizes: Sequence[dims.Dim], padding: int = 0
) -> Tensor:
    """Takes and gives ONNX's order of axes. `sizes` are the result's spatial extents."""
    narrow = _narrowed(x, w) if dims.nominal(w.shape[1]) >= NARROWED_CHANNELS else x
    pixels = x.builder.operand(narrow.move_axis(1, -1), plain=range(x.rank))
    filters = _weights(w.transpose((*range(2, w.rank), 1, 0)), plain=range(w.rank))
    fields = {"x": pixels, "w": filters, "windows": windows, "group": group, "padding": padding}
    return x.builder.accumulate(Convolution, (x.shape[0], *sizes, w.shape[0]), _sum_type(x), **fields).move_axis(-1, 1)


def _narrowed(x: Tensor, w: Tensor) -> Tensor:
    """The activations in the type that the caller allows for products with weights."""
    dtype = x.builder.matrix_type
    return x.cast(dtype) if dtype is not None and x.dtype == np.float32 and w.constant() is not None else x


def _sum_type(x: Tensor) -> np.dtype:
    return np.dtype(np.int32) if x.dtype.kind in "iu" else x.dtype


def _weights(w: Tensor, plain: Iterable[int]) -> View:
    """A half-precision constant stays so, for the backend to widen as it loads."""
    if w.expr.op == "const" and (array := w.constant()) is not None:
        return View.of(np.array(array))
    stored = w.unwidened()
    is_weight = stored.expr.view is not None and stored.expr.view.buffer.constant is not None
    fits = is_weight and all(stored.expr.payload.strides.stride(axis) is not None for axis in plain)
    return stored.expr.payload if fits else w.builder.operand(w, plain=plain)
