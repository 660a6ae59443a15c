"""Products of 8-bit integers, fused with their scaling."""

from typing import Any

import attrs
import numpy as np

from clika_core._ir.assumptions import Undecided
from clika_core._ir.loops.builder import Builder
from clika_core._ir.loops.tensor import Tensor
from clika_core._ir.nodes import Node
from clika_core._plugins.kernels import Decline
from clika_core._plugins.operators import Operator
from clika_core.ops._context import Context, Fact, Inferred, check, only_floats, result
from clika_core.ops._microsoft import DOMAIN
from clika_core.ops._microsoft.fused import with_bias
from clika_core.ops._quantization import (
    infer_matmul_integer,
    lower_dynamic_quantize_linear,
    lower_matmul_integer,
    lower_quantize_linear,
    per_tensor_or,
)
from clika_core.ops._recurrent import infer_lstm


def infer_matmul_integer_to_float(
    c: Context,
    a: Fact,
    b: Fact,
    a_scale: Fact,
    b_scale: Fact,
    a_zero: Fact | None = None,
    b_zero: Fact | None = None,
    bias: Fact | None = None,
) -> Inferred:
    only_floats(a_scale, b_scale, bias)
    ((_, shape),) = infer_matmul_integer(c, a, b, a_zero, b_zero).outputs
    per_tensor_or(c, 1, a_scale)
    per_tensor_or(c, shape[-1], b_scale)
    c.require_shape(bias, shape[-1:])
    return result(a_scale.dtype, shape)


def unless_byte_weights(position: int, *activations: type) -> Decline:
    """For a product of the first input, in one of those types or else in bytes, with the weights at `position`."""

    def declines(node: Node) -> str | None:
        x, w = node.inputs[0], node.inputs[position]
        assert x is not None and w is not None
        if w.constant is None or w.constant.ndim != 2:
            return "its weights are not one constant matrix"
        are_bytes = x.dtype in (activations or (np.uint8, np.int8)) and w.dtype in (np.uint8, np.int8)
        return None if are_bytes else "not 8-bit integers"

    return declines


def lower_matmul_integer_to_float(
    b: Builder,
    x: Tensor,
    y: Tensor,
    x_scale: Tensor,
    y_scale: Tensor,
    x_zero: Tensor | None = None,
    y_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    sums = lower_matmul_integer(b, x, y, x_zero, y_zero)
    return with_bias(sums.cast(x_scale.dtype) * (x_scale.reshape(()) * y_scale.along(-1, 1)), bias)


def infer_dynamic_quantize_matmul(
    c: Context, a: Fact, b: Fact, b_scale: Fact, b_zero: Fact | None = None, bias: Fact | None = None
) -> Inferred:
    if a.dtype != np.float32:
        raise Undecided
    quantized, scale = attrs.evolve(a, dtype=np.dtype(np.uint8)), attrs.evolve(a, shape=())
    return infer_matmul_integer_to_float(c, quantized, b, scale, b_scale, None, b_zero, bias)


def lower_dynamic_quantize_matmul(
    b: Builder, x: Tensor, y: Tensor, y_scale: Tensor, y_zero: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    integers, scale, zero = lower_dynamic_quantize_linear(b, x)
    return lower_matmul_integer_to_float(b, integers, y, scale, y_scale, zero, y_zero, bias)


def infer_qgemm(
    c: Context,
    a: Fact,
    a_scale: Fact,
    a_zero: Fact,
    b: Fact,
    b_scale: Fact,
    b_zero: Fact,
    bias: Fact | None = None,
    scale: Fact | None = None,
    zero: Fact | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Inferred:
    check(a.rank == b.rank == 2, f"A and B must have rank 2, found {a.rank} and {b.rank}")
    if a_scale.dtype != np.float32 or (bias is not None and bias.dtype != np.int32):
        raise Undecided
    only_floats(a_scale, scale)
    a, b = (attrs.evolve(x, shape=x.shape[::-1]) if turn else x for x, turn in ((a, transA), (b, transB)))
    ((_, shape),) = infer_matmul_integer_to_float(c, a, b, a_scale, b_scale, a_zero, b_zero).outputs
    c.broadcast_to(bias, shape)
    per_tensor_or(c, 1, scale, zero)
    dtype = np.float32 if scale is None else np.uint8 if zero is None else zero.dtype
    return result(dtype, shape, alpha=alpha, transposed=(bool(transA), bool(transB)))


def _unusual_qgemm(node: Node) -> str | None:
    y = node.outputs[0]
    is_known = y is not None and y.dtype in (np.float32, np.uint8, np.int8)
    return unless_byte_weights(3)(node) if is_known else "not 8-bit integers"


def lower_qgemm(
    b: Builder,
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    y: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
    bias: Tensor | None = None,
    scale: Tensor | None = None,
    zero: Tensor | None = None,
    *,
    alpha: float,
    transposed: tuple[bool, bool],
) -> Tensor:
    x, y = (matrix.transpose((1, 0)) if turn else matrix for matrix, turn in zip((x, y), transposed, strict=True))
    sums = with_bias(lower_matmul_integer(b, x, y, x_zero, y_zero), bias)
    real = sums.cast(np.float32) * (x_scale.reshape(()) * alpha * y_scale.along(-1, 1))
    return real if scale is None else lower_quantize_linear(b, real, scale, zero, axis=None, block=0)


def infer_quantized_lstm(c: Context, x: Fact, w: Fact, r: Fact, *others: Fact | None, **attributes: Any) -> Inferred:
    """Its weights are bytes, and are transposed. Each has a scale and a zero point for a direction or a column."""
    if len(others) != 9 or w.rank != 3 or r.rank != 3:
        raise Undecided
    for grid in others[5:]:
        if grid is None or grid.shape not in (r.shape[:1], (r.shape[0], r.shape[2])):
            raise Undecided
    w, r = (attrs.evolve(m, dtype=x.dtype, shape=(m.shape[0], m.shape[2], m.shape[1])) for m in (w, r))
    return infer_lstm(c, x, w, r, *others[:5], **attributes)


OPERATORS = [
    Operator("DynamicQuantizeLSTM", domain=DOMAIN, shape=infer_quantized_lstm),
    Operator(
        "MatMulIntegerToFloat",
        domain=DOMAIN,
        shape=infer_matmul_integer_to_float,
        lower=lower_matmul_integer_to_float,
        declines=unless_byte_weights(1),
        fuses_as="kernel",
    ),
    Operator(
        "DynamicQuantizeMatMul",
        domain=DOMAIN,
        shape=infer_dynamic_quantize_matmul,
        lower=lower_dynamic_quantize_matmul,
        declines=unless_byte_weights(1, np.float32),
        fuses_as="kernel",
    ),
    Operator("QGemm", domain=DOMAIN, shape=infer_qgemm, lower=lower_qgemm, declines=_unusual_qgemm, fuses_as="kernel"),
]
