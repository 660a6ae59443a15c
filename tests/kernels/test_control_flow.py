"""Subgraphs, sequences and optionals."""

import itertools

import numpy as np
import pytest
from support.fake_device import Plugin, registered
from support.models import EXHAUSTED, INVALID, parse, refused, run, run_elsewhere
from support.oracle import Case, assert_close, assert_matches_onnxruntime, other_noise
from support.single_node import noise

import clika_core as clika
from clika_core.backend import Kernel, SharedSequence


def model(text, opset=18):
    return parse(text, opsets=f'"": {opset}')


def loop(controls):
    """Swaps its two carried values on each trip, so that the body's outputs are its inputs."""
    return model(f"""g (int64 n, bool go, float[2] a, float[2] b) => (float[2] x, float[2] y, float[N, 2] trace) {{
        three = Constant <value_int = 3> ()
        x, y, trace = Loop ({controls}, a, b) <body = body (int64 i, bool c, float[2] p, float[2] q)
            => (bool more, float[2] q2, float[2] p2, float[2] scaled) {{
            more = Less(i, three)
            p2 = Identity(p)
            q2 = Identity(q)
            scaled = Mul(p, a)
        }}>
    }}""")


def scan(attributes):
    return model(f"""g (float[3] start, float[?, ?] a, float[?, ?] b) => (float[3] end, float[?, ?] sums) {{
        end, sums = Scan (start, a, b) <num_scan_inputs = 2, {attributes}
            body = body (float[3] s, float[3] x, float[3] y) => (float[3] next, float[3] shown) {{
                product = Mul(s, x)
                next = Add(product, y)
                shown = Sub(next, start)
            }}>
    }}""")


@pytest.mark.parametrize("controls", ["n, go", 'n, ""', '"", go'])
@pytest.mark.parametrize(("n", "go"), [(3, True), (9, True), (0, True), (-1, True), (3, False)])
def test_loop(controls, n, go):
    assert_matches_onnxruntime(
        loop(controls), {"n": np.array(n), "go": np.array(go), "a": noise(2), "b": other_noise(2)}
    )


@pytest.mark.parametrize(
    ("attributes", "shape"),
    [
        ("", (4, 3)),
        ("scan_input_directions = [1, 0], scan_output_directions = [1],", (4, 3)),
        ("scan_input_axes = [-1, 0], scan_output_axes = [-1],", (3, 4)),
    ],
)
def test_scan(attributes, shape):
    assert_matches_onnxruntime(scan(attributes), {"start": noise(3), "a": noise(*shape), "b": other_noise(4, 3)})


def test_scan_of_nothing_has_the_declared_shape():
    outputs = run(scan("scan_output_axes = [1],"), {"start": noise(3), "a": noise(0, 3), "b": noise(0, 3)})
    assert_close(outputs, [noise(3), noise(3, 0)])


def test_batched_scan_pads_short_entries():
    text = """g (int64[2] lengths, float[2, 1] start, float[2, 3, 1] x) => (float[2, 1] end, float[2, 3, 1] sums) {
        end, sums = Scan (lengths, start, x) <num_scan_inputs = 1, directions = [1],
            body = body (float[1] s, float[1] v) => (float[1] next, float[1] shown) {
                next = Add(s, v)
                shown = Identity(next)
            }>
    }"""
    assert_matches_onnxruntime(model(text, 8), {"lengths": np.array([3, 2]), "start": noise(2, 1), "x": noise(2, 3, 1)})


SEQUENCES = model("""g (float[N, 2] x, int64 at) => (float[2] picked, float[?, ?] stacked, int64 count) {
    rows = SplitToSequence <keepdims = 0> (x)
    picked = SequenceAt(rows, at)
    fewer = SequenceErase(rows, at)
    scaled = SequenceMap (fewer, picked) <body = body (float[2] row, float[2] by) => (float[2] out) {
        out = Mul(row, by)
    }>
    more = SequenceInsert(scaled, picked)
    stacked = ConcatFromSequence <axis = -1, new_axis = 1> (more)
    count = SequenceLength(rows)
}""")


@pytest.mark.parametrize("at", [0, 2, -1, -3])
def test_sequences(at):
    assert_matches_onnxruntime(SEQUENCES, {"x": noise(3, 2), "at": np.array(at)})


