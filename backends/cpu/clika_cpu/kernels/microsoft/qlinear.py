"""Operators on quantized tensors that mean: dequantize, apply the standard operator, quantize."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from clika_core.backend import Array, invalid
from clika_cpu.kernels.activations import leaky_relu, sigmoid
from clika_cpu.kernels.arguments import single
from clika_cpu.kernels.elementwise import where
from clika_cpu.kernels.microsoft import microsoft_kernel
from clika_cpu.kernels.pooling import average_pool, global_average_pool
from clika_cpu.kernels.quantization import dequantize_linear, quantize_linear
from clika_cpu.kernels.refusals import only_attributes
from clika_cpu.kernels.shapes import concat
from clika_cpu.kernels.softmax import softmax

microsoft_kernel("QuantizeLinear")(quantize_linear)
microsoft_kernel("DequantizeLinear")(dequantize_linear)


def through_floats(function: Callable[..., Array], arity: int, /, *inputs: Any, **attributes: Any) -> Array:
    """`inputs` has each tensor with its scale and zero point, then the output's. A last zero point may be missing."""
    if len(inputs) not in (3 * arity + 1, 3 * arity + 2):
        raise invalid(
            f"expected {arity} tensors with scales and zero points, then the output's; found {len(inputs)} inputs"
        )
    scale, zero, *_ = *inputs[3 * arity :], None
    tensors, scales, zeros = (inputs[first : 3 * arity : 3] for first in range(3))
    y = function(*map(dequantize_linear, tensors, (single("a scale", s) for s in scales), zeros), **attributes)
    return quantize_linear(
        np.asarray(y), single("a scale", scale), np.zeros((), inputs[0].dtype) if zero is None else zero
    )


def _softmax(x: Array, *, opset: int, axis: int = -1) -> Array:
    return softmax(x, axis=axis, flatten=opset < 13)


def _pooled(pool: Callable[..., Array], x: Array, *, channels_last: int = 0, **geometry: Any) -> Array:
    return np.moveaxis(pool(np.moveaxis(x, -1, 1), **geometry), 1, -1) if channels_last else pool(x, **geometry)


POOL_ATTRIBUTES = ("auto_pad", "ceil_mode", "channels_last", "count_include_pad", "kernel_shape", "pads", "strides")
# By operator: the function on floats, the count of its inputs, and its attributes.
OPERATORS: dict[str, tuple[Callable[..., Array], int, tuple[str, ...]]] = {
    "QLinearAdd": (np.add, 2, ()),
    "QLinearMul": (np.multiply, 2, ()),
    "QLinearSigmoid": (sigmoid, 1, ()),
    "QLinearLeakyRelu": (leaky_relu, 1, ("alpha",)),
    "QLinearSoftmax": (_softmax, 1, ("axis", "opset")),
    "QLinearAveragePool": (functools.partial(_pooled, average_pool), 1, POOL_ATTRIBUTES),
    "QLinearGlobalAveragePool": (functools.partial(_pooled, global_average_pool), 1, ("channels_last",)),
}

for _op_type, (_function, _arity, _attributes) in OPERATORS.items():
    microsoft_kernel(_op_type, declines=only_attributes(*_attributes))(
        functools.partial(through_floats, _function, _arity)
    )


@microsoft_kernel("QLinearConcat")
def qlinear_concat(y_scale: Array, y_zero: Array, *inputs: Array, axis: int) -> Array:
    return through_floats(concat, len(inputs) // 3, *inputs, y_scale, y_zero, axis=axis)


@microsoft_kernel("QLinearWhere")
def qlinear_where(condition: Array, *inputs: Array) -> Array:
    return through_floats(functools.partial(where, condition), 2, *inputs)
