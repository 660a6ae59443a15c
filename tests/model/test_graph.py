import copy
import runpy
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import helper, numpy_helper
from support.models import INVALID, PRECONDITION, parse, refused, run, run_elsewhere, saved

import clika_core as clika

X = np.float32([[-1, 2]])
W = np.float32([[1, 2, 3], [4, 5, -6]])


@pytest.fixture
def graph():
    """y = relu(x @ w)"""
    graph = clika.Graph("net")
    x = graph.add_input("x", np.float32, ["N", 2])
    product = graph.append_node("MatMul", [x, graph.add_initializer("w", W)], name="product")
    graph.register_output(graph.append_node("Relu", [product], outputs=["y"], name="relu"))
    return graph


def answer(graph, feeds=(X,)):
    return run(clika.OnnxModel.from_graph(graph), feeds if isinstance(feeds, dict) else list(feeds))


def names(items):
    return [item.name for item in items]


def test_a_built_network_runs_here_and_elsewhere(graph, tmp_path):
    np.testing.assert_array_equal(answer(graph), [[[7, 8, 0]]])
    proto = saved(clika.OnnxModel.from_graph(graph), tmp_path)
    onnx.checker.check_model(proto, full_check=True)
    np.testing.assert_array_equal(run_elsewhere(proto, {"x": X}), [[[7, 8, 0]]])


def test_name_and_doc_string_are_none_when_unset(graph, tmp_path):
    assert (clika.Graph().name, clika.Graph().doc_string, graph.name) == (None, None, "net")
    graph.name, graph.doc_string = "other", "about"
    again = clika.OnnxModel.open(saved(clika.OnnxModel.from_graph(graph), tmp_path)).graph
    assert (again.name, again.doc_string) == ("other", "about")
    with refused(INVALID, "name is a string or None"):
        graph.name = 3


def test_opset_versions_are_editable_and_are_the_models(graph):
    graph.opset_versions[""] = 13
    model = clika.OnnxModel.from_graph(graph)
    assert model.opset_imports == {"": 13}
    graph.opset_versions = {"ai.onnx": 17}
    assert model.opset_imports == {"": 17}
    assert clika.OnnxModel.from_graph(clika.Graph(opset_versions={"": 24})).ir_version == 12


def test_the_pools_change_only_through_the_graph(graph):
    for pool in graph.nodes, graph.inputs, graph.outputs, graph.initializer_names:
        pool.clear()
    assert (names(graph.nodes), names(graph.inputs), names(graph.outputs)) == (["product", "relu"], ["x"], ["y"])
    with pytest.raises(TypeError):
        graph.initializers["v"] = graph.initializers["w"]


def test_a_node_belongs_to_one_graph(graph):
    for owner, cause in (clika.Graph(), "another graph"), (graph, "this graph"):
        with refused(INVALID, f"'relu' already belongs to {cause}"):
            owner.append_node(graph.nodes[1])
    with refused(INVALID, "'y' does not belong"):
        clika.Graph().register_output(graph.outputs[0])
    with refused(INVALID, "not a node of this graph"):
        clika.Graph().erase_node(graph.nodes[0])


def test_a_value_of_an_unrelated_graph_is_refused_at_compile(graph):
    other = clika.Graph()
    other.register_output(other.append_node("Neg", graph.inputs))
    with refused(INVALID, "reads 'x', which no input"):
        clika.OnnxModel.from_graph(other).compile()


def test_only_clone_duplicates(graph):
    for duplicate in copy.copy, copy.deepcopy:
        with refused(INVALID, r"only by clone\(\)"):
            duplicate(graph)
    twin = graph.clone()
    assert not set(twin.nodes + twin.inputs) & set(graph.nodes + graph.inputs)
    assert (names(twin.nodes), twin.name) == (["product", "relu"], "net")
    twin.nodes[1].op_type, twin.opset_versions[""] = "Neg", 13
    np.testing.assert_array_equal([answer(graph), answer(twin)], [[[[7, 8, 0]]], [[[-7, -8, 15]]]])
    assert graph.opset_versions == {"": 21}


