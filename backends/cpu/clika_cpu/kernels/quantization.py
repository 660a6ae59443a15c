"""Linear quantization, and the products that work on quantized tensors."""

from typing import Any

import numpy as np

from clika_core.backend import Array, element_type, invalid
from clika_cpu.kernels.arguments import (
    along,
    checked_axis,
    require_broadcast,
    require_same_type,
    require_shape,
    single,
)
from clika_cpu.kernels.casts import convert
from clika_cpu.kernels.convolution import conv
from clika_cpu.kernels.linear_algebra import matmul
from clika_cpu.kernels.numerics import extremes, is_float, is_integer, widened
from clika_cpu.kernels.registry import kernel


def _spread(name: str, parameter: Array, x: Array, axis: int, block_size: int = 0) -> Array:
    """A scale or a zero point per tensor, per axis or per block, shaped to broadcast against `x`."""
    if block_size < 0:
        raise invalid(f"block_size must not be negative, found {block_size}")
    if parameter.size == 1 and (parameter.ndim <= 1 or not block_size):
        return parameter.reshape(())
    axis = checked_axis(axis, x.ndim)
    size = x.shape[axis]
    if not block_size:
        require_shape(name, parameter, [size])
        return along(parameter, axis, x.ndim)
    require_shape(name, parameter, [*x.shape[:axis], -(-size // block_size), *x.shape[axis + 1 :]])
    return parameter.take(np.arange(size) // block_size, axis)


def _quantized(steps: Array, zero_point: Array, saturate: int = 1) -> Array:
    """A count of steps from the zero point, in the type of that."""
    dtype = zero_point.dtype
    if is_float(dtype):
        offset = widened(zero_point)
        return convert(np.where(offset == 0, steps, steps + offset), dtype, saturate)  # adding 0 would lose a -0
    least, most = extremes(dtype)
    # Rounding comes first, or an odd zero point would send ties the other way. NaN becomes the least value.
    return convert(np.fmin(np.fmax(np.rint(steps) + widened(zero_point), least), most), dtype)


@kernel("QuantizeLinear")
def quantize_linear(
    x: Array,
    scale: Array,
    zero_point: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Array:
    dtype = element_type(output_dtype) if output_dtype else np.dtype(np.uint8)
    if zero_point is None:
        zero_point = np.zeros((), dtype)
    elif output_dtype and zero_point.dtype != dtype:
        raise invalid(f"output_dtype is {dtype}, but the zero point is {zero_point.dtype}")
    working = element_type(precision) if precision else _division_type(scale.dtype)
    steps = convert(x, working) / _spread("the scale", convert(scale, working), x, axis, block_size)
    return _quantized(widened(steps), _spread("the zero point", zero_point, x, axis, block_size), saturate)


def _division_type(scale_type: np.dtype) -> np.dtype:
    """The scale's own type, unless that cannot hold a quotient."""
    if is_integer(scale_type):
        return np.dtype(np.float64)
    return np.dtype(np.float32) if scale_type.itemsize == 1 else scale_type


@kernel("DequantizeLinear")
def dequantize_linear(
    x: Array,
    scale: Array,
    zero_point: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Array:
    require_same_type(x, zero_point)
    steps = x.astype(np.float32)
    if zero_point is not None:
        steps -= _spread("the zero point", zero_point.astype(np.float32), x, axis, block_size)
    steps *= _spread("the scale", widened(scale), x, axis, block_size)
    return convert(steps, element_type(output_dtype) if output_dtype else scale.dtype)


@kernel("DynamicQuantizeLinear")
def dynamic_quantize_linear(x: Array) -> tuple[Array, Array, Array]:
    low, high = x.min(initial=0), x.max(initial=0)
    scale = np.asarray(1 if high == low else (high - low) / 255, np.float32)
    zero_point = _quantized(-low / scale, np.zeros((), np.uint8))
    return _quantized(x / scale, zero_point), scale, zero_point


def _centred(x: Array, zero_point: Array | None) -> Array:
    """In float64, where BLAS multiplies bytes and adds up the products exactly."""
    require_same_type(x, zero_point)
    return x.astype(np.float64) - (0 if zero_point is None else zero_point.astype(np.float64))


def _as_int32(sums: Array) -> Array:
    """An overflow wraps, as it does in a 32-bit accumulator."""
    return sums.astype(np.int64).astype(np.int32)


def _per_line(name: str, parameter: Array, matrix: Array, summed_axis: int) -> Array:
    """A scale or a zero point per tensor, per row of the left factor or per column of the right one."""
    if parameter.size == 1:
        return parameter.reshape(())
    if parameter.ndim == 1 and summed_axis == -1:
        parameter = parameter[:, None]
    shape = list(matrix.shape)
    shape[max(summed_axis, -matrix.ndim)] = 1
    require_broadcast(name, parameter, shape)
    return parameter


def _centred_product(a: Array, b: Array, a_zero: Array | None, b_zero: Array | None) -> Array:
    a_zero = None if a_zero is None else _per_line("a_zero_point", a_zero, a, -1)
    b_zero = None if b_zero is None else _per_line("b_zero_point", b_zero, b, -2)
    return matmul(_centred(a, a_zero), _centred(b, b_zero))


def _requantized(sums: Array, left_scale: Array, right_scale: Array, scale: Array, zero_point: Array) -> Array:
    factor = widened(left_scale) * widened(right_scale) / widened(scale)
    return _quantized(sums.astype(np.float32) * factor, zero_point)


@kernel("MatMulInteger")
def matmul_integer(a: Array, b: Array, a_zero: Array | None = None, b_zero: Array | None = None) -> Array:
    return _as_int32(_centred_product(a, b, a_zero, b_zero))


@kernel("QLinearMatMul")
def qlinear_matmul(
    a: Array, a_scale: Array, a_zero: Array, b: Array, b_scale: Array, b_zero: Array, y_scale: Array, y_zero: Array
) -> Array:
    sums = _centred_product(a, b, a_zero, b_zero)
    # The scales line up with the product of matrices, from which a vector factor drops an axis.
    dropped = [axis for axis, factor in ((-2, a), (-1, b)) if factor.ndim == 1]
    product = np.expand_dims(sums, dropped)
    scales = _per_line("a_scale", a_scale, a, -1), _per_line("b_scale", b_scale, b, -2)
    y_scale, y_zero = _per_line("y_scale", y_scale, product, -1), _per_line("y_zero_point", y_zero, product, -1)
    return _requantized(product, *scales, y_scale, y_zero).reshape(sums.shape)


@kernel("ConvInteger")
def conv_integer(
    x: Array, w: Array, x_zero: Array | None = None, w_zero: Array | None = None, **geometry: Any
) -> Array:
    x_zero = None if x_zero is None else single("x_zero_point", x_zero)
    w_zero = None if w_zero is None else _spread("w_zero_point", w_zero, w, 0)
    return _as_int32(conv(_centred(x, x_zero), _centred(w, w_zero), **geometry))


@kernel("QLinearConv")
def qlinear_conv(
    x: Array,
    x_scale: Array,
    x_zero: Array,
    w: Array,
    w_scale: Array,
    w_zero: Array,
    y_scale: Array,
    y_zero: Array,
    bias: Array | None = None,
    **geometry: Any,
) -> Array:
    sums = conv_integer(x, w, x_zero, w_zero, **geometry)
    if bias is not None:
        require_shape("the bias", bias, [len(w)])
        sums += along(bias, 1, sums.ndim)
    scales = single("x_scale", x_scale), _spread("w_scale", w_scale, sums, 1), single("y_scale", y_scale)
    return _requantized(sums, *scales, single("y_zero_point", y_zero))
