"""A graph and the file that it came from."""

import numpy as np
import onnx
import pytest
from support.jit.cases import Case, normal, weights

import clika_core as clika

CASE = Case("p = MatMul(x, w) y = Add(p, z)", x=normal("N", 600), z=normal("M", 600), w=weights(600, 600))


@pytest.fixture
def path(tmp_path):
    onnx.save(CASE.model(True), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


@pytest.mark.parametrize("step", ["optimize", "finalize"])
def test_a_file_emptied_after_compiling_is_refused(path, step):
    graph = clika.OnnxModel.open(path).compile()
    path.write_bytes(b"")
    with pytest.raises(clika.ClikaError) as refusal:
        getattr(graph, step)()
    assert refusal.value.code is clika.Status.FAILED_PRECONDITION


def test_a_finalized_graph_serves_on_after_its_file_is_emptied_but_cannot_plan_again(path):
    graph, x = clika.load(path), normal(3, 600).array()
    (before,) = graph.run([x, x])
    path.write_bytes(b"")
    with pytest.raises(clika.ClikaError) as refusal:
        graph.run([x, x[:1]])
    assert refusal.value.code is clika.Status.FAILED_PRECONDITION
    np.testing.assert_array_equal(graph.run([x[:2], x[:2]])[0], before[:2])


def test_an_inner_value_asked_for_as_an_output_has_its_type(path):
    assert clika.load(path, outputs=["p"]).outputs() == [clika.TensorSpec("p", np.float32, (-1, 600))]
