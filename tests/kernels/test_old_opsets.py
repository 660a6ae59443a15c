"""Old versions of operators keep their meaning when they are rewritten to the newest form."""

from collections import defaultdict

import numpy as np
import onnx
import pytest
from support.single_node import Call, assert_same, f32, i64, noise

from clika_core._compiler.normalize import normalize
from clika_core.backend import Node, Value
from clika_core.ops._catalog import built_in

X = noise(2, 4, 3, 5)
PER_CHANNEL, PER_ELEMENT = np.abs(noise(4, 4)) + 0.5, np.abs(noise(4, 4, 3, 5)) + 0.5
REDUCTIONS = ["L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare"]

IN_ONNXRUNTIME = [
    *(Call(f"Reduce{name}", np.abs(X), axes=[1, -1], keepdims=0, opset=11) for name in REDUCTIONS),
    *(Call(op_type, X, opset=11) for op_type in ["Softmax", "LogSoftmax", "Hardmax", "ReduceMean"]),
    *(Call("Softmax", X, axis=axis, opset=12) for axis in [0, -2, -1]),
    Call("Squeeze", noise(1, 3, 1), axes=[2], opset=11),
    Call("Unsqueeze", X, axes=[4, 0], opset=7),
    Call("Slice", X, starts=[1, -3], ends=[9, -1], axes=[1, 3], opset=9),
    Call("Slice", X, starts=[1], ends=[2], opset=9),
    Call("Split", X, split=[1, 3], axis=1, outputs=2, opset=11),
    Call("Split", X, axis=2, outputs=3, opset=13),
    Call("TopK", X, k=2, axis=1, outputs=2, opset=9),
    Call("Pad", X.astype(np.float64), pads=[0, 0, 1, 2, 0, 1, 0, -1], value=1.5, opset=10),
    Call("Pad", X, pads=[0, 0, 1, 2, 0, 0, 2, 1], mode="reflect", opset=7),
    Call("Clip", f32([-np.inf, -1, 0.25, 1, np.inf]), max=0.5, opset=10),
    Call("Dropout", X, ratio=0.5, opset=10),
    Call("Scatter", noise(3, 2), i64([[2, 0]]), noise(1, 2), opset=10),
    Call("BatchNormalization", X, *PER_CHANNEL, opset=7),
    Call("BatchNormalization", X, *PER_ELEMENT, spatial=0, opset=7),
    *(Call("Upsample", X, scales=[1.0, 1.0, 1.5, 2.0], mode=mode, opset=7) for mode in ["nearest", "linear"]),
    Call("Upsample", X, f32([1, 1, 3, 1.4]), opset=9),
    *(Call("Resize", X, f32([1, 1, 1.7, 0.6]), mode=mode, opset=10) for mode in ["nearest", "linear"]),
    Call(
        "Resize",
        X,
        f32([]),
        f32([]),
        i64([2, 4, 7, 2]),
        coordinate_transformation_mode="tf_half_pixel_for_nn",
        opset=11,
    ),
    Call("DFT", noise(2, 4, 8, 1), opset=17),
    Call("GridSample", X, noise(2, 3, 3, 2), mode="bicubic", opset=16),
    Call("RoiAlign", X, f32([[0.5, 0, 3, 2]]), i64([1]), output_height=2, output_width=2, opset=10),
    Call("HammingWindow", i64(9), opset=17),
]

# Each old call, and a newer one that means the same.
EQUIVALENTS = [
    (Call("Add", X, noise(4, 3), broadcast=1, axis=1, opset=6), Call("Add", X, noise(4, 3)[..., None])),
    (Call("Less", X, noise(5), broadcast=1, opset=6), Call("Less", X, noise(5))),
    (Call("PRelu", X, noise(4), opset=6), Call("PRelu", X, noise(4)[:, None, None])),
    (Call("PRelu", X, -X, opset=6), Call("PRelu", X, -X)),
    (Call("Relu", X, consumed_inputs=[0], opset=5), Call("Relu", X)),
    (Call("Gemm", X[0, 0], noise(5, 2), noise(2), broadcast=1, opset=6), Call("Gemm", X[0, 0], noise(5, 2), noise(2))),
    (Call("BatchNormalization", X, *PER_CHANNEL, is_test=1, opset=6), Call("BatchNormalization", X, *PER_CHANNEL)),
    (
        Call("BatchNormalization", X, *PER_CHANNEL, outputs=5, opset=9),
        Call("BatchNormalization", X, *PER_CHANNEL, outputs=3, training_mode=1),
    ),
    (
        Call("GroupNormalization", X, f32([2, 3]), f32([5, 7]), num_groups=2, opset=18),
        Call("GroupNormalization", X, f32([2, 2, 3, 3]), f32([5, 5, 7, 7]), num_groups=2),
    ),
    (Call("Reshape", X, shape=[0, -1], opset=4), Call("Flatten", X)),
    (Call("Concat", X, X, opset=3), Call("Concat", X, X, axis=1)),
    (Call("Cast", X, to="INT32", opset=5), Call("Cast", X, to=onnx.TensorProto.INT32)),
    (Call("Tile", X, f32(3), f32(2), opset=5), Call("Tile", X, i64([1, 1, 3, 1]))),
    (Call("Pad", noise(3), paddings=[1, 2], opset=1), Call("Pad", noise(3), i64([1, 2]))),
    (
        Call("Upsample", X, height_scale=2.0, width_scale=3.0, mode="bilinear", opset=6),
        Call("Upsample", X, f32([1, 1, 2, 3]), mode="linear", opset=9),
    ),
]


@pytest.mark.parametrize("call", IN_ONNXRUNTIME, ids=repr)
def test_agrees_with_onnxruntime(call):
    assert_same(call.run(), call.run_onnxruntime())


@pytest.mark.parametrize(("old", "new"), EQUIVALENTS, ids=repr)
def test_means_the_same_as_the_new_form(old, new):
    expected = new.run()
    assert_same(old.run()[: len(expected)], expected)


def test_dropout_mask_had_the_type_of_the_data():
    assert_same(Call("Dropout", X, outputs=2, opset=7).run(), [X, np.ones_like(X)])


def test_other_domains_are_left_alone():
    node = Node("Softmax", [Value("x")], [Value("y")], domain="custom")
    assert normalize(node, 1, {}) == [node]
    assert node.attributes == {}


def test_every_attribute_that_onnx_dropped_has_a_rule():
    history = defaultdict(list)
    for schema in onnx.defs.get_all_schemas_with_history():
        if not schema.domain:
            history[schema.name].append(schema)
    unhandled = [
        (name, schema.since_version)
        for name, schemas in history.items()
        for schema in schemas
        if schema.attributes.keys() - onnx.defs.get_schema(name).attributes.keys() - {"consumed_inputs"}
        and not any(schema.since_version < version for version in getattr(built_in().get(name), "upgrades", ()))
    ]
    assert unhandled == []
