"""Operators on quantized tensors that mean: dequantize, compute, quantize."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from clika_core._ir.assumptions import Undecided
from clika_core._ir.loops.builder import Builder
from clika_core._ir.loops.tensor import Tensor
from clika_core._plugins.operators import Operator
from clika_core.ops._activations import lower_leaky_relu, lower_sigmoid
from clika_core.ops._context import Context, Fact, Inferred, result
from clika_core.ops._elementwise import infer_arithmetic, infer_unary
from clika_core.ops._microsoft import DOMAIN
from clika_core.ops._pooling import infer_average_pool, lower_average_pool
from clika_core.ops._quantization import lower_dequantize_linear, lower_quantize_linear, per_tensor_or
from clika_core.ops._reductions import lower_reduce_mean
from clika_core.ops._shapes import infer_concat
from clika_core.ops._softmax import infer_softmax, lower_softmax

FLOAT32 = np.dtype(np.float32)


def _check_parameters(c: Context, dtype: np.dtype, scale: Fact | None, zero: Fact | None) -> None:
    if dtype not in (np.uint8, np.int8) or scale is None or scale.dtype != FLOAT32 or (zero and zero.dtype != dtype):
        raise Undecided
    per_tensor_or(c, 1, scale, zero)


def dequantized(c: Context, x: Fact | None, scale: Fact | None, zero: Fact | None) -> Fact:
    """Bytes with one scale, as floats."""
    if x is None:
        raise Undecided
    _check_parameters(c, x.dtype, scale, zero)
    return Fact(FLOAT32, x.shape, x.value)


def _infer_through_floats(
    c: Context, inner: Callable[..., Inferred], arity: int, inputs: Sequence[Fact | None], **attributes: Any
) -> Inferred:
    """`inputs` has each tensor with its scale and zero point, then the output's. A last zero point may be missing."""
    if arity < 1 or len(inputs) not in (3 * arity + 1, 3 * arity + 2) or inputs[0] is None:
        raise Undecided
    scale, zero, *_ = *inputs[3 * arity :], None
    dtype = (zero or inputs[0]).dtype
    _check_parameters(c, dtype, scale, zero)
    reals = [dequantized(c, *inputs[first : first + 3]) for first in range(0, 3 * arity, 3)]
    inferred = inner(c, *reals, **attributes)
    return result(dtype, inferred.outputs[0][1], **inferred.resolved)


def infer_qlinear_arithmetic(c: Context, *inputs: Fact | None) -> Inferred:
    return _infer_through_floats(c, infer_arithmetic, 2, inputs)


def _lower_through_floats(inner: Callable[..., Tensor], b: Builder, /, *inputs: Any, **resolved: Any) -> Tensor:
    """`inputs` has each tensor with its scale and zero point, then the output's."""
    end = len(inputs) // 3 * 3
    reals = [lower_dequantize_linear(b, *inputs[i : i + 3], axis=None, block=0) for i in range(0, end, 3)]
    return lower_quantize_linear(b, inner(b, *reals, **resolved), *inputs[end:], axis=None, block=0)


def infer_qlinear_sigmoid(c: Context, *inputs: Fact | None) -> Inferred:
    return _infer_through_floats(c, infer_unary, 1, inputs)


def infer_qlinear_leaky_relu(c: Context, *inputs: Fact | None, alpha: float = 0.01) -> Inferred:
    return _infer_through_floats(c, infer_unary, 1, inputs, alpha=alpha)


def infer_qlinear_softmax(c: Context, *inputs: Fact | None, opset: int, axis: int = -1) -> Inferred:
    return _infer_through_floats(c, infer_softmax, 1, inputs, axis=axis, flatten=opset < 13)


def infer_qlinear_average_pool(c: Context, *inputs: Fact | None, channels_last: int = 0, **geometry: Any) -> Inferred:
    if channels_last:
        raise Undecided
    return _infer_through_floats(c, infer_average_pool, 1, inputs, **geometry)


def infer_qlinear_global_average_pool(c: Context, *inputs: Fact | None, channels_last: int = 0) -> Inferred:
    def pooled(c: Context, x: Fact) -> Inferred:
        if x.rank < 3:
            raise Undecided
        axes = tuple(range(1, x.rank - 1) if channels_last else range(2, x.rank))
        return result(x.dtype, [1 if axis in axes else size for axis, size in enumerate(x.shape)], axes=axes)

    return _infer_through_floats(c, pooled, 1, inputs)


def infer_qlinear_concat(c: Context, scale: Fact, zero: Fact, *inputs: Fact | None, axis: int) -> Inferred:
    return _infer_through_floats(c, infer_concat, len(inputs) // 3, (*inputs, scale, zero), axis=axis)


def lower_qlinear_concat(b: Builder, scale: Tensor, zero: Tensor, *inputs: Tensor, axis: int) -> Tensor:
    parts = [
        _lower_through_floats(lambda b, x: x, b, *inputs[i : i + 3], scale, zero) for i in range(0, len(inputs), 3)
    ]
    return b.concatenate([part for part in parts if part.shape[axis] != 0], axis)


def _on_floats(op_type: str, shape: Callable[..., Inferred], lower: Callable[..., Tensor], **fields: Any) -> Operator:
    """`lower` works on the dequantized inputs."""
    return Operator(op_type, DOMAIN, shape=shape, lower=functools.partial(_lower_through_floats, lower), **fields)


OPERATORS = [
    _on_floats("QLinearAdd", infer_qlinear_arithmetic, lambda b, x, y: x + y),
    _on_floats("QLinearMul", infer_qlinear_arithmetic, lambda b, x, y: x * y),
    _on_floats("QLinearSigmoid", infer_qlinear_sigmoid, lower_sigmoid),
    _on_floats("QLinearLeakyRelu", infer_qlinear_leaky_relu, lower_leaky_relu),
    _on_floats("QLinearSoftmax", infer_qlinear_softmax, lower_softmax, fuses_as="reduce"),
    _on_floats("QLinearAveragePool", infer_qlinear_average_pool, lower_average_pool, fuses_as="kernel"),
    _on_floats("QLinearGlobalAveragePool", infer_qlinear_global_average_pool, lower_reduce_mean, fuses_as="reduce"),
    Operator("QLinearConcat", DOMAIN, shape=infer_qlinear_concat, lower=lower_qlinear_concat, fuses_as="kernel"),
]
