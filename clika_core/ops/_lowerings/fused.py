"""Fusions of activations, products and convolutions."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from clika_core._ir.loops.builder import Builder
from clika_core._ir.loops.tensor import Tensor
from clika_core._ir.nodes import Node
from clika_core._ir.windows import Window
from clika_core._plugins.kernels import Decline
from clika_core.ops._lowerings import activations, convolutions, matrices, quantized
from clika_core.ops._lowerings.registry import lowering, unless_float

Parameters = Sequence[float | None]


def with_bias(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + bias


@lowering("Gelu", "BiasGelu", "FastGelu", domain="com.microsoft")
def gelu(b: Builder, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return activations.gelu(b, with_bias(x, bias), approximate="tanh" if b.node.op_type == "FastGelu" else "none")


@lowering("QuickGelu", domain="com.microsoft")
def quick_gelu(b: Builder, x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return activations.swish(b, x, alpha=alpha)


@lowering("FusedMatMul", "TransposeMatMul", domain="com.microsoft", family="kernel")
def fused_matmul(b: Builder, x: Tensor, y: Tensor, *, alpha: float, orders: Sequence[Sequence[int]]) -> Tensor:
    return matrices.matmul(b, x.transpose(orders[0]), y.transpose(orders[1])) * alpha


def _unknown_activation(node: Node) -> str | None:
    name = node.attributes["activation"]
    return f"no generated kernel for {name}" if name and name.lower() not in activations.NAMED else unless_float(node)


@lowering("FusedGemm", domain="com.microsoft", family="kernel", declines=_unknown_activation)
def fused_gemm(b: Builder, *inputs: Any, activation: str, parameters: Parameters, **resolved: Any) -> Tensor:
    y = matrices.gemm(b, *inputs, **resolved)
    return activations.named(y, activation, parameters) if activation else y


@lowering("FusedConv", domain="com.microsoft", family="kernel", declines=_unknown_activation)
def fused_conv(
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
    y = with_bias(convolutions.conv(b, x, w, bias, **resolved), residual)
    return activations.named(y, activation, parameters) if activation else y


@lowering("CausalConvWithState", family="kernel")
def causal_conv_with_state(
    b: Builder,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    state: Tensor | None = None,
    *,
    window: Window,
    channels: int,
    gated: bool,
) -> tuple[Tensor, Tensor]:
    state = state or b.number(0, x.dtype).broadcast((*x.shape[:2], window.span - 1))
    history = b.concatenate([state, x], 2)
    y = convolutions.conv(b, history, w, bias, windows=(window,), group=channels)
    return activations.swish(b, y) if gated else y, history.cut(2, x.shape[2], window.span - 1)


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


@lowering("MatMulIntegerToFloat", domain="com.microsoft", family="kernel", declines=unless_byte_weights(1))
def matmul_integer_to_float(
    b: Builder,
    x: Tensor,
    y: Tensor,
    x_scale: Tensor,
    y_scale: Tensor,
    x_zero: Tensor | None = None,
    y_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    sums = quantized.matmul_integer(b, x, y, x_zero, y_zero)
    return with_bias(sums.cast(x_scale.dtype) * (x_scale.reshape(()) * y_scale.along(-1, 1)), bias)


@lowering("DynamicQuantizeMatMul", domain="com.microsoft", family="kernel", declines=unless_byte_weights(1, np.float32))
def dynamic_quantize_matmul(
    b: Builder, x: Tensor, y: Tensor, y_scale: Tensor, y_zero: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    integers, scale, zero = quantized.dynamic_quantize_linear(b, x)
    return matmul_integer_to_float(b, integers, y, scale, y_scale, zero, y_zero, bias)


def _unusual_qgemm(node: Node) -> str | None:
    y = node.outputs[0]
    is_known = y is not None and y.dtype in (np.float32, np.uint8, np.int8)
    return unless_byte_weights(3)(node) if is_known else "not 8-bit integers"


@lowering("QGemm", domain="com.microsoft", family="kernel", declines=_unusual_qgemm)
def qgemm(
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
    sums = with_bias(quantized.matmul_integer(b, x, y, x_zero, y_zero), bias)
    real = sums.cast(np.float32) * (x_scale.reshape(()) * alpha * y_scale.along(-1, 1))
    return real if scale is None else quantized.quantize_linear(b, real, scale, zero, axis=None, block=0)
