import numpy as np
import onnx_ir as ir
import pytest
from support.rewrites import check_rewrite, floats, ints, operators, optimized, parse, prepared

import clika_core as clika
from clika_core._optimizer.driver import optimize
from clika_core._plugins.registry import installed
from clika_core.transform import MAX_FOLDED_BYTES, constant_of

F32 = np.float32

CASES = {
    "constant nodes of every spelling": (
        parse("""(float[2] x) => (float[2] y, int64[2] n, string[2] s) {
            a = Constant<value = float[2] {1, 2}>()
            b = Constant<value_float = 3.0>()
            c = Constant<value_floats = [4.0, 5.0]>()
            n = Constant<value_ints = [6, 7]>()
            s = Constant<value_strings = ["é", ""]>()
            y = Sum(x, a, b, c)
        }"""),
        "Sum",
    ),
    "a chain of constants": (
        parse("(float[3] x) => (float[3] y) { a = Exp(c) b = Mul(a, c) y = Add(x, b) }", c=floats(3)),
        "Add",
    ),
    "a constant graph output": (parse("(float[3] x) => (float[3] y) { y = Neg(c) }", c=floats(3)), ""),
    "several results": (
        parse("(float[2] x) => (float[2] y, float[2] b) { a, b = Split(c) y = Add(x, a) }", c=floats(4)),
        "Add",
    ),
    "integer division truncates": (
        parse("(int64[2] x) => (int64[2] y) { q = Div(a, b) y = Add(x, q) }", a=ints(-7, 2**61 + 11), b=ints(2, 3)),
        "Add",
    ),
    "an old Softmax flattens": (
        parse("(float[2,3,4] x) => (float[2,3,4] y) { p = Softmax(c) y = Add(x, p) }", 11, c=floats(2, 3, 4)),
        "Add",
    ),
    "a large constant": (
        parse("(float[200,100] x) => (float[200,100] y) { a = Abs(c) y = Add(x, a) }", c=floats(200, 100)),
        "Add",
    ),
    "a dequantized weight stays": (
        parse(
            "(float[1,3] x) => (float[1,2] y) { q = QuantizeLinear(w, s) d = DequantizeLinear(q, s) t = Transpose(d)"
            " y = MatMul(x, t) }",
            w=floats(2, 3),
            s=F32(0.1),
        ),
        "DequantizeLinear Transpose MatMul",
    ),
    "a big expansion stays": (
        parse("(float[1] x) => (float[600,600] y) { e = Expand(c, s) y = Add(x, e) }", c=floats(600), s=ints(600, 600)),
        "Expand Add",
    ),
    "a fixed shape, with start and end": (
        parse(
            "(float[N,3,4,5] x) => (int64[2] a, int64[1] b) { a = Shape<start=-3, end=-1>(x) b = Shape<start=3>(x) }"
        ),
        "",
    ),
    "the fixed part of a shape": (
        parse("(float[N,3] x) => (int64 y) { s = Shape(x) y = Gather(s, one) }", one=np.int64(1)),
        "",
    ),
    "a dynamic shape stays": (parse("(float[N,3] x) => (int64[2] y) { y = Shape(x) }"), "Shape"),
    "one size is read once": (
        parse("(float[N] x) => (int64[1] y) { r = Relu(x) a = Shape(x) b = Shape(r) y = Mul(a, b) }"),
        "Shape Mul",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_folding(name):
    check_rewrite(*CASES[name])


RESHAPE = """(float[A,B,6] x) => ({rank} y) {{
    a = Shape<start=0, end=1>(x)
    b = Shape<start=1, end=2>(x)
    ab = Mul(a, b)
    target = Concat<axis=0>({target})
    y = Reshape<allowzero={allowzero}>(x, target)
}}"""


@pytest.mark.parametrize(
    ("target", "allowzero", "expected"),
    [
        ("a, b, two, three", 0, "Reshape"),
        ("a, b, two, three", 1, "Reshape"),
        ("ab, two, three", 1, "Reshape"),
        ("b, a, two, three", 1, "Shape Shape Concat Reshape"),
        ("a, two, b, three", 1, "Shape Shape Concat Reshape"),
    ],
)
def test_computed_reshape_targets_hold_for_empty_inputs(target, allowzero, expected):
    rank = f"float[{','.join('?' * len(target.split()))}]"
    model = parse(RESHAPE.format(rank=rank, target=target, allowzero=allowzero), two=ints(2), three=ints(3))
    check_rewrite(model, expected, feeds=[{"x": floats(*sizes, 6)} for sizes in [(2, 5), (0, 5), (2, 0)]])


def test_equal_dimension_names_are_not_equal_sizes():
    model = parse("(float[N,4] a, float[N,4] b) => (float[?,4] y) { s = Shape(b) y = Expand(a, s) }")
    check_rewrite(model, "Shape Expand", feeds=[{"a": floats(1, 4), "b": floats(7, 4)}])


def test_stale_declared_shapes_are_not_folded():
    model = parse("(float[N] x) => (int64[1] y) <float[5] r> { r = Relu(x) y = Shape(r) }")
    assert operators(optimized(model)) == "Relu Shape"


def test_an_overridable_initializer_is_not_folded():
    model = parse("(float[3] x, float[3] w) => (float[3] y) { n = Neg(w) y = Mul(x, n) }", w=floats(3))
    check_rewrite(model, "Neg Mul", feeds=[{"x": floats(3)}, {"x": floats(3), "w": np.ones(3, F32)}])


def test_below_ir_version_4_a_listed_initializer_is_constant():
    model = parse("(float[3] x, float[3] w) => (float[3] y) { n = Neg(w) y = Mul(x, n) }", 8, 3, w=floats(3))
    check_rewrite(model, "Mul")


@pytest.mark.parametrize(
    "call",
    [
        "RandomNormal<shape=[3]>()",
        "RandomUniform<shape=[3], seed=1.0>()",
        "RandomNormalLike(c)",
        "RandomUniformLike(c)",
        "Bernoulli(c)",
        "Dropout(c, half, on)",
    ],
)
def test_random_operators_are_neither_folded_nor_merged(call):
    text = f"(float[3] x) => (float[3] y) {{ a = {call} b = {call} y = Sub(a, b) }}"
    model = parse(text, c=np.full(3, 0.5, F32), half=F32(0.5), on=True)
    assert operators(optimized(model)).split() == [call.split("<")[0].split("(")[0]] * 2 + ["Sub"]


def test_a_huge_constant_is_never_computed_even_in_a_subgraph():
    text = """(bool c) => (float[?,?] y, float[?,?] z) {
        z = ConstantOfShape(huge)
        y = If(c) <
            then_branch = a () => (float[?,?] t) { t = ConstantOfShape(huge) },
            else_branch = b () => (float[?,?] e) { e = Neg(small) }
        >
    }"""
    model = parse(text, huge=ints(300_000, 300_000), small=floats(1, 1))
    assert operators(optimized(model)) == "ConstantOfShape If ConstantOfShape"


def test_a_constant_cannot_be_doubled_without_end():
    chain = " ".join(f"v{n + 1} = Concat<axis=0>(v{n}, v{n})" for n in range(30))
    graph = optimized(parse(f"(bool x) => (float[?] v30) {{ {chain} }}", v0=floats(8))).graph
    assert sum(constant_of(value).nbytes for value in graph.initializers.values()) <= MAX_FOLDED_BYTES


def test_a_node_that_fails_is_left_for_the_run_to_report():
    model = parse("(float[1] x) => (float[1] y) { g = Gather(c, i) y = Add(x, g) }", c=floats(3), i=ints(9))
    assert operators(optimized(model)) == "Gather Add"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("v = Transpose(w)", "Add"),
        ("v = Reshape(w, flat)", "Add"),
        ("t = Transpose(w) v = Reshape(t, flat)", "Reshape Add"),
    ],
)
def test_a_rearranged_weight_stays_a_view(body, expected):
    text = f"(float[1] x) => (float[?,?] y) {{ {body} y = Add(x, v) }}"
    model = prepared(parse(text, w=floats(600, 500), flat=ints(1, -1)))
    result, _ = optimize(model, installed().transforms(), clika.OptimizeOptions())
    assert operators(result) == expected
    weight = max(map(constant_of, result.graph.initializers.values()), key=np.size)
    assert np.shares_memory(weight, constant_of(model.graph.initializers["w"]))