@pytest.mark.parametrize(
    "arguments",
    [
        ("x", np.float32, [-1, 2]),
        ("x", "float32", (None, np.int64(2))),
        ("x", onnx.TensorProto.FLOAT, ["N", 2]),
        ("x", ir.DataType.FLOAT, ir.Shape(["N", 2])),
        (clika.TensorSpec("x", np.float32, (-1, 2)),),
        (ir.val("x", ir.DataType.FLOAT, ["N", 2]),),
    ],
)
def test_spellings_of_add_input(arguments):
    graph = clika.Graph()
    assert graph.add_input(*arguments) is graph.inputs[0]
    assert clika.OnnxModel.from_graph(graph).inputs() == [clika.TensorSpec("x", np.float32, (-1, 2))]


def test_erase_input(graph):
    graph.add_input("spare", np.int64, [])
    graph.add_input("last", np.int64, [])
    graph.erase_input(1)
    assert names(graph.inputs) == ["x", "last"]
    assert graph.add_input("spare").name == "spare"


def test_register_output_and_the_return_node(graph):
    sentinel = graph.return_node
    assert graph.register_output(graph.nodes[0], name="raw") == 1
    assert graph.register_output("x") == 2
    assert sentinel is graph.return_node
    assert (list(sentinel.inputs), sentinel in graph.nodes) == (graph.outputs, False)
    graph.erase_output(0)
    assert names(sentinel.inputs) == ["raw", "x"]
    with pytest.raises(AttributeError):
        sentinel.inputs = ()
    np.testing.assert_array_equal(answer(graph)[0], X @ W)


@pytest.mark.parametrize(
    "add",
    [
        lambda graph: graph.append_node("LeakyRelu", ["x"], alpha=2),
        lambda graph: graph.append_node("LeakyRelu", "x", {"alpha": np.float32(2)}),
        lambda graph: graph.append_node("LeakyRelu", graph.inputs, ["z"], alpha=2.0, domain="ai.onnx"),
        lambda graph: graph.append_node(op_type="LeakyRelu", inputs=["x"], attributes={"alpha": 2}, num_outputs=1),
        lambda graph: graph.append_node(helper.make_node("LeakyRelu", ["x"], ["z"], alpha=2.0)),
        lambda graph: graph.append_node(ir.node("LeakyRelu", graph.inputs, {"alpha": 2.0})),
        lambda graph: graph.prepend_node("LeakyRelu", graph.value("x"), alpha=2),
    ],
)
def test_spellings_of_a_node(graph, add):
    graph.register_output(add(graph))
    np.testing.assert_array_equal(answer(graph)[1], [[-2, 2]])


def test_attributes_take_the_types_of_the_schema(graph):
    left, right = graph.append_node("Split", ["x"], axis=1, num_outputs=2).outputs
    flipped = graph.append_node(
        "Transpose", [graph.append_node("Concat", [right, left], axis=1)], perm=np.array([1, 0])
    )
    limit = graph.append_node("Constant", value=np.float32(1))
    graph.register_output(graph.append_node("Cast", graph.append_node("Clip", [flipped, None, limit]), to=np.int32))
    np.testing.assert_array_equal(answer(graph)[1], np.int32([[1], [-1]]), strict=True)


def test_subgraphs_read_outer_values(graph, tmp_path):
    branches = {"then_branch": clika.Graph(), "else_branch": clika.Graph()}
    for branch, op_type in zip(branches.values(), ["Neg", "Abs"], strict=True):
        branch.register_output(branch.append_node(op_type, graph.nodes[0]))
    choice = graph.append_node("If", [graph.add_input("c", bool, [])], branches)
    graph.register_output(choice, name="z")
    feeds = {"x": X, "c": np.array(True)}
    np.testing.assert_array_equal(answer(graph, feeds)[1], -X @ W)
    np.testing.assert_array_equal(run_elsewhere(saved(clika.OnnxModel.from_graph(graph), tmp_path), feeds)[1], -X @ W)
    with refused(PRECONDITION, "Relu node 'relu', Neg node .*, Abs node"):
        graph.erase_node(graph.nodes[0])
    graph.erase_output(1)
    graph.erase_node(choice)
    assert names(graph.nodes[0].outputs[0].consumers()) == ["relu"]


def test_append_and_prepend_in_any_order(graph):
    graph.register_output(graph.prepend_node("Neg", ["y"], name="first"))
    graph.append_node("Abs", ["x"], name="last")
    assert names(graph.nodes) == ["first", "product", "relu", "last"]
    np.testing.assert_array_equal(answer(graph.clone())[1], [[-7, -8, 0]])
    empty = clika.Graph()
    assert [empty.prepend_node("Constant", value_int=1)] == empty.nodes


