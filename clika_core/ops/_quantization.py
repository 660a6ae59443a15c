"""Quantizing, dequantizing, and the integer matrix operators."""

from typing import Any

import attrs
import numpy as np

from clika_core._element_types import element_type
from clika_core._ir.assumptions import Undecided
from clika_core._ir.dims import Dim, Sym, product
from clika_core._ir.loops.builder import Builder
from clika_core._ir.loops.expressions import walk
from clika_core._ir.loops.tensor import Quantized, Tensor, apply, equal, maximum, minimum, where
from clika_core._ir.nodes import Node
from clika_core._plugins.operators import Operator
from clika_core.ops._context import Context, Fact, Inferred, axis_of, common_type, only_floats, result
from clika_core.ops._convolution import convolved
from clika_core.ops._declining import unless_float, unless_integer
from clika_core.ops._linear_algebra import product_shape
from clika_core.ops._sliding import Windows
from clika_core.ops._zero_points import centred_convolution, centred_product


def _is_single(c: Context, parameter: Fact) -> bool:
    """Whether it has one element, also where the model leaves its length open. The lowering then sees sizes of 1."""
    return all(c.try_equal(size, 1) and c.resolve(size) == 1 for size in parameter.shape)


def per_tensor_or(c: Context, count: Dim, *parameters: Fact | None) -> None:
    """Each scale or zero point must be a single number, or a vector of `count`."""
    for parameter in parameters:
        if parameter is None or product(parameter.shape) == 1:
            continue
        is_vector = parameter.rank == 1 and c.try_equal(parameter.shape[0], count)
        if not (is_vector or _is_single(c, parameter)):
            raise Undecided


def _axis(c: Context, x: Fact, scale: Fact, zero_point: Fact | None, axis: int, block_size: int) -> int | None:
    """The axis along which the scale varies."""
    only_floats(scale)
    if block_size:
        axis = axis_of(axis, x.rank)
        blocks = x.shape[axis] // block_size
        expected = (*x.shape[:axis], blocks, *x.shape[axis + 1 :])
        whole = block_size > 0 and blocks * block_size == x.shape[axis]
        if not whole or any(p is not None and p.shape != expected for p in (scale, zero_point)):
            raise Undecided
        return axis
    if _is_single(c, scale):
        per_tensor_or(c, 1, zero_point)
        return None
    if not -x.rank <= axis < x.rank and isinstance(product(scale.shape), Sym):
        raise Undecided  # The axis does not matter in a run whose scale has one element.
    per_tensor_or(c, x.shape[axis_of(axis, x.rank)], scale, zero_point)
    return axis_of(axis, x.rank)


def infer_quantize_linear(
    c: Context,
    x: Fact,
    scale: Fact,
    zero_point: Fact | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
) -> Inferred:
    dtype = zero_point.dtype if zero_point is not None else element_type(output_dtype or 2)
    if x.dtype != scale.dtype or (output_dtype and element_type(output_dtype) != dtype):
        raise Undecided
    return result(dtype, x.shape, axis=_axis(c, x, scale, zero_point, axis, block_size), block=block_size)


def _not_to_small_integers(node: Node) -> str | None:
    x, y = node.inputs[0], node.outputs[0]
    assert x and y and y.dtype is not None
    is_known = x.dtype == np.float32 and y.dtype.kind in "iu" and y.dtype.itemsize <= 2
    return None if is_known else f"no generated kernel from {x.dtype} to {y.dtype}"


def _spread(b: Builder, parameter: Tensor | None, x: Tensor, axis: int | None, block: int = 0) -> Tensor:
    """A scale or zero point in a shape that broadcasts against `x`."""
    if parameter is None:
        return b.number(0, np.int32)
    if block:
        return parameter.repeat([block if i == axis else 1 for i in range(x.rank)], each=True)
    return parameter.reshape(()) if axis is None or parameter.shape in ((), (1,)) else parameter.along(axis, x.rank)


