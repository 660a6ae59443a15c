"""What converters, quantizers and ONNX Runtime's optimizer write into files, in the domain com.microsoft."""

from collections.abc import Iterator

import numpy as np
from numpy.random import Generator

from clika_core._types import Array
from clika_core.conformance._comparison import Tolerance
from clika_core.conformance._suites.field.building import F32, F64, Example, case_with_variants, grid, model
from clika_core.conformance._suites.field.formulas import conv2d, saturate, softmax

_SUMS_OF_MANY = Tolerance(relative=1e-3, absolute=1e-4)
# The number that each 4-bit code of bitsandbytes stands for.
_FP4 = np.outer([1, -1], [0, 0.0625, 8, 12, 4, 6, 2, 3]).ravel() / 12
_NF4 = np.array(
    [
        [-1, -0.6961928, -0.5250731, -0.3949175, -0.2844414, -0.1847734, -0.0910500, 0],
        [0.0795803, 0.1609302, 0.2461123, 0.3379152, 0.4407098, 0.5626170, 0.7229568, 1],
    ]
).ravel()


@case_with_variants(_SUMS_OF_MANY)
def bitsandbytes_4_bit_weights_run(rng: Generator) -> Iterator[tuple[str, Example]]:
    for quant_type, (label, numbers) in enumerate({"FP4": _FP4, "NF4": _NF4}.items()):
        codes, scales = rng.integers(0, 16, (64, 64)), rng.uniform(0.1, 1, 64).astype(F32)
        m = model(
            f"""g (float[T,128] x) => (float[T,32] y) {{
                y = com.microsoft.MatMulBnb4<K=128, N=32, block_size=64, quant_type={quant_type}>(x, packed, scales)
            }}""",
            packed=(codes.flat[::2] * 16 + codes.flat[1::2]).astype(np.uint8),
            scales=scales,
        )
        x, w = grid(rng, 5, 128), (numbers[codes] * scales[:, None]).reshape(32, 128)
        yield label, (m, [([x], [x @ w.T])])


@case_with_variants(_SUMS_OF_MANY)
def mixture_of_experts_runs(rng: Generator) -> Iterator[tuple[str, Example]]:
    x, router = grid(rng, 6, 32), rng.standard_normal((6, 4)).astype(F32)
    up_codes, down_codes, scale = rng.integers(0, 16, (4, 64, 32)), rng.integers(0, 16, (4, 32, 32)), F32(1 / 32)
    up, down = ((codes - 8).astype(F32) * scale for codes in (up_codes, down_codes))
    sets = [([x, router], [_two_swiglu_experts(x, router, up, down)])]
    signature = "g (float[T,32] x, float[T,4] router) => (float[T,32] y)"
    shared = 'k=2, activation_type="swiglu", swiglu_fusion=1, normalize_routing_weights=1'
    plain = f'com.microsoft.MoE<{shared}>(x, router, up, "", down)'
    yield "MoE", (model(f"{signature} {{ y = {plain} }}", up=up, down=down), sets)
    quantized = f'com.microsoft.QMoE<{shared}, expert_weight_bits=4>(x, router, up, up_scales, "", down, down_scales)'
    m = model(
        f"{signature} {{ y = {quantized} }}",
        up=_low_nibble_first(up_codes),
        down=_low_nibble_first(down_codes),
        up_scales=np.full((4, 64), scale),
        down_scales=np.full((4, 32), scale),
    )
    yield "QMoE", (m, sets)


def _two_swiglu_experts(x: Array, router: Array, up: Array, down: Array) -> Array:
    y = np.zeros(x.shape)
    for token, logits in enumerate(router):
        chosen = np.argsort(-logits)[:2]
        for expert, share in zip(chosen, softmax(logits[chosen]), strict=True):
            gate, linear = (up[expert] @ x[token].astype(F64)).reshape(-1, 2).T
            y[token] += share * (down[expert] @ (gate / (1 + np.exp(-gate)) * linear))
    return y


def _low_nibble_first(codes: Array) -> Array:
    return (codes[..., ::2] + 16 * codes[..., 1::2]).astype(np.uint8)


@case_with_variants()
def files_saved_by_onnxruntime_load(rng: Generator) -> Iterator[tuple[str, Example]]:
    yield "float", _fused_network(rng)
    yield "int8 with the channels last", _quantized_network(rng)


def _fused_network(rng: Generator) -> Example:
    x, w, v = grid(rng, 1, 3, 4, 4), grid(rng, 5, 3, 3, 3), grid(rng, 80, 2)
    m = model(
        """g (float[1,3,4,4] x) => (float[1,2] y) {
            features = com.microsoft.FusedConv<activation="Relu", pads=[1,1,1,1]>(x, w)
            flat = Flatten(features)
            y = com.microsoft.FusedGemm<activation="LeakyRelu", activation_alpha=0.25>(flat, v)
        }""",
        w=w,
        v=v,
    )
    sums = np.maximum(conv2d(x, w, pads=(1, 1, 1, 1)), 0).reshape(1, 80) @ v
    return m, [([x], [np.maximum(sums, sums / 4)])]


def _quantized_network(rng: Generator) -> Example:
    # All scales are 1, but for the average's, which makes it the sum of four. So nothing is rounded.
    x, w, v = rng.integers(126, 131, (1, 4, 4, 3)), rng.integers(-1, 2, (5, 3, 3, 3)), rng.integers(-1, 2, (5, 2))
    m = model(
        """g (uint8[1,4,4,3] x) => (float[1,2] y) {
            c = com.microsoft.QLinearConv<channels_last=1, pads=[1,1,1,1]>(x, one, zero, w, one, signed_zero, one, zero)
            pooled = com.microsoft.NhwcMaxPool<kernel_shape=[2,2], strides=[2,2]>(c)
            twice = com.microsoft.QLinearAdd(pooled, one, zero, pooled, one, zero, one, zero)
            mean = com.microsoft.QLinearGlobalAveragePool<channels_last=1>(twice, one, zero, quarter, zero)
            flat = Flatten(mean)
            y = com.microsoft.QGemm(flat, quarter, zero, v, one, signed_zero)
        }""",
        w=w.astype(np.int8),
        v=v.astype(np.int8),
        one=F32(1),
        quarter=F32(0.25),
        zero=np.uint8(128),
        signed_zero=np.int8(0),
    )
    convolved = conv2d(x.transpose(0, 3, 1, 2) - 128, w, pads=(1, 1, 1, 1))
    twice = 2 * convolved.reshape(1, 5, 2, 2, 2, 2).max((3, 5))
    return m, [([x], [saturate(twice.sum((2, 3)), np.int8) / 4 @ v])]
