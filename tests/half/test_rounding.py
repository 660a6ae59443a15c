"""Half precision is a storage format: only a Cast and the graph's outputs round. Each path must agree."""

import contextlib

import ml_dtypes
import numpy as np
import onnx
import pytest
from support.accelerators import opened
from support.models import parse

import clika_core as clika

OPSETS = '"": 21, "local": 1'
X = np.float16([0.25, 300, -1000])
#: Adding it to X in float16 loses the 0.25, and its square overflows.
BIG = np.float16([2048, 2048, 2048])
ROUNDED = np.float16([0, 300, -1000])
ON_CPU = {
    "generated": {},
    "numpy": {"jit": False},
    "generated, as written": {"optimize": False},
    "numpy, as written": {"jit": False, "optimize": False},
}


@pytest.fixture(params=[*ON_CPU, "opencl"])
def run(request):
    def run_model(model, *inputs):
        with contextlib.ExitStack() as stack:
            options = ON_CPU.get(request.param)
            if options is None:
                options = {"device": stack.enter_context(opened(request.param))}
            return stack.enter_context(clika.load(model, **options)).run(list(inputs))

    return run_model


def over_x(nodes, result="float16[N]", functions="", **constants):
    text = f"g (float16[N] x) => ({result} y) {{ {nodes} }} {functions}"
    return parse(text, opsets=OPSETS, big=BIG, **constants)


def assert_same(found, expected):
    np.testing.assert_array_equal(found, expected, strict=True)


pytestmark = pytest.mark.filterwarnings("ignore:.*these run on the CPU")

UNROUNDED = {
    "sum": "a = Add(x, big) y = Sub(a, big)",
    "overflow": "a = Mul(x, big) y = Div(a, big)",
    "views": "a = Add(x, big) b = Concat<axis=0>(a, big) c, d = Split<num_outputs=2>(b) y = Sub(c, d)",
    "across a kernel": "a = Add(x, big) t = Equal(x, x) b = Compress(a, t) y = Sub(b, big)",
    "folded": "s = Mul(big, big) a = Mul(x, s) y = Div(a, s)",
    "folded from an attribute": """
        n = Shape(x) f = ConstantOfShape<value = float16[1] {26624}>(n) s = Mul(f, f) a = Mul(x, s) y = Div(a, s)""",
    "a cast to its own type": "a = Add(x, big) b = Cast<to=10>(a) c = CastLike(b, x) y = Sub(c, big)",
    "a cast to float32": "a = Add(x, big) b = Cast<to=1>(a) c = Cast<to=1>(big) d = Sub(b, c) y = Cast<to=10>(d)",
    "a sequence": "a = Add(x, big) s = SequenceConstruct(a) b = ConcatFromSequence<axis=0>(s) y = Sub(b, big)",
    "a branch": """
        a = Add(x, big) m = ReduceMax<keepdims=0>(x) n = ReduceMin<keepdims=0>(x) t = Greater(m, n)
        b = If(t) <then_branch = p () => (float16[N] r) { r = Mul(a, big) },
                   else_branch = q () => (float16[N] r) { r = Identity(x) }>
        c = Div(b, big) y = Sub(c, big)""",
    "a loop": """
        three = Constant<value_int=3>()
        a = Loop(three, , x) <body = b (int64 i, bool c, float16[N] v) => (bool d, float16[N] w) {
            d = Identity(c) w = Mul(v, big) }>
        b = Div(a, big) c = Div(b, big) y = Div(c, big)""",
    "a scan": """
        a = Scan(x) <num_scan_inputs=1, body = b (float16 v) => (float16 w) {
            k = ReduceMax<keepdims=0>(big) w = Add(v, k) }>
        y = Sub(a, big)""",
}


@pytest.mark.parametrize("name", UNROUNDED)
def test_values_between_nodes_are_float32(run, name):
    assert_same(run(over_x(UNROUNDED[name]), X)[0], X)


@pytest.mark.parametrize("cast", ["Cast<to=10>(b)", "CastLike(b, a)"])
def test_a_cast_rounds(run, cast):
    model = over_x(f"a = Add(x, big) b = Cast<to=1>(a) c = {cast} y = Sub(c, big)")
    assert_same(run(model, X)[0], ROUNDED)


