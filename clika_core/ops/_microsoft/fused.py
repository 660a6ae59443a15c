"""Fusions of activations, products and convolutions."""

from collections.abc import Sequence
from typing import Any

import attrs

from clika_core._ir.assumptions import Undecided
from clika_core._ir.loops.builder import Builder
from clika_core._ir.loops.tensor import Tensor
from clika_core._ir.nodes import Node
from clika_core._plugins.operators import Operator
from clika_core.ops._activations import lower_gelu, lower_swish
from clika_core.ops._catalog import several
from clika_core.ops._context import Context, Fact, Inferred, only_floats, result
from clika_core.ops._convolution import infer_conv, lower_conv
from clika_core.ops._declining import unless_float
from clika_core.ops._linear_algebra import infer_gemm, lower_gemm, lower_matmul, product_shape
from clika_core.ops._microsoft import DOMAIN
from clika_core.ops._named_activations import ACTIVATIONS, named_activation

Parameters = Sequence[float | None]


def infer_biased_gelu(c: Context, x: Fact, bias: Fact | None = None, **attributes: Any) -> Inferred:
    only_floats(x, bias)
    c.require_shape(bias, x.shape[-1:])
    return result(x.dtype, x.shape, **attributes)


def with_bias(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + bias


def lower_biased_gelu(b: Builder, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return lower_gelu(b, with_bias(x, bias), approximate="tanh" if b.node.op_type == "FastGelu" else "none")


def lower_quick_gelu(b: Builder, x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return lower_swish(b, x, alpha=alpha)


def _factor_order(rank: int, transposed: int, rows_first: int) -> tuple[int, ...]:
    if rows_first and rank < 2:
        raise Undecided
    order = (*range(1, rank - 1), 0, rank - 1) if rows_first else tuple(range(rank))
    return (*order[:-2], *reversed(order[-2:])) if transposed else order


def infer_fused_matmul(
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


def lower_fused_matmul(b: Builder, x: Tensor, y: Tensor, *, alpha: float, orders: Sequence[Sequence[int]]) -> Tensor:
    return lower_matmul(b, x.transpose(orders[0]), y.transpose(orders[1])) * alpha


def _activated(inferred: Inferred, activation: str, parameters: tuple[float | None, ...]) -> Inferred:
    return attrs.evolve(inferred, resolved={**inferred.resolved, "activation": activation, "parameters": parameters})


def infer_fused_gemm(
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
    return _activated(infer_gemm(c, *inputs, **attributes), activation, parameters)


def _unknown_activation(node: Node) -> str | None:
    name = node.attributes["activation"]
    return f"no generated kernel for {name}" if name and name.lower() not in ACTIVATIONS else unless_float(node)


def lower_fused_gemm(b: Builder, *inputs: Any, activation: str, parameters: Parameters, **resolved: Any) -> Tensor:
    y = lower_gemm(b, *inputs, **resolved)
    return named_activation(y, activation, parameters) if activation else y


def infer_fused_conv(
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
    inferred = infer_conv(c, x, w, bias, **attributes)
    c.require_shape(residual, inferred.outputs[0][1])
    return _activated(inferred, activation, activation_params)


def lower_fused_conv(
    b: Builder,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    activation: str,
    parameters: Parameters,
    **resolved: Any,
) -> Tensor:
    y = with_bias(lower_conv(b, x, w, bias, **resolved), residual)
    return named_activation(y, activation, parameters) if activation else y


OPERATORS = [
    *several("Gelu BiasGelu FastGelu", domain=DOMAIN, shape=infer_biased_gelu, lower=lower_biased_gelu),
    Operator("QuickGelu", domain=DOMAIN, shape=infer_biased_gelu, lower=lower_quick_gelu),
    *several(
        "FusedMatMul TransposeMatMul",
        domain=DOMAIN,
        shape=infer_fused_matmul,
        lower=lower_fused_matmul,
        fuses_as="kernel",
    ),
    Operator(
        "FusedGemm",
        domain=DOMAIN,
        shape=infer_fused_gemm,
        lower=lower_fused_gemm,
        declines=_unknown_activation,
        fuses_as="kernel",
    ),
    Operator(
        "FusedConv",
        domain=DOMAIN,
        shape=infer_fused_conv,
        lower=lower_fused_conv,
        declines=_unknown_activation,
        fuses_as="kernel",
    ),
]
