"""NaN, infinities, extreme integers, narrow types, scalars and empty tensors."""

import math

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto
from support.single_node import INT64_MAX, INT64_MIN, NEWEST_OPSET, Call, assert_same, f32, i64, noise, texts

from clika_cpu.kernels.elementwise import UNARY

NAN, INF = np.nan, np.inf
HALF_TYPES = [np.float16, ml_dtypes.bfloat16]
ACTIVATIONS = ["Relu", "LeakyRelu", "Elu", "Selu", "Celu", "Sigmoid", "HardSigmoid", "HardSwish", "Softplus"]
FLOAT_UNARY = [*sorted(UNARY.keys() - {"Not", "BitwiseNot"}), *ACTIVATIONS, "Softsign", "Mish", "Gelu", "Swish"]
needs_opset_29 = pytest.mark.skipif(NEWEST_OPSET < 29, reason="the installed onnx is older than these operators")

EXPECTATIONS = [
    (Call("Max", f32([NAN, 1]), f32([0, NAN])), f32([NAN, NAN])),
    (Call("Min", f32([NAN, 1]), f32([0, NAN])), f32([NAN, NAN])),
    (Call("Clip", f32([NAN, -5, 5]), f32(2), f32(1)), f32([NAN, 1, 1])),
    (Call("MaxPool", f32([[[1, NAN, 3, 2]]]), kernel_shape=[2]), f32([[[NAN, NAN, 3]]])),
    (Call("ReduceMax", f32([[1, NAN], [-INF, -INF]]), i64([1]), keepdims=0), f32([NAN, -INF])),
    (Call("ReduceLogSumExp", f32([[-INF, -INF], [INF, 0], [900, -INF]]), i64([1])), f32([[-INF], [INF], [900]])),
    (Call("Sigmoid", f32([-INF, -200, 200])), f32([0, 0, 1])),
    (Call("Softplus", f32([-INF, 200, INF])), f32([0, 200, INF])),
    (Call("Softmax", f32([[-INF, -INF], [1e30, -INF]])), f32([[NAN, NAN], [1, 0]])),
    (Call("LogSoftmax", f32([[7, 7], [0, -INF]])), f32([[-math.log(2)] * 2, [0, -INF]])),
    (Call("Gemm", f32([[2]]), f32([[3]]), f32([NAN]), beta=0.0), f32([[6]])),
    (Call("LpNormalization", f32([[0, 0], [3, 4]])), f32([[0, 0], [0.6, 0.8]])),
    # Integers.
    (
        Call("Div", i64([7, -7, 7, INT64_MIN, INT64_MAX]), i64([0, 2, -2, -1, 2])),
        i64([0, -3, -3, INT64_MIN, 2**62 - 1]),
    ),
    (Call("Mod", i64([7, -7, INT64_MIN]), i64([0, 3, -1])), i64([0, 2, 0])),
    (Call("Mod", i64([7, -7, INT64_MIN]), i64([0, 3, -1]), fmod=1), i64([0, -1, 0])),
    (Call("Pow", i64([3, -3]), i64(39)), i64([3**39, -(3**39)])),
    (Call("ReduceMean", i64([2**60 + 1, 2**60 + 5])), i64([2**60 + 3])),
    (Call("Gemm", i64([[2**55 + 1]]), i64([[1]]), i64([1]), alpha=2.0), i64([[2**56 + 3]])),
    (Call("Range", i64(2**60), i64(2**60 + 3), i64(2)), i64([2**60, 2**60 + 2])),
    (Call("TopK", i64([INT64_MIN, 0, INT64_MAX]), i64([3]), outputs=2), i64([INT64_MAX, 0, INT64_MIN])),
    (Call("ReduceMin", i64([[], []]), i64([1])), i64([[INT64_MAX]] * 2)),
    (Call("Cast", i64([2**32 + 7, 200]), to=TensorProto.INT8), np.array([7, -56], np.int8)),
    (Call("Cast", texts(["100.5", "-1"]), to=TensorProto.INT32), np.array([100, -1], np.int32)),
    (Call("QuantizeLinear", f32([INF, -INF, 0.5]), f32(1), np.uint8(1)), np.array([255, 0, 1], np.uint8)),
    pytest.param(
        Call("ScatterElements", i64([INT64_MAX]), i64([0]), i64([INT64_MAX - 3]), reduction="mean", opset=29),
        i64([INT64_MAX - 2]),
        marks=needs_opset_29,
    ),
    # Strings, scalars and empty tensors.
    (Call("Pad", texts(["a"]), i64([1, 0])), texts(["", "a"])),
    (Call("Trilu", texts([["a", "b"], ["c", "d"]])), texts([["a", "b"], ["", "d"]])),
    (Call("Pad", f32([1]), i64([-2, 3]), f32(5)), f32([5, 5])),
    (Call("NonZero", f32(2)), np.empty((0, 1), np.int64)),
    (Call("ReduceSum", f32(2)), f32(2)),
    (Call("ScatterND", f32([1, 2]), np.empty((1, 0), np.int64), f32([[3, 4]])), f32([3, 4])),
    (Call("Einsum", np.ones((2, 3, 4), np.float32), equation="...i->i"), f32([6] * 4)),
    (Call("Reshape", noise(2, 0), i64([-1, 3])), noise(0, 3)),
    (Call("Tile", noise(2, 3), i64([0, 2])), noise(0, 6)),
    (Call("Softmax", noise(2, 0)), noise(2, 0)),
    (Call("Hardmax", noise(2, 0)), noise(2, 0)),
    (Call("CumSum", noise(2, 0), i64(1), exclusive=1), noise(2, 0)),
    (Call("Gather", noise(0, 3), i64([])), noise(0, 3)),
    (Call("Unique", noise(0, 3), axis=0), noise(0, 3)),
    (Call("Resize", noise(0, 3), None, f32([1, 2]), mode="linear"), noise(0, 6)),
    (Call("AveragePool", noise(0, 2, 4), kernel_shape=[2]), noise(0, 2, 3)),
    (Call("InstanceNormalization", noise(0, 2, 4), noise(2), noise(2)), noise(0, 2, 4)),
    (Call("ConvTranspose", noise(0, 2, 4), noise(2, 3, 2)), noise(0, 3, 5)),
]


