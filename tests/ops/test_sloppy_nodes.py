"""Nodes that ONNX's rules forbid or leave open, but that ONNX Runtime runs with a plain meaning."""

import numpy as np
import onnxruntime
import pytest
from support.accelerators import usable
from support.oracle import Case, assert_close
from support.runtime import equal, floats, model, refused
from support.single_node import f32, i64, noise, whole

import clika_core as clika

X, IMAGE, FILTERS = noise(2, 3, 4), noise(1, 2, 6, 6), noise(4, 2, 3, 3)
SCALE, ZERO = f32([0.1]), np.uint8([3])
QUANTIZED = SCALE, ZERO


def u8(*shape):
    return whole(0, 20, *shape, dtype=np.uint8)


def empty(*shape):
    return np.zeros(shape, np.float32)


CASES = [
    Case("Conv", IMAGE, FILTERS, auto_pad="", pads=[1, 1, 1, 1]),
    Case("ConvTranspose", IMAGE, noise(2, 3, 3, 3), auto_pad=""),
    Case("ConvInteger", u8(1, 2, 6, 6), u8(4, 2, 3, 3), ZERO, ZERO, auto_pad="", constants=[1]),
    Case("com.microsoft.FusedConv", IMAGE, FILTERS, auto_pad="", activation="Relu"),
    Case("MaxPool", IMAGE, kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1, auto_pad=""),
    Case("LayerNormalization", X, noise(4), stash_type=0),
    Case("SimplifiedLayerNormalization", X, noise(4), stash_type=0),
    Case("RMSNormalization", X, noise(4), stash_type=0, opset=23),
    Case("ScatterND", noise(4), i64([[1]]), f32([5]), reduction="", constants=[1, 2]),
    Case("Resize", IMAGE, None, f32([1, 1, 1.75, 0.75]), nearest_mode="", constants=[2]),
    Case("Squeeze", noise(1, 3, 1), axes=[0, 0], opset=11),
    Case("Squeeze", noise(1, 3, 1), i64([2, -1]), constants=[1]),
    Case("ReduceMean", X, i64([1, -2]), constants=[1]),
    Case("ReduceSumSquare", f32(3), i64([-1])),
    Case("MeanVarianceNormalization", noise(2, 3, 4, 2), axes=[0, 0, 2]),
    Case("Pad", X, i64([[0, 1, 0, 0, 1, 0]])),
    Case("Split", X, i64([]), outputs=2, opset=13),
    Case("Concat", empty(1, 0, 8), X, axis=1),
    Case("Concat", X, empty(0, 0, 0), -X, axis=-2),
    Case("Concat", empty(1, 0, 8), X, axis=1, constants=[0]),
    Case("Concat", empty(1, 0, 4), empty(2, 0, 3), axis=1),
    Case("com.microsoft.QLinearConcat", *QUANTIZED, u8(1, 0, 8), *QUANTIZED, u8(2, 3, 4), *QUANTIZED, axis=1),
    Case("QuantizeLinear", noise(5), SCALE),
    Case("QuantizeLinear", X, *QUANTIZED, axis=7),
    Case("DequantizeLinear", u8(5), *QUANTIZED),
    Case("DequantizeLinear", u8(2, 5), *QUANTIZED),
    Case("QLinearMatMul", u8(3, 4), *QUANTIZED, u8(4, 5), *QUANTIZED, *QUANTIZED, constants=[3]),
    Case("QLinearConv", u8(1, 2, 6, 6), *QUANTIZED, u8(4, 2, 3, 3), *QUANTIZED, SCALE * 9, ZERO, constants=[3]),
]


def with_open_sizes(case):
    proto = case.model()
    for value in proto.graph.input:
        for axis, dim in enumerate(value.type.tensor_type.shape.dim):
            dim.dim_param = f"{value.name}_{axis}"
    return proto


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("case", CASES, ids=repr)
def test_gives_what_onnxruntime_gives(case, jit):
    proto = with_open_sizes(case)
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    with clika.load(proto, jit=jit) as graph:
        assert_close(graph.run(case.feeds), session.run(None, case.feeds), 1e-4)
        assert not jit or [node for node in graph.placement_report() if "numpy" in node.kernel] == []


@pytest.mark.parametrize("device", ["cpu", "opencl"])
@pytest.mark.parametrize("past_dims", ["a,p,c", "1,p,8"])
def test_the_shape_after_a_concat_is_not_that_of_an_empty_part(past_dims, device):
    text = f"""(float[{past_dims}] past, float[b,t,d] x) => (float[?,?,?] y, int64[3] s) {{
        old = Neg(past) joined = Concat<axis=1>(old, x) y = Abs(joined) s = Shape(joined) }}"""
    with clika.load(model(text), usable(device), cpu_fallback=False) as graph:
        for past, x in ((empty(1, 0, 8), floats(2, 3, 4)), (floats(1, 2, 8), floats(1, 3, 8))) * 2:
            joined = np.concatenate([past, x], 1) if past.size else x
            equal(graph.run([past, x]), [abs(joined), i64(joined.shape)])


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("shape", [(0, 5, 4), (2, 5, 0), (0,)])
def test_concat_refuses_an_empty_part_that_would_leave_a_hole_or_has_another_rank(shape, jit):
    case = Case("Concat", X, empty(*shape), axis=1)
    with refused("INVALID_ARGUMENT", "Concat"):
        clika.load(with_open_sizes(case), jit=jit).run(case.feeds)


def test_one_graph_takes_a_scale_for_the_tensor_and_one_for_each_column():
    graph = clika.load(model("(uint8[n,m] x, float[k] scale) => (float[n,m] y) { y = DequantizeLinear(x, scale) }"))
    for scale in (f32([2]), f32([1, 2, 3]), f32([4])):
        equal(graph.run([u8(2, 3), scale]), [u8(2, 3) * scale])
