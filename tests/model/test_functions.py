import numpy as np
import onnx
import pytest
from support.models import EXHAUSTED, INVALID, parse, refused, run, run_elsewhere, saved

import clika_core as clika

X = np.float32([-1, 2])


def function(text, opsets='"": 21, "local": 1', extra=""):
    return f'<domain: "local", opset_import: [{opsets}]{extra}>\n{text}\n'


def model(body, *functions, outputs="float[2] y", **options):
    return parse(f"g (float[2] x) => ({outputs}) {{ {body} }}\n{''.join(functions)}", **options)


LEAKY = function("leaky<slope: float = 0.5>(p) => (r) { r = LeakyRelu<alpha: float = @slope>(p) }")
PLAIN = function("plain<slope>(p) => (r) { r = LeakyRelu<alpha: float = @slope>(p) }")
OUTER = function("outer<gain>(p) => (r) { t = local.leaky<slope: float = @gain>(p) r = Neg(t) }")
CLIP = function("clip(p, low, high) => (r) { r = Clip(p, low, high) }")
MANY = function("many(p) => (r, s, p, r) { r = Neg(p) s = Abs(r) }")
BRANCH = function("""branch<slope>(p) => (r) {
    c = Constant<value = bool {1}>()
    r = If<then_branch = t () => (float[2] z) { z = local.leaky<slope: float = @slope>(p) },
           else_branch = e () => (float[2] z) { z = Neg(p) }>(c)
}""")
CHOOSE = function("""choose<body>(p) => (r) {
    c = Constant<value = bool {0}>()
    r = If<then_branch: graph = @body, else_branch: graph = @body>(c)
}""")


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y = local.leaky<slope = 2.0>(x)", [-2, 2]),
        ("y = local.leaky(x)", [-0.5, 2]),
        ("y = local.plain(x)", [-0.01, 2]),
        ("y = local.outer<gain = 3.0>(x)", [3, -2]),
        ("y = local.outer(x)", [0.5, -2]),
        ("t = local.leaky(x) r = local.leaky(t) y = local.outer(r)", [0.125, -2]),
        ("y = local.leaky(t) t = local.leaky(x)", [-0.25, 2]),
        ("k = Constant<value = float {1}>() y = local.clip(x, , k)", [-1, 1]),
        ("k = Constant<value = float {1}>() y = local.clip(x, k)", [1, 2]),
        ("y = local.many(x)", [1, -2]),
        ("a, , b, c = local.many(x) y = Sum(a, b, c)", [1, -2]),
        ("a, s, y = local.many(x)", [-1, 2]),
        ("y = local.branch<slope = 4.0>(x)", [-4, 2]),
        ("t = Abs(x) y = local.choose<body = b () => (float[2] z) { z = Add(t, x) }>(x)", [0, 4]),
    ],
)
def test_inlining(body, expected):
    proto = model(body, LEAKY, PLAIN, OUTER, CLIP, MANY, BRANCH, CHOOSE)
    assert not clika.OnnxModel.open(proto).compile().model.functions
    np.testing.assert_allclose(run(proto, [X]), [expected], rtol=1e-6)


def test_overloads():
    proto = model(
        "t = local.f:neg(x) y = local.f(t)",
        function("f(p) => (r) { r = Neg(p) }", extra=', overload: "neg"'),
        function("f(p) => (r) { r = Relu(p) }"),
    )
    np.testing.assert_array_equal(run(proto, [X]), [[1, 0]])


def test_the_graphs_own_names_win_over_a_functions():
    proto = model('y = local.outer(x) "outer/t" = Abs(x)', OUTER, LEAKY)
    with clika.load(proto, outputs=["outer/t"], jit=False) as graph:
        np.testing.assert_array_equal(graph.run([X]), [[1, 2]])


@pytest.mark.parametrize(
    ("written_for", "opset", "body", "expected"),
    [
        (13, 21, "r = Relu(p)", [0, 2]),
        (21, 14, "r = Relu(p)", [0, 2]),
        (11, 21, "t = Unsqueeze<axes = [0]>(p) r = Squeeze<axes = [0]>(t)", [-1, 2]),
        (10, 21, "r = Clip<min = 0.0, max = 1.0>(p)", [0, 1]),
        (13, 18, "m = ReduceMax<axes = [0]>(p) r = Sub(p, m)", [-3, 0]),
        (18, 14, "a = Constant<value = int64[1] {0}>() m = ReduceMax(p, a) r = Sub(p, m)", [-3, 0]),
        (
            11,
            21,
            "t = Unsqueeze<axes = [0, 1]>(p) s = Softmax<axis = 1>(t) r = Squeeze<axes = [0, 1]>(s)",
            np.exp(X) / np.exp(X).sum(),
        ),
    ],
)
def test_a_function_keeps_the_meaning_of_its_own_opset(tmp_path, written_for, opset, body, expected):
    inner = function(f"f(p) => (r) {{ {body} }}", f'"": {written_for}')
    proto = model("y = local.f(x)", inner, opsets=f'"": {opset}, "local": 1')
    np.testing.assert_allclose(run(proto, [X]), [expected], rtol=1e-6)
    inlined = saved(clika.OnnxModel.from_graph(clika.OnnxModel.open(proto).compile()), tmp_path)
    onnx.checker.check_model(inlined, full_check=True)
    np.testing.assert_allclose(run_elsewhere(inlined, {"x": X}), [expected], rtol=1e-6)


def test_an_operator_that_the_models_opset_cannot_express():
    proto = model("y = local.f(x)", function("f(p) => (r) { r = Gelu(p) }"), opsets='"": 13, "local": 1')
    with refused(clika.Status.UNIMPLEMENTED, "Gelu.*opset 21.*opset 13"):
        clika.OnnxModel.open(proto).compile()


def test_a_domain_that_only_a_function_imports():
    proto = model("y = local.leaky(x)", LEAKY, opsets='"local": 1')
    np.testing.assert_array_equal(run(proto, [X]), [[-0.5, 2]])


def tower(height, calls):
    """Each function calls the next one `calls` times."""
    bodies = [" ".join(f"v{i + 1} = local.f{level + 1}(v{i})" for i in range(calls)) for level in range(height)]
    functions = [function(f"f{level}(v0) => (v{calls}) {{ {body} }}") for level, body in enumerate(bodies)]
    return model("y = local.f0(x)", *functions, function(f"f{height}(p) => (r) {{ r = Neg(p) }}"))


@pytest.mark.parametrize(
    ("proto", "status", "cause"),
    [
        (model("y = local.leaky(x, x)", LEAKY), INVALID, "has 2 inputs, but its function has 1"),
        (model("y, z = local.leaky(x)", LEAKY), INVALID, "has 2 outputs, but its function has 1"),
        (model("y = local.leaky<slope = 1>(x)", LEAKY), INVALID, "'alpha' to be FLOAT"),
        (model("y = local.leaky(x)", LEAKY, LEAKY), INVALID, "defined twice"),
        (
            model("y = local.f(x)", *(function(f"{a}(p) => (r) {{ r = local.{b}(p) }}") for a, b in ("fh", "hf"))),
            INVALID,
            "recursive.*f -> h -> f",
        ),
        (tower(40, 2), EXHAUSTED, "after inlining.* 1,099,511,627,776"),
        (tower(2000, 1), EXHAUSTED, "nesting"),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_refusals(proto, status, cause):
    with refused(status, cause):
        clika.OnnxModel.open(proto).compile()


def test_deep_nesting_below_the_limit():
    np.testing.assert_array_equal(run(tower(60, 1), [X]), [-X])
