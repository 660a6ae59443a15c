"""Combinations of attributes that ONNX's own cases leave out."""

from itertools import product

import numpy as np
import pytest
from onnx import TensorProto
from support.single_node import INT64_MAX, INT64_MIN, Call, assert_same, f32, i64, noise, texts, whole

IMAGE = noise(2, 4, 7, 6)
BYTES = whole(0, 255, 2, 4, 7, 6, dtype=np.uint8)
PADDINGS = [{"pads": [1, 0, 0, 1]}, {"auto_pad": "SAME_UPPER"}, {"auto_pad": "SAME_LOWER"}, {"auto_pad": "VALID"}]
REDUCTIONS = ["Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSum", "LogSumExp"]
COORDINATES = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]


def convolutions():
    for padding, group in product(PADDINGS, [1, 2, 4]):
        yield Call("Conv", IMAGE, noise(8, 4 // group, 3, 2), noise(8), group=group, strides=[2, 1], **padding)
        yield Call("ConvTranspose", IMAGE, noise(4, 3, 3, 4), noise(3 * group), group=group, strides=[2, 3], **padding)
    yield Call("Conv", noise(1, 2, 5, 6, 7), noise(3, 2, 2, 3, 2), dilations=[2, 1, 3], pads=[1, 0, 2, 0, 1, 1])
    yield Call("Conv", noise(0, 2, 5), noise(3, 2, 2))
    yield Call("Conv", noise(1, 4, 300_000), noise(2, 4, 3), pads=[1, 1])  # more than one band of patches
    yield Call("ConvTranspose", noise(1, 2, 5), noise(2, 3, 3), strides=[3], dilations=[2], output_padding=[2])
    yield Call("ConvTranspose", IMAGE, noise(4, 1, 3, 3), strides=[2, 2], output_shape=[14, 12])


def poolings():
    for op_type in ["MaxPool", "AveragePool", "LpPool"]:
        for padding in PADDINGS:
            yield Call(op_type, IMAGE, kernel_shape=[3, 2], strides=[2, 2], **padding)
        yield Call(op_type, IMAGE, kernel_shape=[2, 3], strides=[3, 2], dilations=[2, 1], ceil_mode=1, **PADDINGS[0])
        yield Call(op_type, noise(1, 2, 2, 8), kernel_shape=[3, 2], strides=[3, 2])  # overhangs the input
        yield Call(op_type, noise(1, 2, 90), kernel_shape=[40], strides=[7])
    yield Call(
        "AveragePool", IMAGE, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4, ceil_mode=1, count_include_pad=1
    )
    for order in [0, 1]:
        yield Call("MaxPool", IMAGE.round(), kernel_shape=[3, 2], pads=[1] * 4, storage_order=order, outputs=2)
    yield Call("MaxPool", BYTES.view(np.int8), kernel_shape=[2, 2], pads=[1] * 4)
    yield Call("GlobalLpPool", IMAGE, p=3, opset=21)
    yield Call("MaxUnpool", noise(1, 1, 2, 2), i64([[[[6, 3], [10, 18]]]]), i64([1, 1, 5, 5]), kernel_shape=[2, 2])


def resizings():
    for mode, coordinates in product(["nearest", "linear", "cubic"], COORDINATES):
        how = {"mode": mode, "coordinate_transformation_mode": coordinates}
        yield Call("Resize", IMAGE, None, f32([1, 1, 1.75, 0.6]), **how)
        yield Call("Resize", IMAGE, None, None, i64([2, 4, 1, 11]), **how)
    for rounding in ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]:
        how = {"nearest_mode": rounding, "coordinate_transformation_mode": "asymmetric"}
        yield Call("Resize", noise(13, 9), None, None, i64([14, 3]), **how)
        yield Call("Resize", noise(10, 9), None, f32([0.7, 1 / 3]), **how)
    for mode in ["linear", "cubic"]:
        yield Call("Resize", IMAGE, None, None, i64([2, 4, 3, 4]), mode=mode, antialias=1, exclude_outside=1)


def reductions():
    for name, axes in product(REDUCTIONS, [[], [-1, 0]]):
        yield Call(f"Reduce{name}", np.abs(noise(2, 3, 4)), i64(axes), keepdims=0, noop_with_empty_axes=1)
        if "Log" not in name:  # integer logarithms have no specified rounding, and opset 28 drops them
            yield Call(f"Reduce{name}", whole(1, 4, 2, 3, 2, dtype=np.int32), i64(axes))
    yield Call("ReduceMean", i64([[-7, 2], [7, -2]]), i64([1]))
    for largest in [0, 1]:
        yield Call("TopK", whole(0, 3, 9, 4), i64([5]), axis=0, largest=largest, outputs=2)
    for ordered, axis in product([0, 1], [{}, {"axis": 1}, {"axis": -1}]):
        yield Call("Unique", whole(0, 1, 2, 6, 3), sorted=ordered, outputs=4, **axis)
    yield Call("Unique", texts(["b", "a", "b", ""]), sorted=0, outputs=4)
    yield Call("CumSum", noise(3, 4), i64(-2), exclusive=1, reverse=1)


def selections():
    for mode in ["constant", "edge", "reflect", "wrap"]:
        yield Call("Pad", noise(5, 6), i64([2, -1, -1, 3]), mode=mode)
    for start, end, step in [(-9, INT64_MIN, -1), (INT64_MAX, -9, -2), (3, 1, 1), (1, INT64_MAX, INT64_MAX)]:
        yield Call("Slice", noise(5, 2), i64([start]), i64([end]), i64([0]), i64([step]))
    yield Call("Gather", texts(["a", "b"]), i64(-1))
    yield Call("GatherND", texts([["a", "b"]]), i64([0, -1]))
    yield Call("GatherND", noise(2, 3, 4, 5), whole(-3, 2, 2, 6, 2), batch_dims=1)
    yield Call("GatherElements", noise(3, 4), whole(-4, 3, 2, 7), axis=1)
    for reduction in ["add", "mul", "max", "min"]:
        yield Call("ScatterElements", noise(3, 4), whole(-3, 2, 5, 2), noise(5, 2), reduction=reduction)
        yield Call("ScatterND", noise(3, 4), whole(-3, 2, 5, 1), noise(5, 4), reduction=reduction)
    yield Call("ReverseSequence", noise(3, 4, 2), i64([4, 1, 3]), batch_axis=0, time_axis=1)
    yield Call("OneHot", i64([[0, -1], [3, -4]]), i64(3), f32([2, 5]), axis=1)
    yield Call("Range", f32(0.2), f32(-0.6), f32(-0.1))


def quantized():
    weights, zero = whole(-64, 63, 6, 5, dtype=np.int8), np.uint8(131)
    yield Call("MatMulInteger", BYTES, weights, zero, whole(-9, 9, 5, dtype=np.int8))
    scales = np.abs(noise(5)) / 100
    yield Call("QLinearMatMul", BYTES, f32(0.1), zero, weights, scales, np.zeros(5, np.int8), f32(0.3), zero)
    yield Call("ConvInteger", BYTES, BYTES[..., :2, :2], zero, np.uint8(7), pads=[1, 0, 0, 1])
    for x in [noise(50), np.abs(noise(50)), np.zeros(3, np.float32)]:
        yield Call("DynamicQuantizeLinear", x, outputs=3)
    blocks = np.abs(noise(2, 3)) / 50, whole(-9, 9, 2, 3, dtype=np.int8)
    yield Call("QuantizeLinear", noise(2, 7), *blocks, block_size=3)
    yield Call("DequantizeLinear", whole(-128, 127, 2, 7, dtype=np.int8), *blocks, block_size=3)


def others():
    yield Call("Cast", f32([1, 0.1, -314.15926, 1e20, np.nan, -np.inf]), to=TensorProto.STRING)
    yield Call("Cast", texts(["-7", "9007199254740993"]), to=TensorProto.INT64)
    yield Call("Cast", texts(["1e-3", "+INF", "nan"]), to=TensorProto.FLOAT)
    yield Call("Pow", i64([-3, -1, -1, 1, 2, 5]), i64([3, -2, -3, -4, -1, 0]))
    yield Call("Einsum", noise(2, 3, 4), noise(4, 4), equation="... iJ, JJ")
    yield Call("MatMul", noise(4), noise(2, 4, 3))
    yield Call("MatMul", noise(2, 3, 0), noise(0, 5))
    yield Call("LRN", IMAGE, size=3, alpha=0.5)
    yield Call("BatchNormalization", noise(5), *np.abs(noise(4, 1)))
    yield Call("LayerNormalization", IMAGE, noise(7, 6), axis=2, outputs=3)


FAMILIES = [convolutions, poolings, resizings, reductions, selections, quantized, others]


@pytest.mark.parametrize("call", [call for family in FAMILIES for call in family()], ids=repr)
def test_agrees_with_onnxruntime(call):
    assert_same(call.run(), call.run_onnxruntime())
