"""The com.microsoft operators other than attention, against ONNX Runtime."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from support.microsoft import microsoft, quantized, scales
from support.oracle import Case, assert_close, other_noise
from support.single_node import noise, whole

import clika_core as clika

X = noise(2, 3, 8)
GAMMA, BETA, BIAS = (other_noise(8, seed=seed) for seed in range(3))


def matmul_nbits(bits, zeros=None, k=80, n=5, dtype=np.float32, g_idx=None, bias=None, **attributes):
    blocks = -(-k // 32)
    zero_points = {None: None, "packed": quantized(n, -(-blocks * bits // 8)), "float": noise(n, blocks)}[zeros]
    inputs = noise(2, 3, k, dtype=dtype), quantized(n, blocks, 4 * bits), scales(n, blocks).astype(dtype)
    return microsoft("MatMulNBits", *inputs, zero_points, g_idx, bias, K=k, N=n, block_size=32, bits=bits, **attributes)


def matmul_bnb4(quant_type, k, n, transB=1):
    inputs = noise(2, 3, k if transB else n), quantized(-(-k * n // 2)), scales(-(-k * n // 64))
    return microsoft("MatMulBnb4", *inputs, K=k, N=n, block_size=64, quant_type=quant_type, transB=transB)


def gather_bytes(bits, with_zeros, indices=((1, -1), (0, 3))):
    zeros = quantized(5, -(-3 * bits // 8)) if with_zeros else None
    return microsoft(
        "GatherBlockQuantized", quantized(5, 6 * bits), indices, scales(5, 3), zeros, block_size=16, bits=bits
    )


def gather_nibbles(dtype, gather_axis, quantize_axis):
    blocks = [2 if axis == quantize_axis else 20 for axis in range(2)]
    inputs = whole(0, 7, 20, 20, dtype=dtype), [19, 2], scales(*blocks), whole(0, 7, *blocks, dtype=dtype)
    axes = {"gather_axis": gather_axis, "quantize_axis": quantize_axis}
    return microsoft("GatherBlockQuantized", *inputs, constants=(0, 3), block_size=16, **axes)


def embedding(ids=None, segments=True, mask=None, position_ids=None, **attributes):
    ids = whole(0, 9, 2, 3, dtype=np.int32) if ids is None else ids
    segment_ids, segment_table = (whole(0, 1, 2, 3, dtype=np.int32), noise(2, 8)) if segments else (None, None)
    tables = noise(10, 8), noise(6, 8), segment_table
    return microsoft(
        "EmbedLayerNormalization", ids, segment_ids, *tables, GAMMA, BETA, mask, position_ids, **attributes
    )


def quantized_embedding():
    ids = whole(0, 9, 2, 3, dtype=np.int32)
    weights = quantized(10, 8), quantized(6, 8), quantized(2, 8), quantized(8), quantized(8, seed=1)
    parameters = *scales(5), *quantized(5)
    return microsoft("QEmbedLayerNormalization", ids, ids % 2, *weights, np.ones_like(ids), *parameters, outputs=2)


def quantized_lstm(*per_channel):
    weights = quantized(2, 5, 12, dtype=np.int8), quantized(2, 3, 12, dtype=np.int8)
    parameters = [scales(2, *per_channel), np.zeros((2, *per_channel), np.int8)] * 2
    inputs = noise(4, 2, 5), *weights, noise(2, 24), None, noise(2, 2, 3), None, None, *parameters
    return microsoft("DynamicQuantizeLSTM", *inputs, outputs=3, hidden_size=3, direction="bidirectional")


@pytest.mark.parametrize(
    "case",
    [
        microsoft("Gelu", X),
        microsoft("BiasGelu", X, BIAS),
        microsoft("FastGelu", X),
        microsoft("FastGelu", X, BIAS),
        microsoft("QuickGelu", X),
        microsoft("QuickGelu", X, alpha=1.0),
        microsoft("FusedMatMul", X, noise(4, 8), transB=1, alpha=0.5),
        microsoft("FusedMatMul", X, noise(3, 1), transA=1),
        microsoft("FusedMatMul", noise(4, 2, 3, 5), noise(5, 2, 3, 6), transBatchA=1, transBatchB=1),
        microsoft("FusedMatMul", noise(5, 2, 4), noise(2, 5, 6), transBatchA=1, transA=1),
        microsoft("FusedGemm", X[0], noise(4, 8), noise(4), transB=1, activation="Relu"),
        microsoft("FusedGemm", X[0], noise(8, 4), activation="Selu", activation_alpha=1.5, activation_gamma=2.0),
        microsoft("FusedGemm", X[0], noise(8, 4), activation="HardSigmoid", activation_alpha=0.3, activation_beta=0.4),
        microsoft(
            "FusedConv", noise(1, 2, 5, 5), noise(4, 1, 3, 3), group=2, activation="Clip", activation_params=[0.0, 1.0]
        ),
        microsoft("FusedConv", noise(1, 2, 4, 4), noise(3, 2, 3, 3), noise(3), noise(1, 3, 2, 2), activation="Relu"),
        Case("SimplifiedLayerNormalization", X, GAMMA, outputs=2),
        Case("SimplifiedLayerNormalization", X, noise(3, 8), axis=1, epsilon=0.1),
        microsoft("SkipLayerNormalization", X, X[:1] * 2, GAMMA),
        microsoft("SkipLayerNormalization", X, X[1], GAMMA, BETA, BIAS, outputs=4, omitted=(1, 2)),
        microsoft("SkipSimplifiedLayerNormalization", X, X**2, GAMMA, BIAS, outputs=4, omitted=(1, 2), epsilon=0.1),
        embedding(outputs=2),
        microsoft("EmbedLayerNormalization", np.int32([[1, 2]]), None, *noise(3, 4, 8), GAMMA, BETA, outputs=2),
        microsoft("FusedGemm", X[0], noise(8, 4), activation="Celu", activation_alpha=2.0),
        microsoft(
            "FusedGemm", X[0], noise(8, 4), activation="ParametricSoftplus", activation_alpha=2.0, activation_beta=0.5
        ),
        microsoft("MatMulInteger16", *whole(-30000, 30000, 2, 9, 9, dtype=np.int16)),
        microsoft("MatMulIntegerToFloat", quantized(3, 8), quantized(8, 4), *scales(2), None, None, noise(1, 4)),
        *(
            microsoft("GatherBlockQuantized", X[0].astype(dtype), [1, -1], scales(3, 1), block_size=0, constants=[0])
            for dtype in (ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn)
        ),
        embedding(segments=False, mask=np.array([[1, 1, 0], [1, 0, 0]], np.int32), outputs=3),
        embedding(position_ids=np.array([[5, 0, 2]], np.int32), outputs=2),
        *itertools.starmap(matmul_nbits, itertools.product((2, 4, 8), (None, "packed"))),
        matmul_nbits(4, "float", bias=noise(5)),
        matmul_nbits(4, k=64, g_idx=whole(0, 1, 64, dtype=np.int32)),
        matmul_nbits(4, k=1024, n=300),
        *itertools.starmap(matmul_bnb4, itertools.product((0, 1), (128, 1001), (5, 301))),
        *itertools.starmap(gather_bytes, itertools.product((2, 4, 8), (False, True))),
        *itertools.starmap(gather_nibbles, itertools.product((ml_dtypes.int4, ml_dtypes.uint4), (0, 1), (0, 1))),
        microsoft("DynamicQuantizeMatMul", X, quantized(8, 4, dtype=np.int8), scales()),
        microsoft("DynamicQuantizeMatMul", X, quantized(8, 4), scales(4), quantized(4), noise(4)),
        microsoft("MatMulIntegerToFloat", quantized(2, 3, 8), quantized(8, 4, dtype=np.int8), scales(1), scales(1)),
        microsoft(
            "MatMulIntegerToFloat",
            quantized(3, 8),
            quantized(8, 4),
            scales(),
            scales(4),
            quantized(),
            quantized(4),
            noise(4),
        ),
        microsoft(
            "QGemm",
            quantized(8, 3),
            scales(),
            quantized(),
            quantized(8, 4),
            scales(4),
            quantized(4),
            transA=1,
            alpha=0.5,
        ),
        microsoft("DequantizeLinear", quantized(2, 3), scales(3), quantized(3), axis=1),
        microsoft("QuantizeLinear", X, np.float32(0.001), np.int16(3)),
        quantized_embedding(),
        quantized_lstm(),
        quantized_lstm(12),
    ],
    ids=repr,
)
def test_matches_onnxruntime(case):
    case.assert_matches_onnxruntime(2e-5)


@pytest.mark.parametrize(
    "case",
    [
        matmul_nbits(4, "packed", dtype=np.float16),
        microsoft("SkipLayerNormalization", *(x.astype(np.float16) for x in (X, X**2, GAMMA, BETA))),
    ],
    ids=repr,
)
def test_half_precision(case):
    case.assert_matches_onnxruntime(2e-3)


def operand(*shape, dtype, seed=0):
    return quantized(*shape, dtype=dtype, seed=seed), np.float32(0.021 + seed / 100), dtype(9 + seed)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize(
    ("op_type", "shapes", "attributes"),
    [
        ("QLinearAdd", [(2, 3, 4), (3, 1)], {}),
        ("QLinearMul", [(2, 3, 4), (4,)], {}),
        ("QLinearSigmoid", [(50,)], {}),
        ("QLinearLeakyRelu", [(50,)], {"alpha": 0.3}),
        ("QLinearGlobalAveragePool", [(2, 3, 4, 5)], {}),
        ("QLinearGlobalAveragePool", [(2, 3, 4, 5)], {"channels_last": 1}),
        ("QLinearAveragePool", [(2, 3, 6, 5)], {"kernel_shape": [3, 2], "pads": [1, 0, 1, 1], "strides": [2, 1]}),
        ("QLinearAveragePool", [(2, 5, 6, 3)], {"kernel_shape": [2, 2], "channels_last": 1}),
    ],
)
def test_quantized_operators_are_within_one_step(op_type, shapes, attributes, dtype):
    inputs = [x for seed, shape in enumerate(shapes) for x in operand(*shape, dtype=dtype, seed=seed)]
    microsoft(op_type, *inputs, np.float32(0.043), dtype(5), **attributes).assert_matches_onnxruntime(1)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_quantized_operators_with_other_inputs(dtype):
    a, b, result = operand(3, 3, dtype=dtype), operand(3, 3, dtype=dtype, seed=1), (np.float32(0.043), dtype(5))
    for case in (
        microsoft("QLinearConcat", *result, *a, *b, axis=-1),
        microsoft("QLinearWhere", noise(3, 3) > 0, *a, *b, *result),
        microsoft("QGemm", *a, *b, whole(-99, 98, 3, dtype=np.int32), *result, transB=1),
    ):
        case.assert_matches_onnxruntime(1)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("opset", [11, 13])
def test_quantized_softmax(opset, dtype):
    probabilities = np.float32(1 / 256), dtype(np.iinfo(dtype).min)
    case = microsoft("QLinearSoftmax", *operand(2, 3, 4, dtype=dtype), *probabilities, constants=(1,), axis=1)
    case.attributes["opset"] = opset
    case.assert_matches_onnxruntime(1)


def test_an_omitted_zero_point_is_zero():
    x, scale, zero = quantized(9, dtype=np.int8), np.float32(0.05), np.int8(0)
    omitted, given = (microsoft("QLinearSigmoid", x, scale, point, scale, point).run() for point in (None, zero))
    assert_close(omitted, given, 0)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (embedding(np.full((2, 3), -1, np.int32), outputs=2), "input_ids must be in"),
        (embedding(position_ids=np.array([[6, 0, 2]], np.int32), outputs=2), "position_ids must be in"),
        (gather_bytes(4, False, [5]), "index 5"),
        (matmul_nbits(3), "bits"),
        (matmul_nbits(4, k=64, g_idx=np.full(64, 2, np.int32)), "g_idx"),
        (microsoft("BiasGelu", X, noise(1)), "bias"),
        (microsoft("FusedGemm", X[0], noise(8, 4), activation="Cube"), "activation"),
    ],
)
def test_refuses(case, message):
    case.assert_refused(message)


def test_weights_packed_for_a_gpu_are_unsupported():
    matmul_nbits(4, weight_prepacked=1).assert_refused("weight_prepacked", clika.Status.UNIMPLEMENTED)


def test_bitsandbytes_weights_without_their_transposition():
    """ONNX Runtime's CPU kernel ignores `transB`, so it only supplies the weights."""
    case, decoder = matmul_bnb4(1, 1001, 301, transB=0), matmul_bnb4(1, 1001, 301)
    decoder.feeds["x0"] = np.eye(1001, dtype=np.float32)
    assert_close(case.run(), [case.feeds["x0"] @ decoder.run_onnxruntime()[0].T])
