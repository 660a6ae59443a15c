"""What numpy would wrap, clamp or broadcast is refused, with the cause."""

import numpy as np
import pytest
from onnx import TensorProto
from support.single_node import Call, f32, i64, noise, texts

import clika_core as clika

X, IMAGE = noise(2, 3), noise(1, 4, 5, 5)

REFUSALS = [
    (Call("Gather", X, i64([2])), "index 2"),
    (Call("Gather", noise(2, 0), i64([-3])), "index -3"),
    (Call("Gather", X, i64([0]), axis=2), "axis 2"),
    (Call("GatherElements", X, i64([[3]]), axis=1), "index 3"),
    (Call("GatherElements", X, np.zeros((1, 4), np.int64)), "indices"),
    (Call("GatherND", X, i64([[0, -4]])), "index -4"),
    (Call("ScatterND", X, i64([[0], [1]]), noise(1, 3)), "updates"),
    (Call("ScatterElements", X, i64([[2]]), f32([[1]])), "index 2"),
    (Call("ScatterElements", X, i64([[0]]), f32([[1]]), reduction="sum"), "reduction"),
    (Call("Compress", X, np.array([False, False, True]), axis=0), "index 2"),
    (Call("ReverseSequence", X, i64([1, 3, 1])), "sequence_lens"),
    (Call("Slice", X, i64([0]), i64([1]), i64([0]), i64([0])), "step"),
    (Call("Slice", X, i64([0, 0]), i64([1, 1]), i64([1, -1])), "axes|axis"),
    (Call("Reshape", X, i64([-2, 3])), "shape|size"),
    (Call("Reshape", X, i64([4, -1])), "shape|elements"),
    (Call("Squeeze", X, i64([0])), "size"),
    (Call("Transpose", X, perm=[0, 0]), "perm"),
    (Call("Split", X, i64([1, 1]), axis=1, outputs=2), "split"),
    (Call("Tile", X, i64([2])), "repeats"),
    (Call("Pad", X, i64([1, 1])), "pads"),
    (Call("Pad", X, i64([0] * 4), mode="mirror"), "mode"),
    (Call("Pad", noise(0), i64([1, 1]), mode="edge"), "edge"),
    (Call("TopK", X, i64([4]), outputs=2), "K"),
    (Call("ArgMax", noise(2, 0), axis=1), "no element|empty"),
    (Call("ReduceSum", X, i64([2])), "axis 2"),
    (Call("Softmax", X, axis=-3), "axis -3"),
    (Call("Range", f32(0), f32(1), f32(0)), "range"),
    (Call("Add", X, X.astype(np.float64)), "float64"),
    (Call("PRelu", X, noise(4, 2, 3)), "broadcast"),
    (Call("Clip", X, noise(3)), "one element"),
    (Call("Gemm", X, noise(3, 1), noise(2, 5)), "broadcast"),
    (Call("Conv", IMAGE, noise(2, 3, 1, 1)), "weights"),
    (Call("Conv", IMAGE, noise(2, 4, 1, 1), noise(1)), "shape|size"),
    (Call("Conv", IMAGE, noise(2, 4, 7, 7)), "does not fit"),
    (Call("MaxPool", IMAGE, kernel_shape=[2, 2], strides=[0, 1]), "strides"),
    (Call("BatchNormalization", IMAGE, *noise(4, 1)), "shape|size"),
    (Call("Resize", X, None, f32([1, -1])), "positive"),
    (Call("Resize", X, None, f32([1, 2]), i64([2, 6])), "exactly one"),
    (Call("DequantizeLinear", np.zeros((2, 3), np.int8), noise(2)), "scale"),
    (Call("Cast", texts(["seven"]), to=TensorProto.FLOAT), "seven"),
]


@pytest.mark.parametrize(("call", "cause"), REFUSALS, ids=str)
def test_is_refused_with_the_cause(call, cause):
    with pytest.raises(clika.ClikaError, match=cause) as raised:
        call.run()
    assert raised.value.code is clika.Status.INVALID_ARGUMENT


@pytest.mark.parametrize(
    "call",
    [
        Call("ConstantOfShape", i64([2**30, 2**30])),
        Call("Expand", X, i64([2**50, 1, 1])),
        Call("Tile", X, i64([2**30, 2**30])),
        Call("Range", i64(0), i64(2**60), i64(1)),
        Call("Pad", X, i64([2**30] * 4)),
        Call("Resize", X, None, f32([1e9, 1e9])),
    ],
    ids=repr,
)
def test_a_huge_result_is_refused_before_it_is_made(call):
    with pytest.raises(clika.ClikaError) as raised:
        call.run()
    assert raised.value.code is clika.Status.RESOURCE_EXHAUSTED