IF = """(float[3] x) => (float[3] y, float[3] z) {
    y, z = If(condition) <
        then_branch = a () => (float[3] t, float[3] k) <float[3] k = {1, 2, 3}> { s = Mul(x, k) t = Relu(s) },
        else_branch = b () => (float[3] t, float[3] u) {
            s = Neg(x)
            t = If(condition) <
                then_branch = c () => (float[3] v) { v = Exp(s) },
                else_branch = d () => (float[3] v) { v = Abs(s) }
            >
            u = Identity(x)
        }
    >
}"""


@pytest.mark.parametrize(("condition", "expected"), [(True, "Mul Relu"), (False, "Neg Abs Identity")])
def test_a_constant_condition_selects_its_branch(condition, expected):
    check_rewrite(parse(IF, condition=condition), expected)


def test_a_condition_on_a_fixed_size_is_constant():
    text = """(float[N,1] x) => (float[?] y) {
        s = Shape<start=1>(x)
        is_one = Equal(s, one)
        y = If(is_one) <
            then_branch = a () => (float[?] t) { t = Squeeze(x, one) },
            else_branch = b () => (float[?] e) { e = ReduceSum<keepdims=0>(x, one) }
        >
    }"""
    check_rewrite(parse(text, one=ints(1)), "Squeeze")


def test_a_loop_body_is_optimized_but_its_carried_values_are_not_constant():
    text = """(float[3] x) => (float[3] y, float[?,3] all) {
        y, all = Loop(three, "", c) <body = b (int64 i, bool go, float[3] last) => (bool on, next, each) {
            on = Identity(go)
            k = Constant<value = float[3] {1, 2, 3}>()
            kc = Mul(k, c)
            unused = Exp(x)
            turned = Neg(last)
            next = Sum(turned, kc, x)
            each = Identity(next)
        }>
    }"""
    result = check_rewrite(parse(text, three=np.int64(3), c=floats(3)), "Loop Identity Neg Sum Identity")
    assert [value.name for value in result.graph.inputs] == ["x"]


def test_optimizing_again_changes_nothing():
    once = ir.to_proto(optimized(parse(IF, condition=False)))
    _, report = optimize(prepared(once), installed().transforms(), clika.OptimizeOptions())
    assert (report.iterations, report.applied) == (1, ())
