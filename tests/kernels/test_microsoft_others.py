"""The com.microsoft operators on tensors, images, tokens and packed weights, against ONNX Runtime."""

import ml_dtypes
import numpy as np
import pytest
from support.microsoft import microsoft, quantized, scales
from support.oracle import assert_close, other_noise
from support.single_node import f32, noise, texts, whole

X = noise(2, 3, 6, 5)
BOXES = f32([[0, 0, 1, 1], [0.1, 0.8, 0.7, 0.2], [-0.3, 0.2, 0.9, 1.4]])


def i32(values):
    return np.array(values, np.int32)


def attention_lstm(directions=1, output=0, lengths=None, **attributes):
    recalled = output or 6
    cell = noise(directions, 12, 5 + recalled), noise(directions, 12, 3), noise(directions, 24), lengths
    states = noise(directions, 2, 3), other_noise(directions, 2, 3), noise(directions, 9)
    attention = noise(directions, 3, 7), noise(directions, 6, 7), noise(directions, 7), noise(2, 4, 6), i32([4, 2])
    inputs = noise(4, 2, 5), *cell, *states, *attention, noise(directions, 9, output) if output else None
    return microsoft("AttnLSTM", *inputs, outputs=3, hidden_size=3, **attributes)


def gather_packed(packed_type, k, row_bytes):
    table = quantized(5, row_bytes) & 0x3B  # keeps every scale finite
    return microsoft("GatherPacked", table, [[4, -1], [7, 2]], K=k, packed_type=packed_type, output_dtype=1)


GGUF_BLOCKS = [
    *((0, 3, 12), (1, 3, 6), (30, 3, 6), (2, 64, 36), (6, 32, 22), (8, 32, 34), (13, 256, 176), (14, 256, 210)),
    *((16, 256, 66), (17, 256, 74), (18, 256, 98), (20, 32, 18), (22, 256, 82), (23, 256, 136), (42, 64, 18)),
]


@pytest.mark.parametrize(
    "case",
    [
        microsoft("UnfoldTensor", X, size=2),
        microsoft("UnfoldTensor", X, size=3, dim=2, step=2),
        microsoft("Inverse", noise(2, 3, 4, 4) + 4 * np.eye(4, dtype=np.float32)),
        microsoft("Inverse", noise(3, 3, dtype=np.float64)),
        microsoft("CDist", noise(4, 3), noise(5, 3), metric="sqeuclidean"),
        microsoft("CDist", noise(4, 3, dtype=np.float64), noise(5, 3, dtype=np.float64), metric="euclidean"),
        microsoft("DynamicTimeWarping", noise(7, 12)),
        microsoft("DynamicTimeWarping", whole(0, 2, 1, 9, 4, dtype=np.float32)),
        microsoft("ConvTransposeWithDynamicPads", X, noise(3, 2, 3, 3), [1, 0, 1, 1], noise(2), strides=[2, 2]),
        microsoft("CropAndResize", X, BOXES, i32([1, 0, 1]), i32([3, 4]), extrapolation_value=7.0),
        microsoft("CropAndResize", X, BOXES, i32([1, 0, 1]), i32([1, 5]), mode="nearest"),
        microsoft("MaxpoolWithMask", X, whole(0, 3, 1, 1, 6, 5, dtype=np.int32), kernel_shape=[2, 3], pads=[1] * 4),
        microsoft("MaxpoolWithMask", X[0], i32([[[1, 1, 1, 0, 1]]]), kernel_shape=[2], strides=[2]),
        *(microsoft("MurmurHash3", (X * 99).astype(t), seed=3) for t in (np.int32, np.int64, np.float32, np.float64)),
        microsoft("MurmurHash3", texts([["", "a", "née"], ["abcd", "abcdefg", "xy"]]), positive=0, seed=-1),
        microsoft("NGramRepeatBlock", whole(0, 2, 3, 12), noise(3, 4), ngram_size=3),
        microsoft("NGramRepeatBlock", whole(0, 2, 3, 2), noise(3, 4), ngram_size=1),
        microsoft("NGramRepeatBlock", whole(0, 2, 3, 2), noise(3, 4), ngram_size=3),
        microsoft("BifurcationDetector", [1, 5, 3, 4], [2], 0, [1, 5, 3, 4, 2], outputs=2),
        microsoft("BifurcationDetector", [1, 5, 3, 1, 4], [2, 3], [1], [5, 3, 1, 9, 9], outputs=2),
        *(microsoft("BifurcationDetector", whole(0, 2, 9), whole(0, 2, n), 0, outputs=2) for n in range(1, 7)),
        microsoft(
            "WordConvEmbedding",
            i32([[1, 2, 3, 4], [3, 0, 0, 0], [2, 2, 1, 0]]),
            noise(5, 1, 2, 3),
            noise(5),
            noise(6, 3),
        ),
        attention_lstm(),
        attention_lstm(output=2, lengths=i32([4, 2]), clip=2.0),
        attention_lstm(2, output=2, lengths=i32([3, 4]), direction="bidirectional"),
        *(gather_packed(*block) for block in GGUF_BLOCKS),
    ],
    ids=repr,
)
def test_matches_onnxruntime(case):
    case.assert_matches_onnxruntime(2e-5)