def test_next_unique_avoids_every_name():
    taken = [f"value_{index}" for index in range(6)]
    graph = clika.OnnxModel.open(parse("g (float value_1) => (value_3) { [value_2] value_3 = Neg(value_1) }")).graph
    graph.add_input("value_0")
    graph.append_node("Neg", ["value_0"], outputs="value_4", name="value_5")
    fresh = [graph.next_unique() for _ in range(20)]
    assert len({*taken, *fresh}) == 26


@pytest.mark.parametrize(
    "add",
    [
        lambda method: method("b", np.float32([1, 2])),
        lambda method: method(np.array([1, 2], ">f4"), "b"),
        lambda method: method([1.0, 2.0], name="b"),
        lambda method: method(numpy_helper.from_array(np.float32([1, 2]), "b")),
        lambda method: method(ir.tensor([1.0, 2.0], name="b")),
    ],
)
@pytest.mark.parametrize("method", ["add_initializer", "add_initializer_and_create_value", "add_initializer_and_input"])
def test_spellings_of_an_initializer(graph, method, add):
    value = add(getattr(graph, method))
    assert (graph.initializer_names, graph.initializers["b"]) == (["w", "b"], value)
    assert graph.is_constant_initializer(value) == (value not in graph.inputs) == (not method.endswith("input"))
    graph.register_output(graph.append_node("Add", ["x", "b"]))
    np.testing.assert_array_equal(answer(graph)[1], [[0, 4]])


def test_an_initializer_is_a_copy_and_may_be_unnamed(graph):
    data, words = np.float32([1, 2]), np.array(["a", "é"])
    for array in data, words:
        graph.register_output(graph.add_initializer_and_create_value(array))
    data[:] = 0
    assert [array.tolist() for array in answer(graph)[1:]] == [[1, 2], ["a", "é"]]


def test_an_initializer_gives_an_input_a_default(graph):
    assert graph.add_initializer("x", X) is graph.inputs[0]
    assert not graph.is_constant_initializer("x")
    np.testing.assert_array_equal([answer(graph, {}), answer(graph, {"x": -X})], [[[[7, 8, 0]]], [[[0, 0, 15]]]])


def test_below_ir_version_4_no_initializer_can_be_overridden(graph):
    value = graph.add_initializer_and_input("b", X)
    clika.OnnxModel.from_graph(graph).ir_version = 3
    assert [graph.is_constant_initializer(item) for item in (value, "w", "x", "y", "absent")] == [1, 1, 0, 0, 0]
    for editable in graph, graph.clone():
        with refused(PRECONDITION, "needs IR version 4"):
            editable.add_initializer_and_input("c", X)


def test_erasing_initializers():
    graph = clika.Graph()
    values = [graph.add_initializer_and_input(name, X) for name in "abc"] + [graph.add_initializer("d", X)]
    graph.erase_initializer("a")
    graph.erase_initializer_and_input(values[1])
    assert (names(graph.inputs), graph.initializer_names) == (["a", "c"], ["c", "d"])
    graph.clear_initializers()
    assert (names(clika.OnnxModel.from_graph(graph).inputs()), dict(graph.initializers)) == (["a", "c"], {})


