"""If, Loop and Scan inside generated code."""

import numpy as np
import pytest
from support.control_flow import RandomModel, random_feeds
from support.fake_device import Plugin, registered
from support.jit.guards import HOST, compiling_for
from support.models import EXHAUSTED, INVALID, parse, refused, run, run_elsewhere
from support.oracle import assert_close
from support.single_node import noise

import clika_core as clika
from clika_core.backend import Kernel, PartitionCompiler

pytestmark = pytest.mark.skipif(not HOST.is_supported, reason="the JIT does not support this processor")


def model(text, **constants):
    return parse(text, opsets='"": 18', **{name: np.asarray(x) for name, x in constants.items()})


def profile(graph, feeds):
    graph.run(feeds, options=clika.ExecutionOptions(profile=True))
    return graph.executor.profile


def interpreted(graph, feeds):
    """The control-flow operators that a plain kernel runs."""
    return [step.kernel for step in profile(graph, feeds) if step.kernel in ("numpy:If", "numpy:Loop", "numpy:Scan")]


def assert_native(source, feeds, **options):
    graph = clika.load(source, **options)
    assert_close(graph.run(feeds), run_elsewhere(source, feeds))
    assert not interpreted(graph, feeds)
    return graph


@pytest.mark.parametrize("seed", [*range(8), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(8, 60))])
def test_random_control_flow(seed):
    rng = np.random.default_rng(seed)
    source = RandomModel(rng).proto
    graph = clika.load(source)
    for batch, trips in [(2, 4), (3, 0), (7, 1), (1, 5)]:
        feeds = random_feeds(rng, batch, trips)
        outputs = graph.run(feeds)
        assert_close(outputs, run(source, feeds), 2e-3)
        if trips:  # Without any, ONNX Runtime loses the rows' sizes.
            assert_close(outputs, run_elsewhere(source, feeds), 2e-3)
            assert not interpreted(graph, feeds)


RECURRENCE = """g (int64 n, float[T, W] x, float[W] h0) => (float[W] h, float[?, W] all) {
    [walk] h, all = Loop(n, "", h0) <body = b (int64 i, bool c, float[W] h1) => (bool d, float[W] h2, float[W] y) {
        d = %s  [pick] row = Gather(x, i)  sum = Add(row, h1)  h2 = Tanh(sum)  y = Neg(h2)
    }>
}"""
COUNTED, EXITING = model(RECURRENCE % "Identity(c)"), model(RECURRENCE % "Less(i, last)", last=299)


def rows(count, trips, width=16):
    return {"n": np.array(trips), "x": noise(count, width), "h0": noise(width)}


@pytest.mark.parametrize("width", [1, 19, 40_000])
def test_a_loop_stays_within_its_buffers(width):
    with compiling_for(HOST):
        assert_native(COUNTED, rows(3, 3, width))


@pytest.mark.parametrize("trips", [1, 64, 65, 2**63 - 1])
def test_stacks_grow_with_the_trips_taken_and_not_with_the_count(trips):
    with compiling_for(HOST):
        assert_native(EXITING, rows(300, trips), memory_limit=1 << 20)


def test_growing_stacks_are_held_to_the_memory_limit():
    graph = clika.load(EXITING, memory_limit=1 << 20)
    with refused(EXHAUSTED, str(1 << 20)):
        graph.run(rows(300, 300, 1024))
    assert_close(graph.run(rows(3, 3)), run(EXITING, rows(3, 3)))


def test_a_compiled_file_keeps_regions_and_the_shapes_of_empty_rows(tmp_path):
    graph, runs = clika.load(EXITING), [rows(300, 200), rows(0, 0, 7)]
    expected = [graph.run(feeds) for feeds in runs]
    graph.save_compiled(tmp_path / "loop.clika")
    loaded = clika.load_compiled(tmp_path / "loop.clika")
    assert_close([loaded.run(feeds) for feeds in runs], expected, 0)
    assert expected[1][1].shape == (0, 7) and not interpreted(loaded, runs[0])


def test_a_loop_goes_back_to_its_kernel_if_the_compiler_fails():
    def fail(partition):
        raise NotImplementedError

    compiler = PartitionCompiler("faulty", lambda node, device: None, fail, 20, regions=True)
    with registered(Plugin("cpu", compilers=[compiler])), pytest.warns(RuntimeWarning, match="faulty"):
        assert_close(clika.load(COUNTED).run(rows(3, 3)), run_elsewhere(COUNTED, rows(3, 3)))


def test_a_bad_index_names_the_loop_and_the_node():
    graph = assert_native(COUNTED, rows(3, 3))
    with refused(INVALID, "^Loop node 'walk': Gather node 'pick': index 3 is out of range for a size of 3"):
        graph.run(rows(3, 4))


def test_a_profile_has_every_trip_inside_its_loop():
    steps = profile(clika.load(COUNTED), rows(5000, 5000))
    assert sum("pick" in step.nodes for step in steps) == 5000
    assert (steps[-1].kernel, steps[-1].nodes) == ("jit:loop", ("walk",))
    assert steps[-1].seconds >= sum(step.seconds for step in steps[:-1])


def test_a_run_that_no_region_fits_does_not_slow_later_ones():
    graph = clika.load(COUNTED)
    assert_close(graph.run(rows(0, 0)), [noise(16), noise(0, 16)])
    assert not interpreted(graph, rows(3, 3))