@pytest.mark.parametrize("with_zeros", [0, 1])
def test_the_first_four_bit_product(with_zeros):
    """ONNX Runtime has it only with AVX-512, so the same weights go through MatMulNBits."""
    codes, steps, zeros = quantized(5, 2, 32) & 15, scales(5, 2), quantized(5, 2) & 15 if with_zeros else None
    header = [steps[..., None].view(np.uint8), *([zeros[..., None]] if with_zeros else [])]
    blob = np.concatenate([*header, codes[..., :16] | codes[..., 16:] << 4], axis=2).ravel()
    case = microsoft("MatMulFpQ4", noise(3, 50), blob, [50, 5], blk_quant_type=with_zeros)
    inputs = codes[..., ::2] | codes[..., 1::2] << 4, steps, zeros.astype(np.float32) if with_zeros else None
    assert_close(
        case.run(), microsoft("MatMulNBits", noise(3, 50), *inputs, K=50, N=5, block_size=32).run_onnxruntime()
    )


def test_products_with_small_floats():
    """ONNX Runtime has these on GPUs only, so the reference is their definition."""
    float8, float4 = ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn
    x, bias, w8, w4 = noise(3, 40), noise(5), noise(5, 40).astype(float8), (2 * noise(5, 40)).astype(float4)
    steps = (scales(5, 3) * 99).astype(float8)
    spread = steps.astype(np.float32).repeat(16, axis=1)[:, :40]
    case = microsoft("MatMulBlockQuantizedFp8Weight", x, w8, steps.astype(np.float32), f32(0.5), bias, block_size=16)
    rounded = (2 * x).astype(float8).astype(np.float32) / 2
    assert_close(case.run(), [rounded @ (w8.astype(np.float32) * spread).T + bias])
    packed = w4.view(np.uint8)[:, ::2] | w4.view(np.uint8)[:, 1::2] << 4
    case = microsoft("MatMulBlockQuantizedFp4Weight", x, packed, steps.view(np.uint8), f32(3), None, bias)
    assert_close(case.run(), [3 * x @ (w4.astype(np.float32) * spread).T + bias])


def test_a_singular_matrix_spoils_only_its_own_inverse():
    (inverses,) = microsoft("Inverse", f32([[[1, 2], [2, 4]], [[2, 0], [0, 4]]])).run()
    assert_close(inverses, f32([np.full((2, 2), np.nan), [[0.5, 0], [0, 0.25]]]))


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (microsoft("UnfoldTensor", X, size=9), "do not fit"),
        (microsoft("CDist", noise(4, 3), noise(5, 3), metric="cosine"), "metric"),
        (microsoft("CropAndResize", X, BOXES, i32([1, 0, 2]), i32([3, 4])), "batch_indices"),
        (gather_packed(40, 64, 36), "packed_type"),
    ],
)
def test_refuses(case, message):
    case.assert_refused(message)