@pytest.mark.parametrize(("call", "expected"), EXPECTATIONS, ids=lambda x: repr(x) if isinstance(x, Call) else "")
def test_gives_the_specified_value(call, expected):
    assert_same(call.run()[:1], [expected])


@pytest.mark.parametrize("op_type", FLOAT_UNARY)
def test_unary_operators_keep_nan_type_and_shape(op_type):
    for x in [f32(NAN), np.full(2, NAN, np.float16), np.empty((0, 2), ml_dtypes.bfloat16)]:
        if op_type in ("Expm1", "Log1p") and NEWEST_OPSET < 29:
            pytest.skip("the installed onnx is older than this operator")
        assert_same(Call(op_type, x, opset=NEWEST_OPSET).run(), [x])


@pytest.mark.parametrize("dtype", HALF_TYPES)
@pytest.mark.parametrize(
    ("op_type", "shapes", "attributes"),
    [
        ("ReduceSum", [(3000, 2)], {}),
        ("Sum", [(50,)] * 9, {}),
        ("MatMul", [(3, 500), (500, 2)], {}),
        ("Conv", [(1, 60, 9), (2, 60, 3), (2,)], {}),
        ("AveragePool", [(1, 2, 90)], {"kernel_shape": [30]}),
        ("Softmax", [(2, 300)], {}),
        ("LayerNormalization", [(2, 300), (300,)], {}),
        ("Gelu", [(300,)], {}),
    ],
)
def test_half_precision_rounds_once(dtype, op_type, shapes, attributes):
    inputs = [noise(*shape, dtype=dtype) for shape in shapes]
    (wide,) = Call(op_type, *(x.astype(np.float32) for x in inputs), **attributes).run()
    assert_same(Call(op_type, *inputs, **attributes).run(), [wide.astype(dtype)])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_erf_is_accurate_to_the_last_places(dtype):
    x = np.concatenate([np.linspace(-7, 7, 20_001), np.geomspace(1e-30, 1, 500), [INF, -INF]]).astype(dtype)
    (actual,) = Call("Erf", x).run()
    np.testing.assert_allclose(actual, [math.erf(value) for value in x], rtol=3 * np.finfo(dtype).eps)


def test_long_sums_stay_accurate_along_any_axis():
    (sums,) = Call("ReduceSum", np.full((1_000_000, 2), 0.1, np.float32), i64([0])).run()
    assert_same([sums], [f32([[100_000] * 2])])


def test_max_pool_never_points_at_padding():
    x = np.full((1, 1, 2), -128, np.int8)
    _, indices = Call("MaxPool", x, kernel_shape=[2], pads=[1, 1], outputs=2).run()
    assert indices.tolist() == [[[0, 0, 1]]]
