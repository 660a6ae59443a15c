import numpy as np
import pytest
from support.rewrites import check_rewrite, floats, ints, operators, optimized, parse

import clika_core as clika

F32 = np.float32
CONSTANTS = {
    "zero": F32(0),
    "minus_zero": F32(-0.0),
    "one": F32(1),
    "ones": np.ones(4, F32),
    "many_ones": np.ones((5, 1, 4), F32),
    "off": False,
    "same": ints(0, 4),
    "unit": ints(1, 1),
    "no_pads": ints(0, 0, 0, 0),
    "shifting_pads": ints(0, 1, 0, -1),
    "first": ints(0),
    "second": ints(1),
    "back": ints(-1),
    "end": ints(2**63 - 1),
    "start": ints(-(2**63)),
}


@pytest.mark.parametrize(
    ("call", "is_removed"),
    [
        ("Identity(r)", True),
        ("Dropout(r)", True),
        ("Dropout(r, zero, off)", True),
        ("Cast<to=1>(r)", True),
        ("CastLike(r, one)", True),
        ("Reshape(r, same)", True),
        ("Flatten(r)", True),
        ("Flatten<axis=0>(r)", False),
        ("Expand(r, unit)", True),
        ("Tile(r, unit)", True),
        ("Transpose<perm=[0,1]>(r)", True),
        ("Transpose(r)", False),
        ("Pad(r, no_pads)", True),
        ("Pad(r, shifting_pads)", False),
        ("Slice(r, first, end, second)", True),
        ("Slice(r, second, end, second)", False),
        ("Slice(r, back, start, second, back)", False),
        ("Concat<axis=0>(r)", True),
        ("Split(r)", True),
        ("Max(r)", True),
        ("Mul(one, r)", True),
        ("Mul(r, ones)", True),
        ("Div(r, one)", True),
        ("Div(one, r)", False),
        ("Pow(r, one)", True),
        ("Sub(r, zero)", True),
        ("Sub(zero, r)", False),
        ("Add(r, minus_zero)", True),
        ("Add(r, zero)", False),
    ],
)
def test_no_ops(call, is_removed):
    model = parse(f"(float[N,4] x) => (float[?,?] y) {{ r = Exp(x) y = {call} }}", **CONSTANTS)
    check_rewrite(model, "Exp" if is_removed else f"Exp {call.split('<')[0].split('(')[0]}")


NESTED = """(float[4] x, bool outer, bool inner) => (float[4] y) {
    size = Abs(x)
    alias = Cast<to=1>(size)
    only_inside = Neg(x)
    y = If(outer) <
        then_branch = a () => (float[4] nested) {
            nested = If(inner) <
                then_branch = aa () => (float[4] total) { total = Add(alias, only_inside) },
                else_branch = ab () => (float[4] total) { total = Mul(alias, only_inside) }
            >
        },
        else_branch = b () => (float[4] passed) { passed = Identity(alias) }
    >
}"""

