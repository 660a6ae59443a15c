import copy
import pickle

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from support.models import INVALID, linear, parse, refused, run, run_elsewhere, saved, weights

import clika_core as clika

RELU = "g (float[N, 2] x) => (float[N, 2] y) { y = Relu(x) }"
X = np.float32([[-1, 2]])
FIELDS = {
    "ir_version": 9,
    "opset_imports": {"": 17, "com.example": 2},
    "producer_name": "maker",
    "producer_version": "1.2",
    "domain": "com.example.vision",
    "model_version": 1 << 40,
    "doc_string": "Zählt Katzen",
    "metadata": {"licence": "MIT", "labels": "cat,dog"},
}


def fields_of(model):
    return {name: getattr(model, name) for name in FIELDS}


def test_fields_can_be_set_and_survive_a_save(tmp_path):
    model = clika.OnnxModel.open(parse(RELU))
    assert (model.producer_name, model.model_version, model.metadata) == ("", 0, {})
    for name, value in FIELDS.items():
        setattr(model, name, value)
    assert fields_of(clika.OnnxModel.open(saved(model, tmp_path))) == FIELDS


def test_the_dicts_can_be_edited_in_place(tmp_path):
    model = clika.OnnxModel.open(parse(RELU, opsets='"": 21'))
    model.metadata["key"] = "value"
    model.opset_imports[""] = 14
    model.metadata, model.opset_imports = model.metadata, model.opset_imports
    again = clika.OnnxModel.open(saved(model, tmp_path))
    assert (again.metadata, again.opset_imports, again.graph.opset_versions) == ({"key": "value"}, {"": 14}, {"": 14})
    model.metadata["count"] = 3
    with refused(INVALID, "must be strings"):
        model.save(tmp_path / "m.onnx")


@pytest.mark.parametrize(
    ("name", "value"),
    [("ir_version", "9"), ("model_version", 1 << 63), ("domain", 3), ("metadata", {"a": 1}), ("opset_imports", 17)],
)
def test_fields_refuse_other_types(name, value):
    with refused(INVALID, name.split("_")[0]):
        setattr(clika.OnnxModel.open(parse(RELU)), name, value)


def test_of_a_repeated_metadata_key_the_last_counts():
    proto = parse(RELU)
    for value in "12":
        proto.metadata_props.add(key="k", value=value)
    assert clika.OnnxModel.open(proto).metadata == {"k": "2"}


@pytest.mark.parametrize(
    ("field", "attribute", "cause"),
    [("ir_version", "ir_version", "IR version"), ("opset_import", "opset_imports", "opset")],
)
def test_a_model_needs_an_ir_version_and_an_opset_import(tmp_path, field, attribute, cause):
    proto = parse(RELU)
    model = clika.OnnxModel.open(proto)
    proto.ClearField(field)
    setattr(model, attribute, type(getattr(model, attribute))())
    for use in lambda: clika.OnnxModel.open(proto), model.compile, lambda: model.save(tmp_path / "m.onnx"):
        with refused(INVALID, f"needs an {cause}"):
            use()


def test_a_model_without_a_graph(tmp_path):
    proto = parse(RELU)
    graph = clika.OnnxModel.open(proto).graph
    proto.ClearField("graph")
    model = clika.OnnxModel.open(proto)
    assert (model.has_graph, model.graph, model.inputs(), model.outputs()) == (False, None, [], [])
    assert not clika.OnnxModel().has_graph
    assert not saved(model, tmp_path).HasField("graph")
    with refused(INVALID, "no graph"):
        model.compile()
    model.graph = graph
    assert model.has_graph
    np.testing.assert_array_equal(run(model, [X]), [[[0, 2]]])


def test_inputs_and_outputs():
    text = "g (float[N, 2] x, float[2] b) => (float[N, 2] y, int64[2] s) { y = Add(x, b) s = Shape(x) }"
    model = clika.OnnxModel.open(parse(text, b=np.float32([1, 2])))
    assert model.inputs() == [clika.TensorSpec("x", np.float32, (-1, 2))]
    assert model.outputs() == [clika.TensorSpec("y", np.float32, (-1, 2)), clika.TensorSpec("s", np.int64, (2,))]
    assert "x: float32[N, 2]" in repr(model)


@pytest.mark.parametrize(
    ("opsets", "flattens"),
    [
        ('"": 11', True),
        ('"": 12', True),
        ('"": 14', False),
        ('"": 13, "": 11', False),
        ('"": 11, "ai.onnx": 13', False),
    ],
)
def test_a_node_binds_to_the_highest_version_not_above_the_opset(opsets, flattens):
    proto = parse("g (float[1, 2, 2] x) => (float[1, 2, 2] y) { y = Softmax<axis = 1>(x) }", opsets=opsets)
    [y] = run(proto, [np.zeros((1, 2, 2), np.float32)])
    np.testing.assert_allclose(y, 0.25 if flattens else 0.5)


def test_a_newer_ir_version_that_uses_nothing_new(tmp_path):
    model = clika.OnnxModel.open(parse(RELU, ir_version=onnx.IR_VERSION + 3))
    np.testing.assert_array_equal(run(model, [X]), [[[0, 2]]])
    assert saved(model, tmp_path).ir_version == onnx.IR_VERSION + 3


