import random

import numpy as np
import onnx
import pytest
from onnx import helper
from support.models import EXHAUSTED, INVALID, parse, refused, run, saved

import clika_core as clika
from clika_core import _limits

X = np.float32([-1, 2])
SIGNATURE = "g (float[2] x) => (float[2] y)"


def compiled(proto, **options):
    return clika.OnnxModel.open(proto).compile(clika.CompileOptions(jit=False, **options))


def chain(length):
    proto = parse("g (float[2] v0) => (float[2] y) { }")
    proto.graph.node.extend(helper.make_node("Neg", [f"v{index}"], [f"v{index + 1}"]) for index in range(length))
    proto.graph.output[0].name = f"v{length}"
    return proto


def test_a_long_shuffled_chain_is_sorted(tmp_path):
    proto = chain(3000)
    nodes = list(proto.graph.node)
    random.Random(0).shuffle(nodes)
    shuffled = helper.make_model(helper.make_graph(nodes, "g", proto.graph.input, proto.graph.output))
    assert [node.outputs[0].name for node in compiled(shuffled).model.graph] == [f"v{i + 1}" for i in range(3000)]
    assert saved(clika.OnnxModel.open(shuffled), tmp_path).graph.node == proto.graph.node


def test_a_valid_order_is_kept():
    graph = compiled(parse(f"{SIGNATURE} {{ b = Neg(x) a = Relu(x) c = Abs(b) y = Add(a, c) }}")).model.graph
    assert [node.op_type for node in graph] == ["Neg", "Relu", "Abs", "Add"]


def test_sorting_follows_what_subgraphs_read():
    text = """
    g (float[2] x, bool c) => (float[2] y) {
        y = If<then_branch = t () => (float[2] p) { p = Neg(q) q = Relu(late) },
               else_branch = e () => (float[2] late) { }>(c)
        late = Add(x, x)
    }
    """
    np.testing.assert_array_equal(run(parse(text), [X, np.array(True)]), [[0, -4]])
    np.testing.assert_array_equal(run(parse(text), [X, np.array(False)]), [[-2, 4]])


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("y = Relu(y)", "cycle, through the Relu node that gives 'y'$"),
        ("y = Abs(a) [one] a = Add(x, b) [two] b = Neg(a)", "cycle, through Neg node 'two', Add node 'one'$"),
        ("y = If<then_branch = t () => (p) { p = Neg(y) }, else_branch = e () => (p) { p = Neg(x) }>(x)", "cycle"),
        ("y = Add(x)", r"Add.*\(opset 21\) takes 2 inputs, but has 1"),
        ("y = Clip(x, x, x, x)", "takes 1 to 3 inputs, but has 4"),
        ("y = Concat<axis = 0>()", "takes at least 1 inputs, but has 0"),
        ("y, z = Relu(x)", "takes 1 output, but has 2"),
        ("y = Where(x, , x)", "leaves out its required input 1"),
        ("y = Sum(x, , x)", "leaves out its required input 1"),
        ("y = Cast(x)", "lacks the required attribute 'to'"),
        ('y = Softmax<axis = "last">(x)', "attribute 'axis' to be INT, but it is STRING"),
        ("y = Softmax<axis: int = @outer>(x)", "only inside a function"),
        ("y = com.other.Op(x)", "needs an opset import for the domain 'com.other'"),
        ("y = If<then_branch = t () => (p) { p = Add(x) }, else_branch = e () => (p) { p = Neg(x) }>(x)", "2 inputs"),
    ],
)
def test_invalid_nodes(body, cause):
    with refused(INVALID, cause):
        compiled(parse(f"{SIGNATURE} {{ {body} }}"))


def test_the_schema_is_that_of_the_imported_opset():
    text = f"{SIGNATURE} {{ y = Clip(x, x) }}"
    assert compiled(parse(text, opsets='"": 11')).output_names == ["y"]
    with refused(INVALID, r"\(opset 10\) takes 1 input,"):
        compiled(parse(text, opsets='"": 10'))


@pytest.mark.parametrize("body", ["y = Mystery(x)", "y = local.Mystery(x)", "y = Relu<mystery = 1>(x)"])
def test_unknown_operators_and_attributes_are_left_to_the_planner(body):
    graph = compiled(parse(f"{SIGNATURE} {{ {body} }}"))
    with refused(clika.Status.UNIMPLEMENTED, "(?i)mystery"):
        graph.finalize()


def test_the_long_spelling_of_onnxs_domain():
    graph = compiled(parse(f"{SIGNATURE} {{ y = ai.onnx.Relu(x) }}", opsets='"ai.onnx": 21'))
    assert (graph.model.opset_imports, graph.model.graph[0].domain) == ({"": 21}, "")


def test_names_become_unique_and_the_interface_keeps_its_own():
    branch = "b () => (float[2] y) { t = Neg(a) [same] y = Add(t, x) }"
    text = f"""
    g (float[2] x, bool c) => (float[2] y) {{
        [same] a, , scale = LayerNormalization(x, x)
        [same] t = If<then_branch = {branch}, else_branch = {branch}>(c)
        y = Relu(t)
    }}
    """
    graph = compiled(parse(text))
    nodes = list(graph.model.graph.all_nodes())
    names = [value.name for node in nodes for value in node.outputs]
    assert len({node.name for node in nodes} - {"", None}) == len(nodes) == 7
    assert len(set(names)) == len(names)
    assert names[:3] == ["a", "", "scale"]
    assert (graph.input_names, graph.output_names, nodes[0].name) == (["x", "c"], ["y"], "same")


