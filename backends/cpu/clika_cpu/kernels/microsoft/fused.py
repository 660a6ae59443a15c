"""Products and activations that were fused from standard operators."""

import numpy as np

from clika_core.backend import Array
from clika_cpu.kernels.activations import gelu, swish
from clika_cpu.kernels.arguments import require_shape
from clika_cpu.kernels.convolution import conv
from clika_cpu.kernels.linear_algebra import gemm, matmul
from clika_cpu.kernels.microsoft import microsoft_kernel
from clika_cpu.kernels.named_activations import named_activation
from clika_cpu.kernels.numerics import rounds_once, rounds_once_but_for_weights, widened
from clika_cpu.kernels.sliding import Sizes


def with_bias(x: Array, bias: Array | None) -> Array:
    """Adds an optional vector along the last axis."""
    if bias is None:
        return x
    require_shape("the bias", bias, x.shape[-1:])
    return x + widened(bias)


@microsoft_kernel("Gelu", "BiasGelu")
@rounds_once
def bias_gelu(x: Array, bias: Array | None = None) -> Array:
    return gelu(with_bias(x, bias))


@microsoft_kernel("FastGelu")
@rounds_once
def fast_gelu(x: Array, bias: Array | None = None) -> Array:
    return gelu(with_bias(x, bias), approximate="tanh")


@microsoft_kernel("QuickGelu")
def quick_gelu(x: Array, *, alpha: float = 1.702) -> Array:
    return swish(x, alpha=alpha)


@microsoft_kernel("FusedMatMul", "TransposeMatMul", half_weights=(1,))
@rounds_once_but_for_weights
def fused_matmul(
    a: Array,
    b: Array,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Array:
    return alpha * matmul(_factor(a, transA, transBatchA), _factor(b, transB, transBatchB))


def _factor(x: Array, transposed: int, rows_first: int) -> Array:
    x = np.moveaxis(x, 0, -2) if rows_first else x
    return x.mT if transposed and x.ndim > 1 else x


@microsoft_kernel("FusedGemm", half_weights=(1,))
@rounds_once_but_for_weights
def fused_gemm(
    a: Array,
    b: Array,
    c: Array | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
) -> Array:
    y = gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    second = activation_gamma if activation == "Selu" else activation_beta
    return named_activation(activation, (activation_alpha, second))(y) if activation else y


@microsoft_kernel("FusedConv")
@rounds_once
def fused_conv(
    x: Array,
    w: Array,
    bias: Array | None = None,
    residual: Array | None = None,
    *,
    activation: str = "",
    activation_params: tuple[float, ...] = (),
    auto_pad: str = "NOTSET",
    dilations: Sizes = None,
    group: int = 1,
    kernel_shape: Sizes = None,
    pads: Sizes = None,
    strides: Sizes = None,
) -> Array:
    y = conv(
        x,
        w,
        bias,
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    if residual is not None:
        require_shape("Z", residual, y.shape)
        y = y + residual
    return named_activation(activation, activation_params)(y) if activation else y
