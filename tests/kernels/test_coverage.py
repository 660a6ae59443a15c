"""Holds the built-in operators against those of ONNX Runtime's CPU provider, and runs what its tools write."""

import re
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.capi._pybind_state import get_all_opkernel_def
from support.models import parse, refused
from support.oracle import assert_close, other_noise
from support.single_node import noise, whole

import clika_core as clika
from clika_core.ops._catalog import built_in
from clika_cpu.kernels import all_kernels

LEVELS = onnxruntime.GraphOptimizationLevel


def test_the_docs_name_every_operator_that_is_left_out():
    kernels = (kernel for kernel in get_all_opkernel_def() if kernel.provider == "CPUExecutionProvider")
    theirs = {f"{kernel.domain}.{kernel.op_name}".lstrip(".") for kernel in kernels}
    ours = {kernel.operator for kernel in all_kernels()} | {name for name, op in built_in().items() if op.upgrades}
    page = (Path(__file__).parents[2] / "docs/operators.md").read_text()
    section = page.partition("### Left out")[2].partition("\n#")[0]
    assert theirs - ours == set(re.findall(r"^\| `([\w.]+)` \|", section, re.MULTILINE))


def convolutional(quantized):
    def faked(name):
        return f"{name}q = QuantizeLinear({name}f, step, zero) {name} = DequantizeLinear({name}q, step, zero)"

    def layer(name, call):
        return f"{name}f = {call} {faked(name)} " if quantized else f"{name} = {call} "

    text = "w = DequantizeLinear(levels, fine, none) " + layer("a", "Identity(x)")
    text += layer("b", "Conv<pads = [1, 1, 1, 1]>(a, w)") + layer("c", "LeakyRelu(b)")
    text += layer("d", "MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(c)") + layer(
        "e", "Conv<pads = [1, 1, 1, 1]>(d, w)"
    )
    text += layer("f", "Add(d, e)") + layer("g", "Concat<axis = 1>(f, d)") + layer("h", "Sigmoid(g)")
    text += layer("i", "AveragePool<kernel_shape = [2, 2]>(h)") + layer("y", "GlobalAveragePool(i)")
    weights = {"levels": whole(-60, 60, 16, 16, 3, 3, dtype=np.int8), "fine": np.float32(0.002), "none": np.int8(0)}
    if not quantized:
        text, weights = text.partition("none) ")[2], {"w": noise(16, 16, 3, 3) / 10}
    steps = {"step": np.float32(0.05), "zero": np.uint8(128)} if quantized else {}
    return parse(f"g (float[1, 16, 8, 8] x) => (float[1, 32, 1, 1] y) {{ {text} }}", **weights, **steps)


def saved(proto, level, path):
    """The file that ONNX Runtime writes, and its session."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.optimized_model_filepath = level, str(path)
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    return onnx.load(path), session


@pytest.mark.parametrize(
    ("quantized", "level"),
    [(False, LEVELS.ORT_ENABLE_EXTENDED), (True, LEVELS.ORT_ENABLE_EXTENDED), (True, LEVELS.ORT_ENABLE_ALL)],
)
def test_an_optimized_file_runs(quantized, level, tmp_path):
    proto, session = saved(convolutional(quantized), level, tmp_path / "saved.onnx")
    assert "com.microsoft" in {node.domain for node in proto.graph.node}
    feeds = {"x": other_noise(1, 16, 8, 8)}
    assert_close(clika.load(proto).run(feeds), session.run(None, feeds), 0.051 if quantized else 1e-5)


def test_a_layout_for_one_processor_is_refused_with_advice(tmp_path):
    proto, _ = saved(convolutional(quantized=False), LEVELS.ORT_ENABLE_ALL, tmp_path / "saved.onnx")
    if "com.microsoft.nchwc" not in {node.domain for node in proto.graph.node}:
        pytest.skip("ONNX Runtime has no blocked layout for this processor")
    with refused(clika.Status.UNIMPLEMENTED, "save it again .* ORT_ENABLE_EXTENDED or lower"):
        clika.load(proto)
