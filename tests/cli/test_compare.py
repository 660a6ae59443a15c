import math

import numpy as np
import pytest
from support.fake_device import ARITHMETIC, Plugin, fake_device, on_device, registered
from support.model_files import write, write_network

from clika_core._cli.values import error_of
from clika_core.backend import PartitionCompiler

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
    compiler = PartitionCompiler("bad", lambda node, _: None if node.op_type in ("Neg", "Abs") else "no", BadFusion, 99)
    with registered(Plugin("cpu", compilers=[compiler])):
        first = cli.json("compare", write(CHAIN.replace("Mul", "Add")), status=1)["first_difference"]
    assert (first["node"], first["kernels"][1]) == ("third", "bad:fused")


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
