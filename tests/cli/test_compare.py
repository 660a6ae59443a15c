import math
import sys

import numpy as np
import onnx
import pytest
from support.fake_device import ARITHMETIC, Plugin, fake_device, on_device, registered
from support.model_files import write, write_network
from support.models import parse

import clika_core as clika
from clika_core._cli.values import error_of
from clika_core.backend import Kernel, PartitionCompiler
from clika_core.transform import Transform, rewrite

CHAIN = """(float[8] x) => (float[8] y) {
    [first] a = Add(x, x)  [second] b = Neg(a)  [third] c = Abs(b)  [fourth] d = Mul(c, c)  [fifth] y = Add(d, x)
}"""


class BadFusion:
    """Computes Neg and Abs rightly, except that it drops an Abs whose input nobody else needs."""

    def __init__(self, partition):
        self.partition = partition

    def __call__(self, inputs, sizes, times):
        values = dict(zip(self.partition.inputs, inputs, strict=True))
        for node in self.partition.nodes:
            (source,) = node.inputs
            is_fused = source not in (*self.partition.inputs, *self.partition.outputs)
            function = np.negative if node.op_type == "Neg" else np.copy if is_fused else np.abs
            values[node.outputs[0]] = function(values[source])
        return [values[value] for value in self.partition.outputs]

    def steps(self):
        return [("fused", self.partition.nodes)]


BAD_FUSION = PartitionCompiler("bad", lambda node, _: None if node.op_type in ("Neg", "Abs") else "no", BadFusion, 99)


def test_the_jit_agrees_with_numpy(cli):
    assert "numpy and cpu agree at every node" in cli("compare", write_network())


def test_random_operators_agree(cli):
    write("(float[9] x) => (float[9] y) { noise = RandomUniformLike(x)  y = Add(x, noise) }")
    assert cli.json("compare", "model.onnx")["first_difference"] is None


def test_finds_a_wrong_kernel_even_if_the_outputs_agree(cli):
    with fake_device([*ARITHMETIC, on_device("Abs", np.negative)]):
        facts = cli.json("compare", write(CHAIN), "--devices", "cpu,fake", status=1)
        assert "part at Abs node 'third'" in cli("compare", "model.onnx", "--devices", "cpu,fake", status=1)
        cli("compare", "model.onnx", "--devices", "cpu,fake", "--tolerance", "2")
    assert facts["errors"]["y"] < 1e-6
    assert (facts["first_difference"]["node"], facts["first_difference"]["value"]) == ("third", "c")


def test_finds_a_fault_that_only_shows_when_nodes_fuse(cli):
    with registered(Plugin("cpu", compilers=[BAD_FUSION])):
        first = cli.json("compare", write(CHAIN.replace("Mul", "Add")), status=1)["first_difference"]
    assert (first["node"], first["kernels"][1]) == ("third", "bad:fused")


AGAINST = ("--against", "onnxruntime")


def wrong(op_type, function, names=None):
    """Replaces the CPU's kernel, for all nodes of the operator or for the named ones."""
    kernel = Kernel(op_type, function, priority=99, declines=lambda n: None if not names or n.name in names else "no")
    return registered(Plugin("cpu", kernels=[kernel]))


def test_clika_agrees_with_onnxruntime(cli):
    assert "onnxruntime and cpu agree at every node" in cli("compare", write_network(), *AGAINST)
    assert cli.json("compare", "model.onnx", *AGAINST, "--device", "numpy")["devices"] == ["onnxruntime", "numpy"]


@pytest.mark.parametrize("function", [np.negative, lambda x: np.abs(x) * np.float32(1.0005)])
def test_names_the_node_at_which_clika_departs_from_onnxruntime(cli, function):
    with wrong("Abs", function):
        assert "part at Abs node 'third'" in cli("compare", write(CHAIN), *AGAINST, status=1)


def test_a_fault_of_fusion_is_found_against_onnxruntime(cli):
    with registered(Plugin("cpu", compilers=[BAD_FUSION])):
        first = cli.json("compare", write(CHAIN.replace("Mul", "Add")), *AGAINST, status=1)["first_difference"]
    assert (first["node"], first["kernels"][1], first["only_when_fused"]) == ("third", "bad:fused", True)


