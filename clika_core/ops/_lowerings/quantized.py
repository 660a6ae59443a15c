"""Quantizing, dequantizing, and the integer matrix operators."""

import attrs
import numpy as np

from clika_core._ir.loops.builder import Builder
from clika_core._ir.loops.expressions import walk
from clika_core._ir.loops.tensor import Quantized, Tensor, apply, equal, maximum, minimum, where
from clika_core._ir.nodes import Node
from clika_core.ops._lowerings.convolutions import Windows
from clika_core.ops._lowerings.registry import lowering, unless_float, unless_integer
from clika_core.ops._quantization import centred_convolution, centred_product


def _spread(b: Builder, parameter: Tensor | None, x: Tensor, axis: int | None, block: int = 0) -> Tensor:
    """A scale or zero point in a shape that broadcasts against `x`."""
    if parameter is None:
        return b.number(0, np.int32)
    if block:
        return parameter.repeat([block if i == axis else 1 for i in range(x.rank)], each=True)
    return parameter.reshape(()) if axis is None or parameter.shape in ((), (1,)) else parameter.along(axis, x.rank)


def saturated(steps: Tensor, zero: Tensor, dtype: np.dtype) -> Tensor:
    """Ties round to even before the zero point is added. NaN becomes the least value."""
    limits = np.iinfo(dtype)
    shifted = apply("round", steps) + zero.cast(steps.dtype)
    return minimum(where(shifted > limits.min, shifted, limits.min), limits.max).cast(np.int32).cast(dtype)


def _not_to_small_integers(node: Node) -> str | None:
    x, y = node.inputs[0], node.outputs[0]
    assert x and y and y.dtype is not None
    is_known = x.dtype == np.float32 and y.dtype.kind in "iu" and y.dtype.itemsize <= 2
    return None if is_known else f"no generated kernel from {x.dtype} to {y.dtype}"


@lowering("QuantizeLinear", declines=_not_to_small_integers)
def quantize_linear(
    b: Builder, x: Tensor, scale: Tensor, zero: Tensor | None = None, *, axis: int | None, block: int
) -> Tensor:
    scale, zero = (_spread(b, parameter, x, axis, block) for parameter in (scale, zero))
    assert b.output.dtype is not None
    if (parts := x.quantized) and parts.integers.dtype == b.output.dtype and _undoes(parts, scale, zero):
        return parts.integers
    integers = saturated(x / scale, zero, b.output.dtype)
    # Stored at once, an integer kernel's sums leave it as bytes, and not four times as large.
    reads_sums = any(part.op == "load" and part.dtype == np.int32 for part in walk([x.expr]))
    return b.store(attrs.evolve(integers, nodes=(*integers.nodes, b.node))) if reads_sums else integers


def _undoes(parts: Quantized, scale: Tensor, zero: Tensor) -> bool:
    is_ordinary = scale.expr.op == "const" and 1e-30 < scale.expr.payload < 1e30
    return is_ordinary and parts.scale.expr is scale.expr and parts.zero.cast(np.int32).expr is zero.cast(np.int32).expr


@lowering("DequantizeLinear", declines=unless_integer)
def dequantize_linear(
    b: Builder, x: Tensor, scale: Tensor, zero: Tensor | None = None, *, axis: int | None, block: int
) -> Tensor:
    return Quantized(x, _spread(b, scale, x, axis, block), _spread(b, zero, x, axis, block)).real()


@lowering("DynamicQuantizeLinear", family="kernel", declines=unless_float)
def dynamic_quantize_linear(b: Builder, x: Tensor) -> tuple[Tensor, ...]:
    x = low = high = b.store(x)
    # By rows first, which threads can share.
    for axes in (b.natural_order(x)[-1:], range(x.rank)):
        low, high = b.store_together(low.reduce("min", axes), high.reduce("max", axes))
    low, high = minimum(low.reshape(()), 0), maximum(high.reshape(()), 0)
    scale = where(equal(high, low), 1, (high - low) / 255)
    scale, zero = b.store_together(scale, saturated(-low / scale, b.number(0), np.dtype(np.uint8)))
    return saturated(x / scale, zero, np.dtype(np.uint8)), scale, zero


def _not_bytes(node: Node) -> str | None:
    operands = (node.inputs[0], node.inputs[3 if node.op_type.startswith("QLinear") else 1])
    are_bytes = all(x is not None and x.dtype in (np.uint8, np.int8) for x in operands)
    result = node.outputs[0]
    return None if are_bytes and result and result.dtype and result.dtype.kind in "iu" else "not 8-bit integers"


@lowering("MatMulInteger", family="kernel", declines=_not_bytes)
def matmul_integer(
    b: Builder, x: Tensor, y: Tensor, x_zero: Tensor | None = None, y_zero: Tensor | None = None
) -> Tensor:
    zeros = _spread(b, x_zero, x, None), _spread(b, y_zero, y, -1)
    return centred_product(x, y, *zeros)


@lowering("QLinearMatMul", family="kernel", declines=_not_bytes)
def qlinear_matmul(b: Builder, *inputs: Tensor) -> Tensor:
    x, x_scale, x_zero, y, y_scale, y_zero, scale, zero = inputs
    sums = matmul_integer(b, x, y, x_zero, y_zero)
    factor = x_scale.reshape(()) * _spread(b, y_scale, sums, -1) / scale.reshape(())
    return saturated(sums.cast(factor.dtype) * factor, zero.reshape(()), zero.dtype)


@lowering("ConvInteger", family="kernel", declines=_not_bytes)
def conv_integer(
    b: Builder,
    x: Tensor,
    w: Tensor,
    x_zero: Tensor | None = None,
    w_zero: Tensor | None = None,
    *,
    windows: Windows,
    group: int,
) -> Tensor:
    zeros = _spread(b, x_zero, x, None), _spread(b, w_zero, w, 0)
    return centred_convolution(x, w, *zeros, windows, group)


@lowering("QLinearConv", family="kernel", declines=_not_bytes)
def qlinear_conv(b: Builder, *inputs: Tensor, windows: Windows, group: int) -> Tensor:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, *bias = inputs
    sums = conv_integer(b, x, w, x_zero, w_zero, windows=windows, group=group)
    sums = sums + bias[0].cast(np.int32).along(1, sums.rank) if bias else sums
    factor = x_scale.reshape(()) * _spread(b, w_scale, sums, 1) / scale.reshape(())
    return saturated(sums.cast(factor.dtype) * factor, zero.reshape(()), zero.dtype)