@pytest.mark.parametrize("split", [None, 2, 9, [1, 0, 4]])
def test_split_to_sequence(split):
    Case("SplitToSequence", noise(2, 5), split, axis=-1).assert_matches_onnxruntime()


GROWING_TRACE = model("""g (int64 n) => (int64[?, ?] trace) {
    trace = Loop (n, "") <body = body (int64 i, bool c) => (bool more, int64[?] counted) {
        more = Identity(c)
        one = Constant <value_int = 1> ()
        counted = Range(i, n, one)
    }>
}""")
EMPTY_OPTIONAL = model("g (optional(float[1]) x) => (float[1] y) { y = OptionalGetElement(x) }")
UNEVEN_SPLIT = Case("SplitToSequence", noise(5), [1, 3])


@pytest.mark.parametrize(
    ("graph", "feeds", "message"),
    [
        (SEQUENCES, {"x": noise(3, 2), "at": np.array(3)}, "position 3"),
        (SEQUENCES, {"x": noise(3, 2), "at": np.array(-4)}, "position -4"),
        (UNEVEN_SPLIT.model(), UNEVEN_SPLIT.feeds, "add up to 5"),
        (scan(""), {"start": noise(3), "a": noise(4, 3), "b": noise(5, 3)}, "one length"),
        (GROWING_TRACE, {"n": np.array(2)}, "keep one shape"),
        (EMPTY_OPTIONAL, {"x": None}, "empty"),
    ],
)
def test_refuses(graph, feeds, message):
    with refused(INVALID, message):
        run(graph, feeds)


def both_ways(source, feeds):
    """The outputs of the numpy kernels, which those of generated code must equal."""
    outputs = run(source, feeds)
    assert_close(clika.load(source).run(feeds), outputs)
    return outputs


@pytest.mark.parametrize("controls", ["n, go", 'n, ""'])
@pytest.mark.parametrize(("counter", "condition"), [("[1]", ""), ("", "[1]"), ("[1]", "[1]")])
def test_a_body_gets_its_counter_and_condition_as_it_declares_them(controls, counter, condition):
    source = model(f"""g (int64 n, bool go, float[3, 2] x) => (rows, flags) {{
        rows, flags = Loop ({controls}) <body = b (int64{counter} i, bool{condition} c) => (more, row, flag) {{
            more = Identity(c)  row = Gather(x, i)  flag = Not(c)
        }}>
    }}""")
    rows, flags = both_ways(source, {"n": np.array(3), "go": np.array(True), "x": noise(3, 2)})
    assert_close(rows, noise(3, 2)[:, None] if counter else noise(3, 2))
    assert flags.shape == ((3, 1) if condition else (3,))


@pytest.mark.parametrize(
    ("body", "dtype", "shape"),
    [
        ("row = Gather(x, i)", np.float32, (4, 3)),
        ("one = Gather(x, i)  row = ArgMax<axis = 1, keepdims = 0>(one)", np.int64, (4,)),
        ("one = Gather(x, i)  row = Add(s, one)", np.float32, (4, 3)),
        ("one = Gather(x, i)  row = Concat<axis = 1>(one, one)", np.float32, (4, 6)),
        ("row = ConstantOfShape<value = int32[1] {1}>(sizes)", np.int32, (2, 5)),
        (
            "row = If(c) <then_branch = t () => (p) { p = Neg(s) }, else_branch = e () => (q) { q = Abs(s) }>",
            "f4",
            (1, 3),
        ),
        (
            "row = Scan(x) <num_scan_inputs = 1, body = inner (v) => (u) { u = Cast<to = 11>(v) }>",
            np.float64,
            (0, 4, 3),
        ),
    ],
)
def test_a_loop_without_trips_gives_rows_of_the_type_and_shape_that_its_body_implies(body, dtype, shape):
    source = model(f"""g (int64 n, float[T, B, 3] x, float[?, 3] start, int64[2] sizes) => (end, rows) {{
        end, rows = Loop (n, "", start) <body = b (int64 i, bool c, s) => (more, next, row) {{
            more = Identity(c)  next = Neg(s)  {body}
        }}>
    }}""")
    feeds = {"n": np.array(0), "x": noise(0, 4, 3), "start": noise(1, 3), "sizes": np.array([2, 5])}
    assert_close(both_ways(source, feeds), [noise(1, 3), np.empty((0, *shape), dtype)])