FOLDABLE = """
g (float[N, 2] x) => (float[N, 2] y) <float[2] a = {1, 2}, float[2] b = {3, 4}> {
    c = Add(a, b)
    same = Identity(x)
    y = local.plus(same, c)
}
<domain: "local", opset_import: ["": 21]>
plus (p, q) => (r) { r = Add(p, q) }
"""


@pytest.mark.parametrize("text", [FOLDABLE, FOLDABLE.split("<domain")[0].replace("local.plus", "Add")])
def test_compiling_never_changes_the_model(tmp_path, text):
    proto = parse(text)
    original = proto.SerializeToString()
    model = clika.OnnxModel.open(proto)
    before = saved(model, tmp_path)
    for outputs in None, ["c"]:
        with model.compile(clika.CompileOptions(outputs=outputs, jit=False)) as graph:
            graph.optimize()
            graph.finalize()
    clika.load(proto, jit=False).close()
    assert saved(model, tmp_path) == before
    assert proto.SerializeToString() == original


def test_a_compiled_graph_does_not_see_later_edits():
    model = clika.OnnxModel.open(parse(RELU))
    graph = model.compile(clika.CompileOptions(jit=False))
    model.graph.nodes[0].op_type = "Neg"
    model.graph.inputs[0].dtype = ir.DataType.DOUBLE
    graph.finalize()
    np.testing.assert_array_equal(graph.run([X]), [[[0, 2]]])


@pytest.mark.parametrize("ir_version", [3, 10])
def test_an_optimized_graph_is_saved_as_onnx_that_others_read(tmp_path, ir_version):
    model = clika.OnnxModel.open(parse(FOLDABLE, ir_version=ir_version))
    model.metadata["kept"] = "yes"
    with model.compile(clika.CompileOptions(jit=False)) as graph:
        graph.optimize()
        optimized = clika.OnnxModel.from_graph(graph)
    proto = saved(optimized, tmp_path)
    onnx.checker.check_model(proto, full_check=True)
    assert ([node.op_type for node in proto.graph.node], optimized.metadata) == (["Add"], {"kept": "yes"})
    np.testing.assert_array_equal(run_elsewhere(proto, {"x": X}), [[[3, 8]]])


def test_below_ir_version_4_initializers_are_saved_as_inputs(tmp_path):
    model = clika.OnnxModel.open(linear(weights(2)))
    model.ir_version, model.opset_imports = 3, {"": 8}
    onnx.checker.check_model(saved(model, tmp_path), full_check=True)


def test_from_graph_holds_the_graph_and_keeps_its_functions():
    first = clika.OnnxModel.open(parse(FOLDABLE))
    graph = first.graph.clone()
    second = clika.OnnxModel.from_graph(graph, producer_name="me")
    assert (second.graph, second.producer_name, first.producer_name) == (graph, "me", "")
    np.testing.assert_array_equal(run(second, [X]), [[[3, 8]]])


def test_from_an_onnx_ir_graph():
    model = clika.OnnxModel.from_graph(ir.from_proto(linear(w := weights(2))).graph)
    np.testing.assert_array_equal(run(model, [X]), [X @ w])


def test_maps_load_run_and_survive_a_save(tmp_path):
    text = """
    g (map(string, float) row) => (seq(map(int64, float)) scores) {
        features = ai.onnx.ml.DictVectorizer<string_vocabulary = ["a", "b"]>(row)
        scores = ai.onnx.ml.ZipMap<classlabels_int64s = [7, 8]>(features)
    }
    """
    proto = parse(text, opsets='"": 21, "ai.onnx.ml": 1')
    with clika.load(proto, jit=False) as graph:
        assert graph.run([{"b": 2.0}]) == [[{7: 0.0, 8: 2.0}]]
        result = saved(clika.OnnxModel.from_graph(graph), tmp_path)
    assert (result.graph.input, result.graph.output) == (proto.graph.input, proto.graph.output)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_model_can_be_pickled(duplicate):
    model = clika.OnnxModel.from_graph(clika.OnnxModel.open(linear(w := weights(2))).graph, **FIELDS)
    twin = duplicate(model)
    assert fields_of(twin) == FIELDS
    np.testing.assert_array_equal(run(twin, [X]), [X @ w])


@pytest.mark.parametrize(("optimize", "nodes"), [(True, 1), (False, 3)])
def test_load_gives_a_finalized_graph(optimize, nodes):
    with clika.load(parse(FOLDABLE), "cpu", optimize=optimize, threads=1, jit=False) as graph:
        assert (graph.is_finalized, len(graph.model.graph)) == (True, nodes)
        np.testing.assert_array_equal(graph.run([X]), [[[3, 8]]])


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: clika.load(parse(RELU), thread=2), "no option 'thread'.*threads"),
        (lambda: clika.OnnxModel.open(parse(RELU)).compile({"threads": 2}), "CompileOptions, not dict"),
        (lambda: clika.OnnxModel.from_graph(parse(RELU)), "not ModelProto"),
        (lambda: clika.OnnxModel.from_graph(clika.Graph(), save=1), "'save' is not a field"),
    ],
)
def test_wrong_arguments(call, cause):
    with refused(INVALID, cause):
        call()
