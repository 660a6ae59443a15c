"""Files that break ONNX's rules, yet run on ONNX Runtime and have a plain meaning."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from support.models import INVALID, parse, refused, run_elsewhere, saved
from support.runtime import equal

import clika_core as clika

W, FEED = np.float32([1, 2, np.nan]), {"x": np.float32([-1, 5, 2])}
ELSE = "else_branch = e () => (float[3] q) { q = Neg(x) }"


def model(nodes="y = Add(x, w)", opsets='"": 18', **constants):
    return parse(f"g (float[3] x) => (float[] y) {{ {nodes} }}", opsets=opsets, w=W, **constants)


def plus(proto=None, **additions):
    """The model, with more entries in its graph's fields."""
    proto = proto or model()
    for field, entries in additions.items():
        getattr(proto.graph, field).extend(entries)
    return proto


def tensor(array, name="w"):
    return numpy_helper.from_array(array, name)


def constant(name="w", inputs=(), **attributes):
    return helper.make_node("Constant", inputs, [name], **attributes)


def with_constants(*nodes, opsets='"": 18'):
    return plus(model("f = Cast<to = 1>(c)  y = Add(x, f)", opsets), node=nodes)


def with_body_initializer(proto):
    proto.graph.node[0].attribute[0].g.initializer.append(tensor(W, "k"))
    return proto


def port(name, shape=(3,)):
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)


SPARSE_W = helper.make_sparse_tensor(tensor(W), tensor(np.arange(3), "at"), [3])
FILES = {
    "no import of ai.onnx": model(opsets='"other": 1'),
    "no import of ai.onnx.ml": model("y = ai.onnx.ml.Binarizer(x)"),
    "no import of com.microsoft": model("y = com.microsoft.FastGelu(x)"),
    "an import without a version": model(opsets='"": 18, "other": 0'),
    "initializer twice": plus(initializer=[tensor(W)]),
    "initializer as raw and as typed data": plus(initializer=[helper.make_tensor("w", TensorProto.FLOAT, [3], W)]),
    "initializer as dense and as sparse": plus(sparse_initializer=[SPARSE_W]),
    "initializer and its input twice": plus(initializer=[tensor(W)], input=[port("w"), port("w")]),
    "initializer and Constant": plus(node=[constant(value=tensor(W))]),
    "Constant twice": with_constants(*[constant("c", value=tensor(W))] * 2),
    "Constant as an input": plus(with_constants(constant("c", value=tensor(W))), input=[port("c")]),
    "unused initializers that differ": plus(initializer=[tensor(W, "u"), tensor(-W, "u")]),
    "unused initializer without data": plus(initializer=[TensorProto(name="u", data_type=1, dims=[5])]),
    "initializer without a name": plus(initializer=[tensor(W, "")]),
    "input returned under another shape": plus(output=[port("x", [7, 2])]),
    "Constant whose value is a number": with_constants(constant("c", value=2)),
    "Constant with a misnamed tensor": with_constants(constant("c", data=tensor(W))),
    "Constant with more than its value": with_constants(constant("c", ["x"], value=tensor(W), version=1)),
    "Constant ahead of its opset": with_constants(constant("c", value_floats=[1.0, 2.0, 3.0]), opsets='"": 9'),
    "a tool's own attribute": model("y = Relu<__origin = 1>(x)"),
    "an unchecked attribute": model("y = LayerNormalization<fused = 1>(x, w)"),
    "initializer among a branch's inputs": with_body_initializer(
        model(f"y = If(go) <then_branch = t (float[3] k) => (float[3] p) {{ p = Add(x, k) }}, {ELSE}>", go=np.True_)
    ),
    "initializer among a loop's inputs": with_body_initializer(
        model(
            """y = Loop(trips, go, x) <body = b (int64 i, bool on, float[3] s, float[3] k) => (bool more, float[3] r) {
                more = Identity(on)  r = Add(s, k)
            }>""",
            trips=np.int64(2),
            go=np.True_,
        )
    ),
}


@pytest.mark.parametrize("proto", FILES.values(), ids=FILES)
def test_it_runs_as_on_onnxruntime_also_after_a_save(proto, tmp_path):
    before, expected = proto.SerializeToString(), run_elsewhere(proto, FEED)
    for source in proto, saved(clika.OnnxModel.open(proto), tmp_path):
        for found, wanted in zip(clika.load(source, jit=False).run(FEED), expected, strict=True):
            np.testing.assert_allclose(found, wanted, atol=1e-5, strict=True)
    assert proto.SerializeToString() == before


@pytest.mark.parametrize("other", [-W, W[None], W.view(np.int32)])
def test_unequal_constants_of_one_name_are_refused(other):
    for proto in plus(initializer=[tensor(other)]), plus(node=[constant(value=tensor(other))]):
        with refused(INVALID, "'w' is defined twice, with different contents"):
            clika.load(proto)


def test_a_broken_initializer_is_refused_if_only_a_subgraph_reads_it():
    proto = model(f"y = If(go) <then_branch = t () => (float[3] p) {{ p = Add(x, u) }}, {ELSE}>", go=np.True_)
    with refused(INVALID, "'u'.* needs 12 bytes"):
        clika.load(plus(proto, initializer=[TensorProto(name="u", data_type=1, dims=[3])]))


def test_an_unused_initializer_may_lack_its_file_but_not_point_outside_the_folder(tmp_path):
    def stored_at(location):
        unused = TensorProto(name="u", data_type=1, dims=[3], data_location=TensorProto.EXTERNAL)
        unused.external_data.add(key="location", value=location)
        onnx.save(plus(initializer=[unused]), tmp_path / "model.onnx")
        return tmp_path / "model.onnx"

    equal(clika.load(stored_at("gone.bin"), jit=False).run(FEED), [FEED["x"] + W])
    with refused(INVALID, "outside the model's folder"):
        clika.load(stored_at("../other.bin"))
