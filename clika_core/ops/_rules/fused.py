"""ONNX Runtime's fusions of activations, products and convolutions."""

from typing import Any

import attrs
import numpy as np

from clika_core._ir.assumptions import Undecided
from clika_core.ops._context import Context, Fact, Inferred, check, only_floats, result, rule
from clika_core.ops._rules.convolutions import conv
from clika_core.ops._rules.matrices import gemm, product_shape
from clika_core.ops._rules.quantized import matmul_integer, per_tensor_or


@rule("Gelu", "BiasGelu", "FastGelu", "QuickGelu", domain="com.microsoft")
def gelu(c: Context, x: Fact, bias: Fact | None = None, **attributes: Any) -> Inferred:
    only_floats(x, bias)
    c.require_shape(bias, x.shape[-1:])
    return result(x.dtype, x.shape, **attributes)


@rule("FusedMatMul", "TransposeMatMul", domain="com.microsoft")
def fused_matmul(
    c: Context,
    a: Fact,
    b: Fact,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Inferred:
    only_floats(a, b)
    orders = _factor_order(a.rank, transA, transBatchA), _factor_order(b.rank, transB, transBatchB)
    shapes = (tuple(x.shape[axis] for axis in order) for x, order in zip((a, b), orders, strict=True))
    return result(a.dtype, product_shape(c, *shapes), alpha=alpha, orders=orders)


def _factor_order(rank: int, transposed: int, rows_first: int) -> tuple[int, ...]:
    if rows_first and rank < 2:
        raise Undecided
    order = (*range(1, rank - 1), 0, rank - 1) if rows_first else tuple(range(rank))
    return (*order[:-2], *reversed(order[-2:])) if transposed else order


@rule("FusedGemm", domain="com.microsoft")
def fused_gemm(
    c: Context,
    *inputs: Any,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **attributes: Any,
) -> Inferred:
    if not attributes.keys() <= {"alpha", "beta", "transA", "transB"}:
        raise Undecided
    parameters = activation_alpha, activation_gamma if activation == "Selu" else activation_beta
    return _activated(gemm(c, *inputs, **attributes), activation, parameters)


@rule("FusedConv", domain="com.microsoft")
def fused_conv(
    c: Context,
    x: Fact,
    w: Fact,
    bias: Fact | None = None,
    residual: Fact | None = None,
    *,
    activation: str = "",
    activation_params: tuple[float, ...] = (),
    **attributes: Any,
) -> Inferred:
    only_floats(x, residual)
    inferred = conv(c, x, w, bias, **attributes)
    c.require_shape(residual, inferred.outputs[0][1])
    return _activated(inferred, activation, activation_params)


def _activated(inferred: Inferred, activation: str, parameters: tuple[float | None, ...]) -> Inferred:
    return attrs.evolve(inferred, resolved={**inferred.resolved, "activation": activation, "parameters": parameters})


@rule("MatMulIntegerToFloat", domain="com.microsoft")
def matmul_integer_to_float(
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
    ((_, shape),) = matmul_integer(c, a, b, a_zero, b_zero).outputs
    per_tensor_or(c, 1, a_scale)
    per_tensor_or(c, shape[-1], b_scale)
    c.require_shape(bias, shape[-1:])
    return result(a_scale.dtype, shape)


@rule("DynamicQuantizeMatMul", domain="com.microsoft")
def dynamic_quantize_matmul(
    c: Context, a: Fact, b: Fact, b_scale: Fact, b_zero: Fact | None = None, bias: Fact | None = None
) -> Inferred:
    if a.dtype != np.float32:
        raise Undecided
    quantized, scale = attrs.evolve(a, dtype=np.dtype(np.uint8)), attrs.evolve(a, shape=())
    return matmul_integer_to_float(c, quantized, b, scale, b_scale, None, b_zero, bias)


@rule("QGemm", domain="com.microsoft")
def qgemm(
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
    ((_, shape),) = matmul_integer_to_float(c, a, b, a_scale, b_scale, a_zero, b_zero).outputs
    c.broadcast_to(bias, shape)
    per_tensor_or(c, 1, scale, zero)
    dtype = np.float32 if scale is None else np.uint8 if zero is None else zero.dtype
    return result(dtype, shape, alpha=alpha, transposed=(bool(transA), bool(transB)))