def test_a_bit_cast_sees_the_declared_type(run):
    text = "g (float16[N] x) => (uint16[N] y) { a = Add(x, big) y = BitCast<to=4>(a) }"
    assert_same(run(parse(text, opsets='"": 26', big=BIG), X)[0], (X + BIG).view(np.uint16))


def test_an_output_is_rounded_but_not_for_its_readers(run):
    model = parse("g (float16[N] x) => (float16[N] a, float16[N] y) { a = Add(x, big) y = Sub(a, big) }", big=BIG)
    assert_same(run(model, X), [X + BIG, X])


def test_a_function_keeps_float32(run):
    function = '<domain: "local", opset_import: ["": 21]> plus (a, b) => (c) { c = Add(a, b) }'
    assert_same(run(over_x("a = local.plus(x, big) y = Sub(a, big)", functions=function), X)[0], X)


def test_sequences_come_and_go_in_the_declared_type(run):
    model = parse(
        """g (seq(float16[N]) xs) => (seq(float16[N]) ys) {
            a = SequenceMap(xs) <body = b (float16[N] v) => (float16[N] w) { w = Add(v, big) }>
            ys = SequenceMap(a) <body = c (float16[N] t) => (float16[N] u) { u = Sub(t, big) }> }""",
        big=BIG,
    )
    assert_same(run(model, [X, -X])[0], [X, -X])


def test_a_loop_without_trips_gives_the_declared_types(run):
    model = parse(
        """g (int64 n, float16[3] x) => (float16[3] y, float16[T, 3] z) {
            y, z = Loop(n, , x) <body = b (int64 i, bool c, float16[3] v) => (bool d, float16[3] w, float16[3] s) {
                d = Identity(c) w = Neg(v) s = Abs(v) }> }"""
    )
    y, z = run(model, np.array(0), X)
    assert_same(y, X)
    assert_same(z, np.empty((0, 3), np.float16))


def test_a_dequantized_value_is_not_rounded_to_its_scales_type(run):
    model = over_x(
        "s = ReduceMax<keepdims=0>(big) d = DequantizeLinear(q, s) a = Mul(x, d) y = Div(a, d)", q=np.int8([99])
    )
    assert_same(run(model, X)[0], X)


def test_shapes_follow_from_unrounded_arithmetic(run):
    nodes = "a = Add(big, one) b = Sub(a, big) n = Cast<to=7>(b) z = Expand(one, n) y = Shape(z)"
    assert_same(run(over_x(nodes, "int64[3]", one=np.float16([1])), X)[0], np.int64([1, 1, 1]))


def test_bfloat16_follows_the_same_rule(run):
    x, big = (array.astype(ml_dtypes.bfloat16) for array in (X, BIG))
    model = parse("g (bfloat16[N] x) => (bfloat16[N] y) { a = Add(x, big) y = Sub(a, big) }", big=big)
    assert_same(run(model, x)[0], x)


def test_a_spelt_out_norm_survives_outliers(run):
    x = np.random.default_rng(0).normal(size=(3, 64)).astype(np.float16)
    x[:, 7] = 800
    nodes = "s = Mul(x, x) m = ReduceMean(s, axes) r = Sqrt(m) y = Div(x, r)"
    (y,) = run(parse(f"g (float16[N, 64] x) => (float16[N, 64] y) {{ {nodes} }}", axes=np.int64([1])), x)
    wide = x.astype(np.float64)
    np.testing.assert_allclose(y, wide / np.sqrt((wide**2).mean(1, keepdims=True)), rtol=2**-10, atol=1e-7)


@pytest.mark.parametrize("name", ["folded", "a cast to its own type", "a cast to float32"])
def test_an_optimized_model_is_standard_and_means_the_same(name, tmp_path):
    graph = clika.OnnxModel.open(over_x(UNROUNDED[name])).compile()
    graph.optimize()
    clika.OnnxModel.from_graph(graph).save(tmp_path / "out.onnx")
    onnx.checker.check_model(tmp_path / "out.onnx", full_check=True)
    assert_same(clika.load(tmp_path / "out.onnx").run([X])[0], X)