def test_an_empty_scan_inside_a_loop_keeps_its_rows():
    source = model("""g (int64 n, float[?, ?] x) => (rows) {
        rows = Loop (n, "") <body = b (int64 i, bool c) => (more, row) {
            more = Identity(c)
            row = Scan (x) <num_scan_inputs = 1, scan_input_axes = [1], body = inner (v) => (u) { u = IsNaN(v) }>
        }>
    }""")
    assert_close(both_ways(source, {"n": np.array(2), "x": noise(5, 0)}), [np.empty((2, 0, 5), bool)])


# Reads its sequence and appends only on some trips, so that no compiled loop can stand in for it.
RUNNING_SUMS = """sums = Loop (n, "", first) <body = b (int64 i, bool c, seq(float[2]) s) => (bool d, seq(float[2]) t) {
    d = Identity(c)  last = SequenceAt(s, back)  next = Add(last, x)  is_first = Equal(i, zero)
    t = If(is_first) <then_branch = same () => (seq(float[2]) p) { p = Identity(s) },
                      else_branch = more () => (seq(float[2]) q) { q = SequenceInsert(s, next) }>
}>"""


def with_sums(outputs, rest=""):
    text = f"g (int64 n, float[2] x, seq(float[2]) first) => ({outputs}) {{ {RUNNING_SUMS} {rest} }}"
    return parse(text, opsets='"": 18', back=np.array(-1), zero=np.array(0))


@pytest.mark.parametrize("trips", [0, 1, 4])
def test_an_append_changes_no_other_sequence(trips):
    outputs = ", ".join(f"seq(float[2]) {name}" for name in ("sums", "left", "right", "longer", "shorter"))
    rest = """left = SequenceInsert(sums, x)  y = Neg(x)  right = SequenceInsert(sums, y)
        longer = SequenceInsert(left, y, back)  shorter = SequenceErase(right, zero)"""
    source, feeds = with_sums(outputs, rest), {"n": np.array(trips), "x": noise(2), "first": [other_noise(2)]}
    results = both_ways(source, feeds)
    assert_close(results, run_elsewhere(source, feeds))
    assert all(type(result) is list for result in results) and len(feeds["first"]) == 1
    tensors = [feeds["x"], *feeds["first"], *(x for result in results for x in result)]
    assert not any(np.shares_memory(a, b) for a, b in itertools.combinations(tensors, 2))


@pytest.mark.parametrize("jit", [True, False])
def test_appending_in_a_loop_copies_the_sequence_only_once(jit, monkeypatch):
    copied, extended = [], SharedSequence.extended

    def watched(sequence, more):
        result = extended(sequence, more)
        copied.append(result._items is not getattr(sequence, "_items", None))
        return result

    graph = clika.load(with_sums("seq(float[2]) sums"), jit=jit, memory_limit=1 << 20)
    graph.run([3, noise(2), [noise(2)]])
    monkeypatch.setattr(SharedSequence, "extended", watched)
    assert len(graph.run([50, noise(2), [noise(2)]])[0]) == 50
    assert copied == [True] + [False] * 48


def test_a_growing_sequence_is_held_to_the_memory_limit():
    graph = clika.load(with_sums("int64 count", "count = SequenceLength(sums)"), memory_limit=4000)
    with refused(EXHAUSTED, "4000"):
        graph.run([1000, noise(2), [noise(2)]])


def test_the_kernels_of_a_plugin_get_plain_lists():
    seen = set()

    def length(sequence):
        seen.add(type(sequence))
        return np.array(len(sequence))

    def choose(condition, *, then_branch, else_branch):
        results = then_branch() if condition else else_branch()
        seen.update(map(type, results))
        return tuple(results)

    source = with_sums("int64 count", "more = SequenceInsert(sums, x)  count = SequenceLength(more)")
    kernels = [Kernel("SequenceLength", length, priority=20), Kernel("If", choose, priority=20)]
    with registered(Plugin("cpu", kernels=kernels)):
        assert clika.load(source).run([3, noise(2), [noise(2)]]) == [4]
    assert seen == {list}