CASES = {
    "ones that widen": ("(float[N,4] x) => (float[5,N,4] y) { y = Mul(x, many_ones) }", "Mul"),
    "ones that may widen": ("(float[N] x) => (float[4] y) { y = Mul(x, ones) }", "Mul"),
    "an integer zero": ("(int64[N] x) => (int64[N] y) { a = Add(first, x) y = Neg(a) }", "Neg"),
    "a mask that is used": ("(float[N] x) => (float[N] y, bool[N] m) { y, m = Dropout(x) }", "Dropout"),
    "an input that is an output": ("(float[N] x) => (float[N] y) { a = Identity(x) y = Mul(a, one) }", "Identity"),
    "one value under two names": (
        "(float[N] x) => (float[N] y, float[N] z) { y = Exp(x) z = Identity(y) }",
        "Exp Identity",
    ),
    "reads from subgraphs": (NESTED, "Abs Neg If If Add Mul Identity"),
    "dead nodes": ("(float[N] x, float[N] unused) => (float[N] y) { a = Exp(x) b = Neg(a) y = Abs(x) }", "Abs"),
    "a dead subgraph's reads": (
        """(float[2] x, bool c) => (float[2] y) {
            e = Exp(x)
            d = If(c) <then_branch = a () => (p) { p = Neg(e) }, else_branch = b () => (q) { q = Abs(e) }>
            y = Relu(x)
        }""",
        "Relu",
    ),
    "equal chains": (
        "(float[N] x) => (float[N] y) { a = Exp(x) b = Exp(x) c = Neg(a) d = Neg(b) y = Mul(c, d) }",
        "Exp Neg Mul",
    ),
    "equal constants": (
        """(float[N] x) => (float[N] y) {
            p = Constant<value_float=2.0>() q = Constant<value_float=2.0>() a = Mul(x, p) b = Mul(x, q) y = Add(a, b)
        }""",
        "Mul Add",
    ),
    "equal outputs": ("(float[N] x) => (float[N] y, float[N] z) { y = Exp(x) z = Exp(x) }", "Exp Identity"),
    "other attributes": (
        "(float[N] x) => (float[N] y) { a = Elu(x) b = Elu<alpha=2.0>(x) c = Elu<alpha=2.0>(x) y = Sum(a, b, c) }",
        "Elu Elu Sum",
    ),
    "other order": (
        "(float[N] x, float[N] w) => (float[N] y) { a = Sub(x, w) b = Sub(w, x) y = Mul(a, b) }",
        "Sub Sub Mul",
    ),
    "other output counts": (
        "(float[12] x) => (float[6] b, float[4] d) { a, b = Split(x) c, d, e = Split(x) }",
        "Split Split",
    ),
    "zeros of other signs": (
        "(float[N] x) => (float[N] y, float[N] z) { y = Div(x, zero) z = Div(x, minus_zero) }",
        "Div Div",
    ),
    "other tensor attributes": (
        """(float[N] x) => (float[?] y, int32[?] z) {
            s = Shape(x) y = ConstantOfShape<value=float[1]{0}>(s) z = ConstantOfShape<value=int32[1]{0}>(s)
        }""",
        "Shape ConstantOfShape ConstantOfShape",
    ),
    "equal nodes in other branches": (
        """(float[2] x, bool c) => (float[2] y) {
            y = If(c) <then_branch = a () => (p) { p = Neg(x) }, else_branch = b () => (q) { q = Neg(x) }>
        }""",
        "If Neg Neg",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_removing(name):
    text, expected = CASES[name]
    check_rewrite(parse(text, **CONSTANTS), expected, sizes=(1, 4, 1, 4, 1, 4))


def test_adding_zero_still_clears_the_sign_of_a_zero():
    model = parse("(float[1] x) => (float[1] y) { a = Add(x, zero) y = Reciprocal(a) }", **CONSTANTS)
    assert clika.load(model, jit=False).run([np.array([-0.0], F32)])[0] == np.inf


def test_unused_initializers_go_but_inputs_and_their_defaults_stay():
    model = parse("(float[2] x, float[2] w) => (float[2] y) { y = Abs(x) }", w=floats(2), unused=floats(2))
    graph = optimized(model).graph
    assert ([value.name for value in graph.inputs], list(graph.initializers)) == (["x", "w"], ["w"])


def test_equal_weights_are_not_compared():
    text = "(float[1,64] x) => (float[1,64] y) { a = MatMul(x, v) y = MatMul(a, w) }"
    assert list(optimized(parse(text, v=floats(64, 64), w=floats(64, 64))).graph.initializers) == ["v", "w"]


def test_operators_of_other_domains_are_neither_matched_nor_merged():
    model = parse("(float[2] x) => (float[2] y) { a = my.Identity(x) b = my.Identity(x) y = Add(a, b) }")
    model.opset_import.add(domain="my", version=1)
    assert operators(optimized(model)) == "Identity Identity Add"


def test_a_long_chain_needs_no_recursion_and_few_iterations():
    chain = " ".join(f"v{n + 1} = Identity(v{n})" for n in range(3000))
    model = parse(f"(float[2] x) => (float[2] v3000) {{ v0 = Exp(x) {chain} }}")
    assert operators(optimized(model, max_iterations=2)) == "Exp"
