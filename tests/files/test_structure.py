import numpy as np
import onnx_ir as ir
import pytest
from support.models import INVALID, parse, refused

from clika_core import TensorSpec
from clika_core._frontend.files.reading import read_model
from clika_core._frontend.files.specs import spec_of
from clika_core._frontend.files.validation import check_structure

BRANCHES = """
g (float[2] x, bool c) => (float[2] y) <float w = {1}> {
    a = Add(x, w)
    b = If<then_branch = t () => (float[2] p) { p = Relu(a) }, else_branch = e () => (float[2] p) { p = Neg(a) }>(c)
    y = Clip(b, , w)
}
"""


def branch(graph, name="then_branch"):
    return graph[1].attributes[name].value


def test_a_valid_model_passes_until_a_node_is_moved():
    model = read_model(parse(BRANCHES))
    check_structure(model)
    model.graph.append(model.graph[0])
    with refused(INVALID, "Relu.* reads 'a' before .*Add.* out of order"):
        check_structure(model)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda graph: graph[0].replace_input_with(0, graph.outputs[0]), "cycle"),
        (lambda graph: graph[0].replace_input_with(0, ir.Value(name="ghost")), "'ghost', which no input"),
        (lambda graph: graph.remove(graph[0]), "'a', which no input"),
        (lambda graph: graph.remove(graph[2]), "the output 'y'"),
        (lambda graph: graph.initializers.pop("w"), "'w', which no input"),
        (lambda graph: graph.inputs.append(graph.inputs[0]), "'x' is defined twice"),
        (lambda graph: setattr(graph[0].outputs[0], "name", "x"), "'x' is defined twice"),
        (lambda graph: setattr(graph.initializers["w"], "const_value", None), "'w' has no data"),
        (lambda graph: graph[2].replace_input_with(0, branch(graph).outputs[0]), "different graphs"),
        (lambda graph: branch(graph, "else_branch")[0].replace_input_with(0, branch(graph).outputs[0]), "different"),
        (lambda graph: branch(graph).remove(branch(graph)[0]), "the output 'p'"),
    ],
)
def test_broken_structure(damage, cause):
    model = read_model(parse(BRANCHES))
    damage(model.graph)
    with refused(INVALID, cause):
        check_structure(model)


@pytest.mark.parametrize(
    ("declared", "dtype", "dims", "names", "kind"),
    [
        ("float[N, 3, ?, -1, 0]", np.float32, (-1, 3, -1, -1, 0), ("N", None, None, None, None), "tensor"),
        ("int64", np.int64, (), (), "tensor"),
        ("string[]", object, None, (), "tensor"),
        ("seq(double[2])", np.float64, (2,), (None,), "sequence"),
        ("optional(seq(bool[]))", bool, None, (), "optional"),
        ("map(string, float[])", np.float32, None, (), "map"),
        ("seq(map(int64, float[]))", np.float32, None, (), "sequence"),
        ("", None, None, (), "tensor"),
    ],
)
def test_specs(declared, dtype, dims, names, kind):
    spec = spec_of(read_model(parse(f"g ({declared} x) => (y) {{ y = Identity(x) }}")).graph.inputs[0])
    assert (spec, spec.dim_names) == (TensorSpec("x", dtype, dims, kind=kind), names)