@pytest.mark.parametrize("name", ["a b", "名前", "x/y:0", '"; drop', "0", "%\n{}"])
def test_odd_names(name):
    proto = chain(2)
    proto.graph.input[0].name = proto.graph.node[0].input[0] = proto.graph.node[0].name = name
    np.testing.assert_array_equal(run(proto, {name: X}), [X])


@pytest.mark.parametrize(("ir_version", "inputs"), [(3, ["x"]), (4, ["x", "b"])])
def test_initializers_listed_as_inputs_are_constants_below_ir_version_4(ir_version, inputs):
    proto = parse("g (float[2] x, float[2] b) => (float[2] y) { y = Add(x, b) }", ir_version=ir_version, b=X)
    graph = compiled(proto)
    assert ([value.name for value in graph.model.graph.inputs], graph.input_names) == (inputs, ["x"])
    np.testing.assert_array_equal(run(proto, [X]), [2 * X])


def test_an_initializer_must_have_the_type_of_its_input():
    with refused(INVALID, "'b' is declared FLOAT, but its initializer is INT64"):
        compiled(parse("g (float[2] b) => (float[2] y) { y = Neg(b) }", b=np.int64([1, 2])))


def test_stale_shape_annotations_are_ignored():
    proto = parse("g (float[2] x) => (float[7] y) <float[3, 3] a, int64[9] b> { a = Add(x, b) y = Neg(a) }", b=X)
    np.testing.assert_array_equal(run(proto, [X]), [-2 * X])


def test_outputs_can_be_any_named_values():
    graph = compiled(
        parse(f"{SIGNATURE} {{ a = Add(x, w) b = Relu(a) y = Mystery(b) }}", w=X), outputs=["b", "a", "x", "w"]
    )
    graph.finalize()
    assert graph.output_names == ["b", "a", "x", "w"]
    np.testing.assert_array_equal(graph.run([X]), [[0, 4], [-2, 4], X, X])


@pytest.mark.parametrize(("outputs", "cause"), [(["hiden"], "'hiden'.*similar names: 'hidden'"), ([], "no outputs")])
def test_bad_outputs(outputs, cause):
    with refused(INVALID, cause):
        compiled(parse(f"{SIGNATURE} {{ hidden = Neg(x) y = Relu(hidden) }}"), outputs=outputs)


def nested_ifs(depth):
    proto = parse("g (bool c) => (bool y) { }")
    graph = proto.graph
    for _ in range(depth):
        node = graph.node.add(op_type="If", input=["c"], output=["y"])
        for name in "else_branch", "then_branch":
            graph = node.attribute.add(name=name, type=onnx.AttributeProto.GRAPH).g
            graph.output.add(name="y")
        node.attribute[0].g.node.add(op_type="Not", input=["c"], output=["y"])
    graph.node.add(op_type="Not", input=["c"], output=["y"])
    return proto


def test_the_limit_on_nesting():
    assert compiled(nested_ifs(_limits.MAX_NESTING)).output_names == ["y"]
    with refused(EXHAUSTED, "nesting"):
        compiled(nested_ifs(_limits.MAX_NESTING + 1))
    with refused(INVALID, "nested too deeply|corrupt"):
        compiled(nested_ifs(400).SerializeToString())


def test_the_limit_on_nodes(monkeypatch):
    monkeypatch.setattr(_limits, "MAX_NODES", 10)
    assert len(compiled(chain(10)).model.graph) == 10
    with refused(EXHAUSTED, "number of nodes is 11, above the limit of 10"):
        compiled(chain(11))


def test_mutated_models_are_compiled_or_refused():
    text = """
    g (float[N, 2] x, bool c) => (float[N, 2] y) <float[2] w = {1, 2}, string[1] s = {"a"}> {
        a = local.f<alpha = 0.5>(x, w)
        y = If<then_branch = t () => (float[N, 2] p) { p = Transpose<perm = [0, 1]>(a) },
               else_branch = e () => (float[N, 2] q) { q = Constant<value = float[1, 2] {1, 2}>() }>(c)
    }
    <domain: "local", opset_import: ["": 21]>
    f<alpha>(p, q) => (r) { t = Add(p, q) r = Elu<alpha: float = @alpha>(t) }
    """
    data, rng, outcomes = parse(text).SerializeToString(), random.Random(0), set()
    for _ in range(1500):
        mutant = bytearray(data)
        mutant[rng.randrange(len(mutant))] = rng.choice([rng.randrange(256), rng.randrange(20)])
        try:
            outcomes.add(compiled(mutant).is_finalized)
        except clika.ClikaError as error:
            outcomes.add(error.code)
    assert {False, INVALID} <= outcomes <= {False, INVALID, clika.Status.UNIMPLEMENTED}