def test_a_faulty_transform_is_found_against_onnxruntime(cli):
    def drop_abs(model):
        return rewrite(model, lambda editor, node: editor.change(node, "Identity", node.inputs), "Abs")

    with registered(Plugin("cpu", transforms=[Transform("drop_abs", drop_abs)])):
        assert "part at Abs node 'third'" in cli("compare", write(CHAIN), *AGAINST, status=1)


def test_rounding_that_grows_is_told_from_a_later_fault(cli):
    """Sin is off by a few bits, which the difference of nearly equal numbers then magnifies."""
    text = """(float[64] x) => (float[64] y) <float step = {0.0001}> {
        small = Mul(x, step)  sine = Sin(small)  rest = Sub(sine, small)  [last] y = Abs(rest)
    }"""
    with wrong("Sin", lambda x: np.sin(x) * np.float32(1 + 1e-6)):
        report = cli("compare", write(text), *AGAINST)
        assert "differs" in report and "agree at every node" in report and "rounding errors add up" in report
        with wrong("Abs", np.negative):
            assert "part at Abs node 'last'" in cli("compare", "model.onnx", *AGAINST, status=1)


@pytest.mark.parametrize(
    "text",
    [
        "(float[9] x) => (float[9] y) { noise = RandomUniformLike(x)  y = Add(x, noise) }",
        "(float[8,999] x) => (float[] y) { m = ReduceMean<axes=[1]>(x)  d = Sub(x, m)  y = ReduceMean<axes=[1]>(d) }",
        """(float16[4,64] x) => (float16[4,64] y) <float big = {300}> {
            k = Cast<to=10>(big)  d = Mul(x, k)  s = Mul(d, d)  m = ReduceMean<axes=[1]>(s)  r = Sqrt(m)  y = Div(d, r)
        }""",
        """(float[3] x) => (float[3] y) <int64 first = {0}, int64 trips = {2}> {
            n = Neg(x)  s = SequenceConstruct(n, x)  at = SequenceAt(s, first)
            y = Loop(trips, "", at) <body = b (int64 i, bool c, float[3] a) => (bool d, float[3] z) {
                d = Identity(c)  z = Mul(a, n)
            }>
        }""",
    ],
    ids=["random numbers", "a sum that cancels", "float16 past its range", "sequences and subgraphs"],
)
def test_no_false_alarm_against_onnxruntime(cli, text):
    onnx.save(parse(f"g {text}", opsets='"": 17'), "model.onnx")
    assert cli.json("compare", "model.onnx", *AGAINST)["first_difference"] is None


@pytest.mark.hub
def test_names_the_faulty_node_of_minilm(cli):
    source = "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"
    node = [node for node in clika.OnnxModel.open(source).compile().model.graph if node.op_type == "Erf"][3]
    with wrong("Erf", lambda x: np.tanh(x * np.float32(1.2)), [node.name]):
        assert cli.json("compare", source, *AGAINST, status=1)["first_difference"]["node"] == node.name


def test_refusals_against_onnxruntime(cli, monkeypatch):
    assert "takes one" in cli.refusal("compare", write(CHAIN), *AGAINST, "--devices", "numpy,cpu")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert "pip install onnxruntime" in cli.refusal("compare", "model.onnx", *AGAINST)


@pytest.mark.parametrize(("devices", "message"), [("cpu", "takes two"), ("cpu,abacus", "no backend 'abacus'")])
def test_refusals(cli, devices, message):
    assert message in cli.refusal("compare", write(CHAIN), "--devices", devices)


@pytest.mark.parametrize(
    ("found", "expected", "error"),
    [
        (np.array([3.0, 5]), np.array([3.0, 4]), 0.2),
        (np.array([3e300, 5e300]), np.array([3e300, 4e300]), 0.2),
        (np.array([np.nan, -np.inf, 0]), np.array([np.nan, -np.inf, 0]), 0),
        (np.array([np.nan]), np.array([1.0]), math.inf),
        (np.array([np.inf]), np.array([-np.inf]), math.inf),
        (np.array(1e-9), np.array(0.0), 1),
        (np.array([1000, 2001]), np.array([1000, 2000]), 0.5),
        (np.zeros(2), np.zeros((1, 2)), math.inf),
        (np.zeros(2), np.zeros(2, np.float32), math.inf),
        ([{"a": 3.0, "b": 5.0}], [{"b": 4.0, "a": 3.0}], 0.2),
        ([np.zeros(1)], [], math.inf),
        (None, None, 0),
    ],
)
def test_error(found, expected, error):
    assert error_of(found, expected) == pytest.approx(error)
