"""Operators on quantized tensors."""

from typing import Any

import numpy as np

from clika_core._ir.assumptions import Undecided
from clika_core._ir.dims import Dim, product
from clika_core.ops._context import (
    Context,
    Fact,
    Inferred,
    axis_of,
    common_type,
    element_type,
    only_floats,
    result,
    rule,
)
from clika_core.ops._rules.convolutions import convolved
from clika_core.ops._rules.matrices import product_shape


def per_tensor_or(c: Context, count: Dim, *parameters: Fact | None) -> None:
    """Each scale or zero point must be a single number, or a vector of `count`."""
    for parameter in parameters:
        if parameter is None or product(parameter.shape) == 1:
            continue
        if parameter.rank != 1 or not c.try_equal(parameter.shape[0], count):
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
    if product(scale.shape) == 1:
        per_tensor_or(c, 1, zero_point)
        return None
    per_tensor_or(c, x.shape[axis_of(axis, x.rank)], scale, zero_point)
    return axis_of(axis, x.rank)


@rule("QuantizeLinear")
def quantize_linear(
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


@rule("DequantizeLinear")
def dequantize_linear(
    c: Context, x: Fact, scale: Fact, zero_point: Fact | None = None, *, axis: int = 1, block_size: int = 0
) -> Inferred:
    common_type(x, zero_point)
    return result(scale.dtype, x.shape, axis=_axis(c, x, scale, zero_point, axis, block_size), block=block_size)


@rule("DynamicQuantizeLinear")
def dynamic_quantize_linear(c: Context, x: Fact) -> Inferred:
    return Inferred([(np.dtype(np.uint8), x.shape), (np.dtype(np.float32), ()), (np.dtype(np.uint8), ())])


@rule("MatMulInteger")
def matmul_integer(c: Context, a: Fact, b: Fact, a_zero: Fact | None = None, b_zero: Fact | None = None) -> Inferred:
    shape = product_shape(c, a.shape, b.shape)
    if min(a.rank, b.rank) < 2:
        raise Undecided
    common_type(a, a_zero)
    common_type(b, b_zero)
    per_tensor_or(c, 1, a_zero)
    per_tensor_or(c, shape[-1], b_zero)
    return result(np.int32, shape)


@rule("QLinearMatMul")
def qlinear_matmul(
    c: Context, a: Fact, a_scale: Fact, a_zero: Fact, b: Fact, b_scale: Fact, b_zero: Fact, scale: Fact, zero: Fact
) -> Inferred:
    ((_, shape),) = matmul_integer(c, a, b, a_zero, b_zero).outputs
    only_floats(a_scale, b_scale, scale)
    per_tensor_or(c, 1, a_scale, scale, zero)
    per_tensor_or(c, shape[-1], b_scale)
    return result(zero.dtype, shape)


@rule("ConvInteger")
def conv_integer(
    c: Context, x: Fact, w: Fact, x_zero: Fact | None = None, w_zero: Fact | None = None, **attributes: Any
) -> Inferred:
    shape, resolved = convolved(c, x, w, **attributes)
    common_type(x, x_zero)
    common_type(w, w_zero)
    per_tensor_or(c, 1, x_zero)
    per_tensor_or(c, shape[1], w_zero)
    return result(np.int32, shape, **resolved)


@rule("QLinearConv")
def qlinear_conv(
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
    sums = conv_integer(c, x, w, x_zero, w_zero, **attributes)
    ((_, shape),) = sums.outputs
    only_floats(x_scale, w_scale, scale)
    per_tensor_or(c, 1, x_scale, scale, zero)
    per_tensor_or(c, shape[1], w_scale)
    c.require_shape(bias, shape[1:2])
    return result(zero.dtype, shape, **sums.resolved)