@pytest.mark.parametrize(
    ("erase", "users"),
    [
        (lambda graph: graph.erase_input(0), "'x', which is used by MatMul node 'product'"),
        (lambda graph: graph.erase_initializer("w"), "'w', which is used by MatMul node 'product'"),
        (lambda graph: graph.erase_initializer_and_input("b"), "'b', which is used by the graph's outputs"),
        (lambda graph: graph.clear_initializers(), "'w', which is used by MatMul node 'product'"),
        (lambda graph: graph.erase_node(graph.nodes[0]), "used by Relu node 'relu'"),
        (lambda graph: graph.erase_node(graph.nodes[1]), "'y', which is used by the graph's outputs"),
    ],
)
def test_erasing_what_is_in_use_names_the_users(graph, erase, users):
    graph.add_initializer("unused", X)
    graph.register_output(graph.add_initializer_and_input("b", X))
    before = str(graph)
    with refused(PRECONDITION, users):
        erase(graph)
    assert str(graph) == before


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda graph: graph.add_input("w", np.float32), "already has a value named 'w'"),
        (lambda graph: graph.add_input("", np.float32), "not empty"),
        (lambda graph: graph.add_input("z", "float99"), "'float99' is not an element type"),
        (lambda graph: graph.add_input("z", np.float32, [1.5]), "dims of 'z'"),
        (lambda graph: graph.add_input(graph.outputs[0]), "already belongs"),
        (lambda graph: graph.erase_input(1), "no input 1: the graph has 1"),
        (lambda graph: graph.register_output("absent"), "no value named 'absent'"),
        (lambda graph: graph.register_output("y", name="x"), "already has a value named 'x'"),
        (lambda graph: graph.append_node("Add", ["x", "absent"]), "no value named 'absent'"),
        (lambda graph: graph.append_node("Add", ["x", 1]), "not int"),
        (lambda graph: graph.append_node("Neg", ["x"], outputs=["y"]), "already has a value named 'y'"),
        (lambda graph: graph.append_node("Split", ["x"], outputs=["a", "a"]), "already has a value named 'a'"),
        (lambda graph: graph.append_node("Softmax", ["x"], axis=0.5), "'axis' must be INT, not 0.5"),
        (lambda graph: graph.append_node("Transpose", ["x"], perm="10"), "'perm' must be INTS"),
        (lambda graph: graph.append_node("Neg", ["x"], other=object()), "'other' must be a type of ONNX"),
        (lambda graph: graph.append_node(3), "a node is given as"),
        (lambda graph: graph.add_initializer("w", W), "already has a value named 'w'"),
        (lambda graph: graph.add_initializer("x", [1, 2]), "declared FLOAT, but the initializer is INT64"),
        (lambda graph: graph.add_initializer("v"), "a name and an array"),
        (lambda graph: graph.add_initializer("v", [[1], [1, 2]]), "expected an array"),
        (lambda graph: graph.add_initializer("v", None), "expected an array"),
        (lambda graph: graph.erase_initializer("x"), "not an initializer"),
        (lambda graph: setattr(graph, "stage", -1), "integer from 0"),
    ],
)
def test_a_refused_edit_changes_nothing(graph, edit, cause):
    before = str(graph), graph.inputs[0].uses()
    with refused(INVALID, cause):
        edit(graph)
    assert (str(graph), graph.inputs[0].uses()) == before


def test_a_graph_outlives_its_place_in_a_model(graph):
    clika.OnnxModel.from_graph(graph).graph = clika.Graph()
    assert names(graph.clone().nodes) == ["product", "relu"]


def test_stages(graph):
    assert graph.stage == 0
    graph.advance_stage()
    backward = graph.append_node("Mul", [graph.add_input("dy"), graph.add_initializer("k", X)])
    graph.stage = 5
    graph.prepend_node(ir.node("Neg", backward.outputs))
    graph.register_output("y")
    for staged in graph, graph.clone():
        assert staged.stage == 5
        assert [(node.stage, node.outputs[0].stage) for node in staged.nodes] == [(5, 5), (0, 0), (0, 0), (1, 1)]
        assert [value.stage for value in (*staged.inputs, *staged.initializers.values())] == [0, 1, 0, 1]


def test_editing_an_opened_model():
    model = clika.OnnxModel.open(parse("g (float[1, 2] x) => (float[1, 2] y) { a = Neg(x) y = Relu(a) }"))
    graph = model.graph
    assert (graph is model.graph, graph.nodes[0].stage) == (True, 0)
    graph.value("a").name = "renamed"
    graph.value("renamed").replace_all_uses_with(graph.value("x"))
    graph.erase_node(graph.nodes[0])
    np.testing.assert_array_equal(run(model, [X]), [[[0, 2]]])


def test_the_example(tmp_path, capsys):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/edit_graph.py"))
    example["main"](path := tmp_path / "edited.onnx")
    assert "label" in capsys.readouterr().out
    onnx.checker.check_model(path, full_check=True)
    [logits] = run(example["build"](), [example["PIXELS"] / np.float32(255)])
    _, labels = run_elsewhere(path, {"pixels": example["PIXELS"]})
    np.testing.assert_array_equal(labels, logits.argmax(1))