def _undoes(parts: Quantized, scale: Tensor, zero: Tensor) -> bool:
    is_ordinary = scale.expr.op == "const" and 1e-30 < scale.expr.payload < 1e30
    return is_ordinary and parts.scale.expr is scale.expr and parts.zero.cast(np.int32).expr is zero.cast(np.int32).expr


def saturated(steps: Tensor, zero: Tensor, dtype: np.dtype) -> Tensor:
    """Ties round to even before the zero point is added. NaN becomes the least value."""
    limits = np.iinfo(dtype)
    shifted = apply("round", steps) + zero.cast(steps.dtype)
    return minimum(where(shifted > limits.min, shifted, limits.min), limits.max).cast(np.int32).cast(dtype)


def lower_quantize_linear(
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


def infer_dequantize_linear(
    c: Context, x: Fact, scale: Fact, zero_point: Fact | None = None, *, axis: int = 1, block_size: int = 0
) -> Inferred:
    common_type(x, zero_point)
    return result(scale.dtype, x.shape, axis=_axis(c, x, scale, zero_point, axis, block_size), block=block_size)


def lower_dequantize_linear(
    b: Builder, x: Tensor, scale: Tensor, zero: Tensor | None = None, *, axis: int | None, block: int
) -> Tensor:
    return Quantized(x, _spread(b, scale, x, axis, block), _spread(b, zero, x, axis, block)).real()


def infer_dynamic_quantize_linear(c: Context, x: Fact) -> Inferred:
    return Inferred([(np.dtype(np.uint8), x.shape), (np.dtype(np.float32), ()), (np.dtype(np.uint8), ())])


def lower_dynamic_quantize_linear(b: Builder, x: Tensor) -> tuple[Tensor, ...]:
    x = low = high = b.store(x)
    # By rows first, which threads can share.
    for axes in (b.natural_order(x)[-1:], range(x.rank)):
        low, high = b.store_together(low.reduce("min", axes), high.reduce("max", axes))
    low, high = minimum(low.reshape(()), 0), maximum(high.reshape(()), 0)
    scale = where(equal(high, low), 1, (high - low) / 255)
    scale, zero = b.store_together(scale, saturated(-low / scale, b.number(0), np.dtype(np.uint8)))
    return saturated(x / scale, zero, np.dtype(np.uint8)), scale, zero


def infer_matmul_integer(
    c: Context, a: Fact, b: Fact, a_zero: Fact | None = None, b_zero: Fact | None = None
) -> Inferred:
    shape = product_shape(c, a.shape, b.shape)
    if min(a.rank, b.rank) < 2:
        raise Undecided
    common_type(a, a_zero)
    common_type(b, b_zero)
    per_tensor_or(c, 1, a_zero)
    per_tensor_or(c, shape[-1], b_zero)
    return result(np.int32, shape)


def _not_bytes(node: Node) -> str | None:
    operands = (node.inputs[0], node.inputs[3 if node.op_type.startswith("QLinear") else 1])
    are_bytes = all(x is not None and x.dtype in (np.uint8, np.int8) for x in operands)
    result = node.outputs[0]
    return None if are_bytes and result and result.dtype and result.dtype.kind in "iu" else "not 8-bit integers"


def lower_matmul_integer(
    b: Builder, x: Tensor, y: Tensor, x_zero: Tensor | None = None, y_zero: Tensor | None = None
) -> Tensor:
    zeros = _spread(b, x_zero, x, None), _spread(b, y_zero, y, -1)
    return centred_product(x, y, *zeros)


def infer_qlinear_matmul(
    c: Context, a: Fact, a_scale: Fact, a_zero: Fact, b: Fact, b_scale: Fact, b_zero: Fact, scale: Fact, zero: Fact
) -> Inferred:
    ((_, shape),) = infer_matmul_integer(c, a, b, a_zero, b_zero).outputs
    only_floats(a_scale, b_scale, scale)
    per_tensor_or(c, 1, a_scale, scale, zero)
    per_tensor_or(c, shape[-1], b_scale)
    return result(zero.dtype, shape)


def lower_qlinear_matmul(b: Builder, *inputs: Tensor) -> Tensor:
    x, x_scale, x_zero, y, y_scale, y_zero, scale, zero = inputs
    sums = lower_matmul_integer(b, x, y, x_zero, y_zero)
    factor = x_scale.reshape(()) * _spread(b, y_scale, sums, -1) / scale.reshape(())
    return saturated(sums.cast(factor.dtype) * factor, zero.reshape(()), zero.dtype)


def infer_conv_integer(
    c: Context, x: Fact, w: Fact, x_zero: Fact | None = None, w_zero: Fact | None = None, **attributes: Any
) -> Inferred:
    shape, resolved = convolved(c, x, w, **attributes)
    common_type(x, x_zero)
    common_type(w, w_zero)
    per_tensor_or(c, 1, x_zero)
    per_tensor_or(c, shape[1], w_zero)
    return result(np.int32, shape, **resolved)


def lower_conv_integer(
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


def infer_qlinear_conv(
    c: Context,
    x: Fact,
    x_scale: Fact,
    x_zero: Fact,
    w: Fact,
    w_scale: Fact,
    w_zero: Fact,
    scale: Fact,
    zero: Fact,
    bias: Fact | None = None,
    **attributes: Any,
) -> Inferred:
    sums = infer_conv_integer(c, x, w, x_zero, w_zero, **attributes)
    ((_, shape),) = sums.outputs
    only_floats(x_scale, w_scale, scale)
    per_tensor_or(c, 1, x_scale, scale, zero)
    per_tensor_or(c, shape[1], w_scale)
    c.require_shape(bias, shape[1:2])
    return result(zero.dtype, shape, **sums.resolved)


def lower_qlinear_conv(b: Builder, *inputs: Tensor, windows: Windows, group: int) -> Tensor:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, *bias = inputs
    sums = lower_conv_integer(b, x, w, x_zero, w_zero, windows=windows, group=group)
    sums = sums + bias[0].cast(np.int32).along(1, sums.rank) if bias else sums
    factor = x_scale.reshape(()) * _spread(b, w_scale, sums, 1) / scale.reshape(())
    return saturated(sums.cast(factor.dtype) * factor, zero.reshape(()), zero.dtype)


OPERATORS = [
    Operator(
        "QuantizeLinear", shape=infer_quantize_linear, lower=lower_quantize_linear, declines=_not_to_small_integers
    ),
    Operator("DequantizeLinear", shape=infer_dequantize_linear, lower=lower_dequantize_linear, declines=unless_integer),
    Operator(
        "DynamicQuantizeLinear",
        shape=infer_dynamic_quantize_linear,
        lower=lower_dynamic_quantize_linear,
        declines=unless_float,
        fuses_as="kernel",
    ),
    Operator(
        "MatMulInteger", shape=infer_matmul_integer, lower=lower_matmul_integer, declines=_not_bytes, fuses_as="kernel"
    ),
    Operator(
        "QLinearMatMul", shape=infer_qlinear_matmul, lower=lower_qlinear_matmul, declines=_not_bytes, fuses_as="kernel"
    ),
    Operator("ConvInteger", shape=infer_conv_integer, lower=lower_conv_integer, declines=_not_bytes, fuses_as="kernel"),
    Operator("QLinearConv", shape=infer_qlinear_conv, lower=lower_qlinear_conv, declines=_not_bytes, fuses_as="kernel"),
    Operator(
        "QuantizeLinear",
        domain="com.microsoft",
        shape=infer_quantize_linear,
        lower=lower_quantize_linear,
        declines=_not_to_small_integers,
    ),
    Operator(
        "DequantizeLinear",
        domain="com.microsoft",
        shape=infer_dequantize_linear,
        lower=lower_dequantize_linear,
        declines=unless_integer,
    ),
]