CHOICE = """g (bool c, float[?, ?] x, float[?, ?] other, int64[3] shape) => (float[?, ?] y) {
    y = If(c) <then_branch = t () => (float[?, ?] p) { %s }, else_branch = e () => (float[?, ?] q) { q = Neg(x) }>
}"""


@pytest.mark.parametrize("limit", [None, 1 << 20])
@pytest.mark.parametrize(
    "branch",
    [
        "p = Add(x, other)",
        "p = MatMul(x, other)",
        "p = Reshape(other, rows)",
        "large = Expand(x, shape)  soft = Softmax<axis=0>(large)  p = ReduceMax<keepdims=0>(soft, zero)",
    ],
)
def test_a_branch_that_is_not_taken_may_be_invalid(branch, limit):
    source = model(CHOICE % branch, rows=[3, 3], zero=[0])
    fitting = {"c": np.array(True), "x": noise(3, 3), "other": noise(3, 3), "shape": np.array([2, 3, 3])}
    graph = assert_native(source, fitting, memory_limit=limit)
    for size in (-5, 1 << 17, 1 << 45):
        feeds = fitting | {"c": np.array(False), "other": noise(2, 5), "shape": np.array([size, 3, 3])}
        assert_close(graph.run(feeds), [-fitting["x"]])
    with pytest.raises(clika.ClikaError):
        graph.run(feeds | {"c": np.array(True)})


def test_branches_may_give_different_shapes():
    source = model(CHOICE % "p = Abs(other)")
    feeds = {"c": np.array(True), "x": noise(3, 3), "other": noise(3, 3), "shape": np.zeros(3, int)}
    graph = assert_native(source, feeds)
    assert_close(graph.run(feeds | {"other": noise(2, 5)}), [abs(noise(2, 5))])


def test_a_product_after_a_branch_runs_whichever_is_taken():
    text = """g (bool c, float[4, 8] x) => (float[4, 8] y, float[4, 8] z) {
        y = If(c) <then_branch = t () => (p) { p = Neg(x) }, else_branch = e () => (q) { q = MatMul(x, w) }>
        z = MatMul(x, v)
    }"""
    for taken in (True, False):
        assert_native(model(text, w=noise(8, 8), v=-noise(8, 8)), {"c": np.array(taken), "x": noise(4, 8)})


@pytest.mark.parametrize("goes_on", ["Identity(c)", "Less(i, two)"])
@pytest.mark.parametrize("trips", [0, 5])
def test_a_loop_that_only_appends_stacks_its_rows(goes_on, trips):
    text = f"""g (int64 n, float[T] x, seq(float[]) first) => (seq(float[]) all, seq(float[]) same) {{
        all = Loop(n, "", first) <body = b (int64 i, bool c, seq(float[]) s) => (bool d, seq(float[]) u) {{
            d = {goes_on}  one = Gather(x, i)  t = SequenceInsert(s, one)  other = Neg(x)  u = SequenceInsert(t, other)
        }}>
        same = Identity(first)
    }}"""
    assert_native(model(text, two=2), {"n": np.array(trips), "x": noise(5), "first": [noise(2, 2)]})


@pytest.mark.parametrize(("slope", "first", "step"), [(1, 0, 1), (3, 1, 2), (-2, 9, 1)])
def test_a_slice_may_move_with_the_counter(slope, first, step):
    text = """g (int64 n, float[T, 4] x) => (float[2] y) {
        y = Loop(n, "", start) <body = b (int64 i, bool c, float[2] s) => (bool d, float[2] t) {
            d = Identity(c)  moved = Mul(i, slope)  at = Unsqueeze(moved, zero)  low = Add(at, first)
            high = Add(low, three)  starts = Concat<axis=0>(one, low)  ends = Concat<axis=0>(three, high)
            window = Slice(x, starts, ends, axes, steps)  sum = ReduceSum<keepdims=0>(window, zero)  t = Sub(sum, s)
        }>
    }"""
    vectors = {"zero": [0], "one": [1], "three": [3], "axes": [-1, 0], "steps": [1, step], "start": noise(2)}
    source = model(text, slope=slope, first=first, **vectors)
    graph = assert_native(source, {"n": np.array(4), "x": noise(13, 4)})
    for trips, length in [(4, 5), (14, 13), (0, 1)]:  # Windows that leave the data are cut short.
        feeds = {"n": np.array(trips), "x": noise(length, 4)}
        assert_close(graph.run(feeds), run_elsewhere(source, feeds))


def test_a_compiler_gets_regions_only_if_it_asks():
    offered = []

    def declines(node, device):
        offered.append(node.op_type)
        return "it only looks"

    with registered(Plugin("cpu", compilers=[PartitionCompiler("curious", declines, None, 20)])):
        assert_native(COUNTED, rows(3, 3))
    assert "Tanh" in offered and "Loop" not in offered


def test_a_plugin_keeps_the_nodes_that_it_wins():
    def loop(count, condition, state, *, body):
        trips = [None] * int(count)
        for i in range(count):
            _, state, trips[i] = body(np.array(i), np.array(True), state)
        return state, np.stack(trips)

    for kernel in (Kernel("Loop", loop, priority=20, family="own"), Kernel("Tanh", np.tanh, priority=20, family="own")):
        with registered(Plugin("cpu", kernels=[kernel])):
            graph = clika.load(COUNTED)
            assert_close(graph.run(rows(3, 3)), run_elsewhere(COUNTED, rows(3, 3)))
            assert f"own:{kernel.op_type}" in {step.kernel for step in profile(graph, rows(3, 3))}
