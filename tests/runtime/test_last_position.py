import pickle

import numpy as np
import pytest
from support.model_files import normal, write

import clika_core as clika

PORTS = "(float[b, n, 8] x, float[8] v) => (float[b, n, 8] y, float[b, n, 8] z)"


@pytest.mark.parametrize(
    ("body", "cut_values"),
    [
        ("z = Neg(x) a = LayerNormalization(x, v) c = MatMul(a, w) d = Tanh(c) y = Add(d, x)", ["x"]),
        ("a = Mul(x, x) m = ReduceMean(a, last) c = Div(x, m) y = MatMul(c, w) z = Neg(x)", ["x"]),
        ("z = MatMul(x, w) y = Mul(z, v)", ["z"]),
        ("a = Softmax<axis = 1>(x) y = MatMul(a, w) z = Neg(x)", ["a"]),
        ("a = LayerNormalization<axis = 1>(x, v) y = Relu(a) z = Neg(x)", ["a"]),
        ("t = Transpose<perm = [0, 2, 1]>(x) a = MatMul(x, t) z = Neg(x) y = MatMul(a, z)", ["x"]),
        ("y = Softmax<axis = 1>(x) z = Neg(y)", None),
    ],
)
def test_only_the_last_position_is_computed_where_that_is_right(tmp_path, body, cut_values):
    path = write(f"{PORTS} {{ {body} }}", tmp_path / "model.onnx", w=normal(8, 8), last=np.array([-1]))
    feeds = [normal(2, 5, 8), normal(8)]
    y, z = clika.load(path, jit=False).run(feeds)
    graph = clika.load(path, last_position="y", jit=False, optimize=False)
    for version in (graph, pickle.loads(pickle.dumps(graph))):
        last, whole = version.run(feeds)
        np.testing.assert_allclose(last, y[:, -1:], rtol=1e-4, atol=1e-5, strict=True)
        np.testing.assert_allclose(whole, z, rtol=1e-4, atol=1e-5, strict=True)
    assert graph.outputs()[0].dims == (-1, 1, 8)
    if cut_values:
        assert [node.inputs[0].name for node in graph.model.graph if node.op_type == "Slice"] == cut_values


@pytest.mark.parametrize(("name", "cause"), [("x", "not an output"), ("y", "no axis of positions")])
def test_a_name_without_positions_is_refused(tmp_path, name, cause):
    with pytest.raises(clika.ClikaError, match=cause):
        clika.load(write("(float[n] x) => (float[n] y) { y = Relu(x) }", tmp_path / "model.onnx"), last_position=name)
