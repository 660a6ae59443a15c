import collections

import numpy as np
import onnx
import pytest
from support.rewrites import floats, ints, parse, run_in_onnxruntime

import clika_core as clika
from clika_transforms.quantize import calibrate, int8_transform, quantize

F32 = np.float32
RESIDUAL = """(float[N,3,8,8] x) => (float[N,5] y) {
    c1 = Conv<pads=[1,1,1,1]>(x, w1, b1)
    r1 = Relu(c1)
    pooled = MaxPool<kernel_shape=[2,2], strides=[2,2]>(r1)
    c2 = Conv<pads=[1,1,1,1], group=2>(pooled, w2)
    joined = Add(c2, pooled)
    r2 = Clip(joined, low, high)
    mean = GlobalAveragePool(r2)
    flat = Flatten(mean)
    y = Gemm<transB=1>(flat, w3, b3)
}"""
WEIGHTS = {
    # Channels of very different sizes, which one scale for all would ruin.
    "w1": floats(4, 3, 3, 3) * F32([0.3, 0.1, 0.001, 0]).reshape(4, 1, 1, 1),
    "b1": F32([0.1, -0.2, 0.5, 1]),
    "w2": floats(4, 2, 3, 3) / 4,
    "w3": floats(5, 4),
    "b3": floats(5),
    "low": F32(0),
    "high": F32(6),
}


def samples(*shape):
    rng = np.random.default_rng(0)
    return [{"x": rng.standard_normal(shape).astype(F32)} for _ in range(4)]


def saved(model, tmp_path):
    model.save(tmp_path / "model.onnx")
    proto = onnx.load(tmp_path / "model.onnx")
    onnx.checker.check_model(proto, full_check=True)
    return proto


def check_close(original, quantized, feeds):
    (wanted,) = run_in_onnxruntime(original, feeds)
    for (found,) in (run_in_onnxruntime(quantized, feeds), clika.load(quantized).run(feeds)):
        assert 0 < np.linalg.norm(found - wanted) < 0.03 * np.linalg.norm(wanted)


@pytest.mark.parametrize("opset", [11, 13, 21])
def test_a_residual_network_is_8_bit_between_its_layers(opset, tmp_path):
    model, feeds = parse(RESIDUAL, opset, 10, **WEIGHTS), samples(2, 3, 8, 8)
    result = saved(quantize(model, iter(feeds)), tmp_path)
    assert result.opset_import[0].version == max(opset, 13)
    check_close(model, result, feeds[0])

    producers = {node.output[0]: node for node in result.graph.node}
    rounded = [node.input[0] for node in result.graph.node if node.op_type == "QuantizeLinear"]
    assert rounded == ["x", "r1", "pooled", "c2", "r2", "mean", "flat"]
    for name in ("c1", "pooled", "c2", "joined", "mean", "flat", "y"):
        assert {producers[source].op_type for source in producers[name].input} == {"DequantizeLinear"}

    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in result.graph.initializer}
    (_, scale, zero), weights, bias = (
        [constants.get(name) for name in producers[source].input] for source in producers["c1"].input
    )
    assert (zero.dtype, weights[0].dtype, bias[0].dtype) == (np.uint8, np.int8, np.int32)
    assert np.abs(weights[0]).max((1, 2, 3)).tolist() == [127, 127, 127, 0]
    assert not weights[2].any()
    np.testing.assert_array_equal(bias[1], scale * weights[1])
    np.testing.assert_allclose(bias[0] * bias[1], WEIGHTS["b1"], atol=1e-4)


def test_products_are_quantized_and_the_rest_stays_float(tmp_path):
    text = """(float[N,6,8] x) => (float[N,6,6] y) {
        p = MatMul(x, w)
        q = Add(p, b)
        u = Unsqueeze<axes=[0]>(q)
        t = Tanh(u)
        s = Squeeze<axes=[0]>(t)
        k = Transpose<perm=[0,2,1]>(x)
        scores = MatMul(s, k)
        y = Softmax<axis=1>(scores)
    }"""
    model, feeds = parse(text, 11, 6, w=floats(8, 8) / 8, b=floats(8)), samples(2, 6, 8)
    result = saved(quantize(clika.OnnxModel.open(model), feeds), tmp_path)
    counts = collections.Counter(node.op_type for node in result.graph.node)
    assert (counts["QuantizeLinear"], counts["DequantizeLinear"]) == (1, 2)
    check_close(model, result, feeds[0])


def test_the_transform_takes_recorded_ranges_and_leaves_other_layers_alone():
    text = "(float[N,4] x) => (float[N,4] y) { h = Gemm(x, w) y = Gemm(h, w) }"
    graph = clika.OnnxModel.open(parse(text, w=floats(4, 4))).compile()
    graph.transforms.append(int8_transform({"x": (-np.inf, 1.0), "h": (1.0, 2.0)}))
    report = graph.optimize()
    assert (report.failures, report.converged, report.changes["quantize_int8"]) == ({}, True, 1)
    assert [node.op_type for node in graph.model.graph] == ["Gemm", "QuantizeLinear", *["DequantizeLinear"] * 2, "Gemm"]


def test_calibration_spans_all_samples():
    graph = clika.load(parse("(float[N] x) => (float[N] y) { n = Neg(x) y = Relu(n) }"))
    ranges = calibrate(graph, [{"x": F32([1, np.nan, 2])}, {"x": F32([-3])}])
    assert ranges == {"x": (-3, 2), "n": (-2, 3), "y": (0, 3)}


def test_an_input_that_is_always_zero():
    model = parse("(float[1,4] x) => (float[1,5] y) { y = Gemm<transB=1>(x, w3, b3) }", **WEIGHTS)
    feeds = {"x": np.zeros((1, 4), F32)}
    (found,) = quantize(model, [feeds]).compile().finalize().run(feeds)
    np.testing.assert_allclose(found[0], WEIGHTS["b3"], atol=0.02)


@pytest.mark.parametrize(
    ("body", "feeds", "message"),
    [
        ("y = MatMul(x, w)", [], "at least one sample"),
        ("y = MatMul(x, w)", {"x": floats(1, 4)}, "put it in a list"),
        ("y = MatMul(x, w)", [{"z": floats(1, 4)}], "'[xz]'"),
        ("y = Tile(x, twice)", [{"x": floats(1, 4)}], "nothing to quantize"),
    ],
)
def test_refusals(body, feeds, message):
    with pytest.raises(clika.ClikaError, match=message) as raised:
        quantize(parse(f"(float[N,4] x) => (float[?,4] y) {{ {body} }}", w=floats(4, 4), twice=ints(2, 1)), feeds)
    assert raised.value.code is clika.Status.INVALID_ARGUMENT
