"""ONNX Runtime's operators on quantized tensors, most of which mean: dequantize, compute, quantize."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from clika_core._ir import dims
from clika_core._ir.assumptions import Undecided
from clika_core.ops._context import Context, Fact, Inferred, axis_of, only_floats, only_integers, result, rule
from clika_core.ops._rules import convolutions, elementwise, quantized, reductions, views

FLOAT32 = np.dtype(np.float32)

rule("QuantizeLinear", domain="com.microsoft")(quantized.quantize_linear)
rule("DequantizeLinear", domain="com.microsoft")(quantized.dequantize_linear)


def _through_floats(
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


def dequantized(c: Context, x: Fact | None, scale: Fact | None, zero: Fact | None) -> Fact:
    """Bytes with one scale, as floats."""
    if x is None:
        raise Undecided
    _check_parameters(c, x.dtype, scale, zero)
    return Fact(FLOAT32, x.shape, x.value)


def _check_parameters(c: Context, dtype: np.dtype, scale: Fact | None, zero: Fact | None) -> None:
    if dtype not in (np.uint8, np.int8) or scale is None or scale.dtype != FLOAT32 or (zero and zero.dtype != dtype):
        raise Undecided
    quantized.per_tensor_or(c, 1, scale, zero)


@rule("QLinearAdd", "QLinearMul", domain="com.microsoft")
def arithmetic(c: Context, *inputs: Fact | None) -> Inferred:
    return _through_floats(c, elementwise.arithmetic, 2, inputs)


@rule("QLinearSigmoid", domain="com.microsoft")
def sigmoid(c: Context, *inputs: Fact | None) -> Inferred:
    return _through_floats(c, elementwise.unary, 1, inputs)


@rule("QLinearLeakyRelu", domain="com.microsoft")
def leaky_relu(c: Context, *inputs: Fact | None, alpha: float = 0.01) -> Inferred:
    return _through_floats(c, elementwise.unary, 1, inputs, alpha=alpha)


@rule("QLinearSoftmax", domain="com.microsoft")
def softmax(c: Context, *inputs: Fact | None, opset: int, axis: int = -1) -> Inferred:
    return _through_floats(c, reductions.softmax, 1, inputs, axis=axis, flatten=opset < 13)


@rule("QLinearConcat", domain="com.microsoft")
def concat(c: Context, scale: Fact, zero: Fact, *inputs: Fact | None, axis: int) -> Inferred:
    return _through_floats(c, views.concat, len(inputs) // 3, (*inputs, scale, zero), axis=axis)


@rule("QLinearAveragePool", domain="com.microsoft")
def average_pool(c: Context, *inputs: Fact | None, channels_last: int = 0, **geometry: Any) -> Inferred:
    if channels_last:
        raise Undecided
    return _through_floats(c, convolutions.average_pool, 1, inputs, **geometry)


@rule("QLinearGlobalAveragePool", domain="com.microsoft")
def global_average_pool(c: Context, *inputs: Fact | None, channels_last: int = 0) -> Inferred:
    def pooled(c: Context, x: Fact) -> Inferred:
        if x.rank < 3:
            raise Undecided
        axes = tuple(range(1, x.rank - 1) if channels_last else range(2, x.rank))
        return result(x.dtype, [1 if axis in axes else size for axis, size in enumerate(x.shape)], axes=axes)

    return _through_floats(c, pooled, 1, inputs)


@rule("GatherBlockQuantized", domain="com.microsoft")
def gather_block_quantized(
    c: Context,
    data: Fact,
    indices: Fact,
    scales: Fact,
    zeros: Fact | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Inferred:
    """Described only for a table of packed bytes with its blocks along the rows, as embeddings have them."""
    only_integers(indices)
    only_floats(scales)
    is_table = data.rank == 2 and (axis_of(gather_axis, 2), axis_of(quantize_axis, 2)) == (0, 1)
    are_bytes = all(x is None or x.dtype == np.uint8 for x in (data, zeros))
    if not (is_table and are_bytes and bits in (2, 4, 8) and block_size > 0):
        raise Undecided
    rows, width = c.fix(data.shape[0]), c.fix(data.shape[1]) * 8 // bits
    blocks = dims.ceildiv(width, block_size)
    if rows == 0 or scales.shape != (rows, blocks):
        raise Undecided
    c.require_shape(zeros, (rows, dims.ceildiv(blocks * bits, 8)))
    return result(scales.dtype, (*indices.shape, width), bits=bits, block=block_size)
