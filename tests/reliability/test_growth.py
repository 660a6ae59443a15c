"""Cost grows with the work, and sizes that no machine could serve end quickly."""

import cProfile
import pstats

import numpy as np
import pytest
from support.long_graphs import KINDS, long_graph
from support.runtime import equal, model, refused

import clika_core as clika
from clika_core.loops import dims

X = np.arange(8, dtype=np.float32).reshape(2, 4)


def serve(source):
    with clika.load(source) as graph:
        equal(graph.run([X]), [X])


@pytest.mark.parametrize("kind", KINDS)
def test_the_calls_made_grow_with_the_nodes(kind):
    def calls(count):
        source = long_graph(kind, count)
        # Else the warm-up's dimensions would be remembered for the short graph, and be new only for the long one.
        for function in vars(dims).values():
            if hasattr(function, "cache_clear"):
                function.cache_clear()
        with cProfile.Profile() as profile:
            serve(source)
        return pstats.Stats(profile).total_calls

    serve(long_graph(kind, 200))
    assert calls(1200) < 8 * calls(200)  # Deep enough for a recursion error, too.


def repeated(link, count):
    """From `v0` to `v`. In `link`, @ is the value so far, # the next one, and $ the number of the link."""
    links = (link.replace("@", f"v{i}").replace("#", f"v{i + 1}").replace("$", str(i)) for i in range(count))
    return f"{' '.join(links)} v = Identity(v{count})"


OF_SIZES = "n = Shape<end=1>(x) m = Shape<start=1>(x) v0 = Add(n, m) %s y = Identity(v)"
OF_DATA = "v0 = Identity(x) %s y = Identity(v)"
SLICE = "s$ = Shape<end=1>(@) h$ = Mul(s$, two) e$ = Div(h$, three) p$ = Slice(@, zero, e$) # = Concat<axis=0>(p$, x)"
EXPLOSIVE = {
    "squares": OF_SIZES % repeated("# = Mul(@, @)", 60),
    "doubling": OF_SIZES % repeated("# = Add(@, @)", 1100),
    "extremes": OF_SIZES % repeated("a$ = Sub(m, @) b$ = Max(a$, @) c$ = Sub(b$, n) # = Min(c$, b$)", 100),
    "quotients": OF_SIZES % repeated("a$ = Mul(@, three) b$ = Div(a$, m) # = Add(b$, n)", 300),
    "remainders": OF_SIZES % repeated("a$ = Mod(@, m) # = Add(a$, n)", 100),
    "slices": OF_DATA % repeated(SLICE, 24),
    "many axes": f"u = Unsqueeze(x, lead) s = Shape(x) c = Concat<axis=0>({', '.join(['s'] * 7)}) e = Expand(u, c)"
    " k = NonZero(e) t = Tile(e, ones) p = Pad(t, pads) y = Size(p)",
}
NUMBERS = {"zero": [0], "two": [2], "three": [3], "lead": [*range(12)], "ones": [1] * 14, "pads": [0] * 14 + [1] * 14}


def untyped(inputs, text, **constants):
    source = model(f"({inputs}) => (float y) {{ {text} }}", **constants)
    source.graph.output[0].ClearField("type")
    return source


def agrees_with_plain_kernels(source, *feeds):
    graph, plain = clika.load(source), clika.load(source, jit=False, optimize=False)
    for inputs in feeds:
        equal(graph.run(inputs), plain.run(inputs))


@pytest.mark.parametrize("text", EXPLOSIVE.values(), ids=EXPLOSIVE)
def test_sizes_whose_formulas_explode_are_left_to_the_run(text):
    agrees_with_plain_kernels(untyped("float[N,M] x", text, **NUMBERS), [X[:1, :1]], [X[:, :1]])


def test_so_is_a_product_of_many_sums():
    source = untyped(f"float[{','.join('ABCDEFGHIJKLMNOPQRST')}] x", "y = Pad(x, pads)", pads=[0] * 20 + [1] * 20)
    agrees_with_plain_kernels(source, [np.ones([0] * 19 + [1], np.float32)])


MOST, LEAST = 2**63 - 1, -(2**63)


@pytest.mark.parametrize("step", [MOST, LEAST, 2**62, -(2**47), 2**31])
def test_huge_slice_steps_do_not_overflow(step):
    start, end = (0, MOST) if step > 0 else (MOST, LEAST)
    text = "t = Slice(x, start, end, axis, step) y = Neg(t)"
    agrees_with_plain_kernels(untyped("float[N,M] x", text, start=[start], end=[end], axis=[0], step=[step]), [X])
    source = untyped("float[N,M] x, int64[1] start, int64[1] end, int64[1] step", text, axis=[0])
    agrees_with_plain_kernels(source, *([X, [a], [b], [c]] for a, b, c in ((0, 2, 1), (start, end, step))))


def test_a_range_whose_length_overflows_is_not_left_to_generated_code():
    source = untyped("int64 start, int64 limit", "r = Range(start, limit, step) y = Neg(r)", step=2)
    agrees_with_plain_kernels(source, [0, 5], [2**62, LEAST], [MOST, -MOST], [MOST - 5, MOST])


@pytest.mark.parametrize("as_input", [False, True])
@pytest.mark.parametrize(
    ("text", "numbers"),
    [
        ("e = Expand(x, n) y = Neg(e)", [2**40, 1, 1]),
        ("e = Expand(x, n) y = ReduceSum(e)", [2**31, 2**31, 2, 4]),
        ("y = Tile(x, n)", [2**32, 2**32]),
        ("y = Pad(x, n)", [2**40, 0, 0, 2**40]),
        ("y = ConstantOfShape(n)", [2**62, 4]),
    ],
)
def test_a_result_past_the_limit_of_one_tensor_is_refused(text, numbers, as_input):
    inputs, constants = (f", int64[{len(numbers)}] n", {}) if as_input else ("", {"n": numbers})
    graph = clika.load(untyped(f"float[2,4] x{inputs}", text, **constants))
    with refused("RESOURCE_EXHAUSTED", str(2**40)):
        graph.run([X, numbers] if as_input else [X])


@pytest.mark.parametrize("text", ["y = Neg(x)", "y = Add(x, x)", "y = Transpose(x)", "y = Concat<axis=2>(x, x)"])
@pytest.mark.parametrize("declared", ["A,B,C", f"{2**20},{2**19},0"])
def test_an_empty_tensor_with_huge_other_sizes_is_not_looped_over(text, declared):
    source = untyped(f"float[{declared}] x", text)
    (y,) = clika.load(source).run([np.empty((2**20, 2**19, 0), np.float32)])
    assert sorted(y.shape) == [0, 2**19, 2**20]
