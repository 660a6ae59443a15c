"""`clika optimize` and `clika quantize`."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from support.fake_device import Plugin, registered
from support.model_files import normal, write, write_network
from support.models import run_elsewhere

from clika_core.transform import Transform

FEEDS = {"image": normal(2, 8, 6, 6)}


def operators(path):
    return [node.op_type for node in onnx.load(path).graph.node]


def relu_to_abs(model):
    nodes = [node for node in model.graph if node.op_type == "Relu"]
    for node in nodes:
        node.op_type = "Abs"
    return bool(nodes)


def test_optimize_in_place(cli):
    expected = run_elsewhere(write_network(), FEEDS)
    assert "6 nodes -> 4" in cli("optimize", "model.onnx", "model.onnx")
    onnx.checker.check_model("model.onnx", full_check=True)
    assert operators("model.onnx") == ["Conv", "Relu", "Flatten", "MatMul"]
    np.testing.assert_array_equal(run_elsewhere("model.onnx", FEEDS), expected)


def test_optimize_finds_a_bad_transform(cli):
    command = ["optimize", write_network(), "out.onnx"]
    with registered(Plugin("none", transforms=[Transform("relu_to_abs", relu_to_abs, priority=-999)])):
        facts = cli.json(*command, status=1)
        assert "--stop-after" in cli.stderr
        assert not facts["saved"]
        assert not Path("out.onnx").exists()
        good = facts["applied"].index("relu_to_abs")
        assert cli.json(*command, "--stop-after", good)["errors"] == {"logits": 0}
        assert "was made by relu_to_abs" in cli(*command, "--stop-after", good + 1, status=1)
        assert cli.json(*command, "--skip", "relu_to_abs")["saved"]
        cli(*command, "--no-check")
    assert "Abs" in operators("out.onnx")


def test_optimize_checks_a_random_model_and_leaves_it_random(cli):
    write("(float[9] x) => (float[9] y) { a = Identity(x)  y = RandomNormalLike(a) }")
    assert cli.json("optimize", "model.onnx", "out.onnx")["errors"] == {"y": 0}
    assert not onnx.load("out.onnx").graph.node[0].attribute


def test_optimize_specializes(cli):
    cli("optimize", write_network(), "out.onnx", "--specialize", "--dim", "batch=5")
    assert cli.json("inspect", "out.onnx")["inputs"][0]["dims"] == [5, 8, 6, 6]


def test_optimize_a_model_that_cannot_run_here(cli):
    write("(float[2] x) => (float[2] y) { a = Identity(x)  y = vendor.Warp(a) }")
    assert "--no-check" in cli.refusal("optimize", "model.onnx", "out.onnx")
    cli("optimize", "model.onnx", "out.onnx", "--no-check")
    assert operators("out.onnx") == ["Warp"]


def test_quantize_reports_the_true_error(cli):
    Path("samples").mkdir()
    samples = normal(3, 2, 8, 6, 6)
    for index, sample in enumerate(samples):
        np.save(f"samples/{index}.npy", sample)
    facts = cli.json("quantize", write_network(), "int8.onnx", "samples", "--seconds", "0")
    assert (facts["runs"], cli.stderr) == (3, "")
    assert facts["int8"]["parameter_bytes"] < facts["original"]["parameter_bytes"] / 3
    assert "QuantizeLinear" in operators("int8.onnx")
    errors = []
    for index, sample in enumerate(samples):
        cli("run", "int8.onnx", "-i", f"samples/{index}.npy", "-o", "found.npy")
        (expected,) = run_elsewhere("model.onnx", {"image": sample})
        errors.append(np.linalg.norm(np.load("found.npy") - expected) / np.linalg.norm(expected))
    assert facts["errors"]["logits"] == pytest.approx(max(errors), rel=0.01)
    assert max(errors) < 0.05


def test_quantize_warns_about_random_samples(cli):
    assert "calibrated in 8 runs" in cli("quantize", write_network(), "int8.onnx", "--seconds", "0")
    assert cli.stderr.startswith("warning: no samples")


@pytest.mark.parametrize(("batch", "runs"), [("n", 3), (1, 20), (4, 5)])
def test_quantize_cuts_a_stack_of_samples_into_batches(cli, batch, runs):
    write(f"(float[{batch}, 64] x) => (float[{batch}, 32] y) {{ y = MatMul(x, w) }}", w=normal(64, 32))
    np.save("stack.npy", normal(20, 64))
    assert cli.json("quantize", "model.onnx", "int8.onnx", "stack.npy", "--seconds", "0")["runs"] == runs


def test_quantize_refusals(cli):
    Path("empty").mkdir()
    np.save("x.npy", normal(2))
    assert "holds no .npy" in cli.refusal("quantize", write_network(), "int8.onnx", "empty")
    write("(float[2] x) => (float[2] y) { y = Neg(x) }")
    assert "nothing to quantize" in cli.refusal("quantize", "model.onnx", "int8.onnx", "x.npy")
    assert not Path("int8.onnx").exists()
