"""Matrix products of 8-bit factors."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from clika_core.backend import Array, invalid
from clika_cpu.kernels.arguments import require_broadcast, single
from clika_cpu.kernels.linear_algebra import matmul
from clika_cpu.kernels.microsoft import DOMAIN, microsoft_kernel
from clika_cpu.kernels.microsoft.fused import with_bias
from clika_cpu.kernels.numerics import widened
from clika_cpu.kernels.quantization import dynamic_quantize_linear, matmul_integer, quantize_linear
from clika_cpu.kernels.recurrent import lstm, recurrent_kernel


@microsoft_kernel("MatMulIntegerToFloat")
def matmul_integer_to_float(
    a: Array,
    b: Array,
    a_scale: Array,
    b_scale: Array,
    a_zero: Array | None = None,
    b_zero: Array | None = None,
    bias: Array | None = None,
) -> Array:
    sums = matmul_integer(a, b, a_zero, b_zero).astype(np.float32)
    scale = widened(a_scale) * widened(b_scale)
    scale = scale.reshape(()) if scale.size == 1 else scale
    require_broadcast("the product of the scales", scale, sums.shape)
    return with_bias(sums * scale, None if bias is None else bias.ravel()).astype(a_scale.dtype, copy=False)


@microsoft_kernel("MatMulInteger16")
def matmul_integer16(a: Array, b: Array) -> Array:
    """The sums wrap around at 32 bits."""
    return matmul(a.astype(np.int64), b.astype(np.int64)).astype(
        np.uint32 if a.dtype == b.dtype == np.uint16 else np.int32
    )


@microsoft_kernel("DynamicQuantizeMatMul")
def dynamic_quantize_matmul(
    a: Array, b: Array, b_scale: Array, b_zero: Array | None = None, bias: Array | None = None
) -> Array:
    quantized, scale, zero = dynamic_quantize_linear(a)
    return matmul_integer_to_float(quantized, b, scale, b_scale, zero, b_zero, bias)


@microsoft_kernel("QGemm")
def qgemm(
    a: Array,
    a_scale: Array,
    a_zero: Array,
    b: Array,
    b_scale: Array,
    b_zero: Array,
    c: Array | None = None,
    y_scale: Array | None = None,
    y_zero: Array | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Array:
    if a.ndim != 2 or b.ndim != 2:
        raise invalid(f"A and B must be matrices, found shapes {list(a.shape)} and {list(b.shape)}")
    sums = matmul_integer(a.T if transA else a, b.T if transB else b, a_zero, b_zero)
    if c is not None:
        require_broadcast("C", c, sums.shape)
        sums = sums + c
    require_broadcast("b_scale", b_scale, sums.shape[1:])
    y = sums.astype(np.float32) * (alpha * single("a_scale", a_scale) * b_scale)
    return y if y_scale is None else quantize_linear(y, y_scale, y_zero)


@recurrent_kernel("DynamicQuantizeLSTM", "input_forget", domain=DOMAIN)
def dynamic_quantize_lstm(
    x: Array,
    w: Array,
    r: Array,
    b: Array | None,
    lengths: Array | None,
    initial_h: Array | None,
    initial_c: Array | None,
    p: Array | None,
    w_scale: Array,
    w_zero: Array,
    r_scale: Array,
    r_zero: Array,
    **attributes: Any,
) -> tuple[Array, ...]:
    def by_direction(weights: Array, scales: Array, zeros: Array) -> list[Callable[[Array], Array]]:
        return [
            functools.partial(dynamic_quantize_matmul, b=matrix, b_scale=np.asarray(scale), b_zero=np.asarray(zero))
            for matrix, scale, zero in zip(weights, scales, zeros, strict=True)
        ]

    products = list(zip(by_direction(w, w_scale, w_zero), by_direction(r, r_scale, r_zero), strict=True))
    return lstm(x, w.mT, r.mT, b, lengths, initial_h, initial_c, p, products=products, **attributes)
