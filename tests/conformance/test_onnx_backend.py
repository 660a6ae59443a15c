import unittest

import numpy as np
import onnx.backend.test
import onnx.parser
import pytest

import clika_core as clika
from clika_core import onnx_backend

X = np.array([-1, 2], np.float32)


def model(op_type):
    header = '<ir_version: 8, opset_import: ["" : 17, "other" : 1]>'
    return onnx.parser.parse_model(f"{header} g (float[2] x) => (float[2] y) {{ y = {op_type}(x) }}")


@pytest.mark.parametrize("inputs", [X, [X], {"x": X}])
def test_outputs_go_by_position_and_name(inputs):
    outputs = onnx_backend.prepare(model("Neg"), "CPU", jit=False).run(inputs)
    assert outputs["y"].tolist() == outputs[0].tolist() == [1, -2]


def test_run_node_takes_omitted_inputs_and_an_opset():
    clip = onnx.helper.make_node("Clip", ["x", "", "high"], ["y"])
    assert onnx_backend.run_node(clip, [X, np.float32(1)])[0].tolist() == [-1, 1]
    old = onnx.helper.make_node("Clip", ["x"], ["y"], min=0.0)
    assert onnx_backend.run_node(old, {"x": X}, opset_version=9)[0].tolist() == [0, 2]
    with pytest.raises(clika.ClikaError, match="the node has 2 inputs"):
        onnx_backend.run_node(clip, [X])


def test_it_says_what_it_supports():
    assert onnx_backend.supports_device("CPU")
    assert not onnx_backend.supports_device("CPU:7")
    assert onnx_backend.is_compatible(model("Neg"))
    assert not onnx_backend.is_compatible(model("other.Unknown"))


@pytest.mark.filterwarnings("ignore::RuntimeWarning:onnx")
def test_onnx_own_runner_accepts_it():
    cases = onnx.backend.test.BackendTest(onnx_backend).test_cases["OnnxBackendNodeModelTest"]
    names = ["test_add_bcast", "test_if_seq", "test_optional_has_element_empty_optional_input", "test_top_k"]
    result = unittest.TestResult()
    unittest.TestSuite(cases(f"{name}_cpu") for name in names).run(result)
    assert (result.testsRun, result.errors, result.failures, result.skipped) == (4, [], [], [])
