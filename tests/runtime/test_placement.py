"""Devices, streams, moves, and falling back to the CPU."""

import warnings

import numpy as np
import pytest
from support.fake_device import ARITHMETIC, FakeDevice, FakeTensor, Plugin, fake_device, on_device, registered
from support.runtime import W, affine, equal, floats, model, refused, serves_affine

import clika_core as clika
from clika_core._plugins.registry import installed
from clika_core.conformance import Settings
from clika_core.conformance._suites import collect
from clika_cpu.device import CpuDevice

X = floats(2, 3)
# The fake device lacks Abs and Floor. In graph order the two sides would take five turns.
MIXED = """(float[N,3] x) => (float[N,3] y) {
    a = Neg(x)  p = Abs(a)  b = Mul(x, w)  q = Floor(b)  y = Add(p, q)
}"""
BRANCHES = """(float[3] x, bool c) => (float[3] y) {{
    s = {0}(x)
    y = If(c) <
        then_branch = t () => (float[3] a) {{ a = {1}(s) }},
        else_branch = e () => (float[3] b) {{
            b = If(c) <then_branch = u () => (float[3] m) {{ m = Neg(s) }},
                       else_branch = v () => (float[3] n) {{ n = {2}(s) }}>
        }}>
}}"""


@pytest.fixture
def device():
    with fake_device() as device:
        yield device


def test_each_usable_device_is_listed_under_a_name_that_leads_back_to_it(device):
    listed = clika.devices()
    assert {"cpu", "fake:0", "fake:1"} <= set(map(str, listed))
    graph = clika.OnnxModel.open(affine()).compile()
    for usable in listed:
        assert isinstance(usable, clika.Placement)
        assert graph.to(str(usable)).device is usable
    assert graph.to("fake").device is device
    assert graph.to("cpu:0").device == "cpu"


@pytest.mark.parametrize(("priority", "is_taken"), [(1000, True), (-1, False)])
def test_auto_takes_the_usable_device_of_highest_priority(device, priority, is_taken):
    device.auto_priority = priority
    assert (clika.load(affine(), "auto").device is device) == is_taken


def no_driver():
    raise clika.ClikaError(clika.Status.UNAVAILABLE, "no driver; install it with `get driver`")


@pytest.mark.parametrize(
    ("where", "status", "fragments"),
    [
        ("nothing", "NOT_FOUND", ["'nothing'", "cpu", "fake"]),
        ("fake:2", "NOT_FOUND", ["'fake:2'", "fake:0, fake:1"]),
        ("fake:first", "INVALID_ARGUMENT", ["'fake:first'"]),
        (0, "INVALID_ARGUMENT", ["found 0"]),
        ("driverless", "UNAVAILABLE", ["no driver", "get driver"]),
        ("deviceless:0", "UNAVAILABLE", ["no device"]),
        ("buggy", "UNAVAILABLE", ["division by zero"]),
    ],
)
def test_a_named_device_that_cannot_be_used_is_an_error_and_moves_nothing(device, where, status, fragments):
    with (
        registered(Plugin("driverless", devices=no_driver)),
        registered(Plugin("deviceless", devices=list)),
        registered(Plugin("buggy", devices=lambda: 1 / 0)),
    ):
        assert not {"driverless", "deviceless", "buggy"} & {usable.backend for usable in clika.devices()}
        with refused(status, *fragments):
            clika.load(affine(), where)
        graph = clika.load(affine(), device)
        with refused(status, *fragments):
            graph.to(where)
    assert graph.device is device
    serves_affine(graph)


def test_host_inputs_give_numpy_outputs(device):
    serves_affine(clika.load(affine(), device))
    assert [device.count(action) for action in ("Mul", "Add", "download")] == [1, 1, 2]


def test_one_input_on_the_device_keeps_the_outputs_there_with_no_copy_through_the_host(device):
    graph, x = clika.load(affine(), device), device.upload(X)
    device.log.clear()
    outputs = graph.run([x, X])
    assert (device.count("upload"), device.count("download")) == (1, 0)
    assert [type(output) for output in outputs] == [FakeTensor, FakeTensor]
    equal([output.memory for output in outputs], [X * W, X * W + X])


def test_a_tensor_on_another_device_is_refused(device):
    with refused("INVALID_ARGUMENT", "'x'", "FakeTensor"):
        clika.load(affine(), device).run([FakeDevice(1).upload(X), X])


def test_to_only_records_the_place_before_finalizing(device):
    graph = clika.OnnxModel.open(affine()).compile()
    assert graph.to(device) is graph
    assert (graph.device, graph.is_finalized, device.log) == (device, False, [])


def test_to_moves_a_finalized_graph(device):
    graph = clika.load(affine())
    for place in ("fake:0", "fake:1", "cpu"):
        assert graph.to(place) is graph
        assert {graph.device, *(node.device for node in graph.placement_report())} == {place}
        serves_affine(graph)
    assert device.count("Mul") == 1
    assert not device.live


def test_a_move_that_runs_out_of_memory_leaves_the_graph_serving_where_it_was(device):
    graph, device.is_full = clika.load(affine()), True
    with refused("RESOURCE_EXHAUSTED", "fake:0", "full"):
        graph.to(device)
    assert graph.device == "cpu"
    serves_affine(graph)


def test_a_move_to_a_device_that_lacks_operators_does_too(device):
    graph = clika.load(model(MIXED, w=W), cpu_fallback=False)
    with refused("UNIMPLEMENTED", "fake:0", "cpu_fallback", "Abs", "Floor"):
        graph.to(device)
    equal(graph.run([X]), [np.abs(X) + X * W])


@pytest.mark.parametrize(("error", "status"), [(MemoryError, "RESOURCE_EXHAUSTED"), (OSError, "INTERNAL")])
def test_a_device_that_fails_in_a_run_gives_a_clika_error_and_serves_on(device, monkeypatch, error, status):
    def fail(tensor):
        raise error("lost")

    graph = clika.load(affine(), device)
    with monkeypatch.context() as patch, refused(status, "fake:0", "lost"):
        patch.setattr(device, "download", fail)
        graph.run([X, X])
    serves_affine(graph)


def test_a_graph_can_leave_a_device_that_was_lost(device):
    moved, closed = clika.load(affine(), device), clika.load(affine(), device)
    device.synchronize = device.download = device.upload = None
    serves_affine(moved.to("cpu"))
    closed.close()
    assert closed.is_empty


@pytest.mark.parametrize("finalized", [False, True])
def test_after_to_a_stream_every_run_computes_on_it(device, finalized):
    graph, stream = clika.OnnxModel.open(affine()).compile().to(device), device.stream()
    (graph.finalize() if finalized else graph).to(stream).finalize()
    assert isinstance(stream, clika.Stream) and graph.device is device
    assert device.count("upload") == 1
    device.log.clear()
    serves_affine(graph)
    graph.run([X, X], [np.empty_like(X), np.empty_like(X)])
    assert {active for _, active in device.log} == {stream}
    graph.to(device)
    assert device.log[-1] == ("synchronize", stream)
    serves_affine(graph)
    assert device.log[-1] == ("download", None)


def test_a_stream_of_the_device_library_is_wrapped(device):
    graph = clika.load(affine(), ("queue", 1))
    serves_affine(graph)
    assert graph.device == "fake:1"
    assert {active.native for _, active in graph.device.log} == {("queue", 1)}


def test_what_the_device_lacks_runs_on_the_cpu_with_one_warning_in_few_partitions(device):
    with warnings.catch_warnings(record=True, action="always") as caught:
        graph = clika.load(model(MIXED, w=W), device)
        for rows in (2, 5):
            x = floats(rows, 3)
            equal(graph.run([x]), [np.abs(x) + x * W])
    assert [str(warning.message) for warning in caught] == ["fake:0 lacks Abs, Floor: these run on the CPU"]
    report = graph.placement_report()
    assert report.partitions == 3
    assert [(node.name, node.device, node.reason) for node in report] == [
        ("a", "fake:0", ""),
        ("p", "cpu", "no kernel"),
        ("b", "fake:0", ""),
        ("q", "cpu", "no kernel"),
        ("y", "fake:0", ""),
    ]
    assert report.nodes[0].kernel == "kernel:Neg"
    moves = {(move.value, move.destination) for move in report.transfers}
    assert moves == {("a", "cpu"), ("b", "cpu"), ("p", "fake:0"), ("q", "fake:0")}
    assert "transfer a: fake:0 -> cpu" in str(report)


def test_the_report_gives_the_reason_for_which_a_kernel_declined():
    picky = on_device("Mul", np.multiply, declines=lambda node: f"{node.inputs[0].dtype} is too wide")
    with fake_device([picky, ARITHMETIC[0]]) as device, pytest.warns(RuntimeWarning, match="lacks Mul"):
        assert clika.load(affine(), device).placement_report().nodes[0].reason == "float32 is too wide"


def test_subgraphs_use_the_device_and_their_fallbacks_are_in_the_warning(device):
    with pytest.warns(RuntimeWarning, match="lacks Abs, If:"):
        graph = clika.load(model(BRANCHES.format("Neg", "Neg", "Abs")), device, optimize=False)
    equal(graph.run([W, True]), [W])
    assert device.count("Neg") == 2
    equal(graph.run([W, False]), [W])


@pytest.mark.parametrize("jit", [True, False])
def test_all_unsupported_operators_are_in_one_error_before_any_run(jit):
    with refused("UNIMPLEMENTED", "my.Outer", "my.Inner", "my.Innermost", "'s'"):
        clika.load(model(BRANCHES.format("my.Outer", "my.Inner", "my.Innermost")), jit=jit)


def test_with_fallback_off_so_are_those_that_only_the_device_lacks(device):
    with refused("UNIMPLEMENTED", "Abs", "Floor", "Ceil", "If"):
        clika.load(model(BRANCHES.format("Abs", "Floor", "Ceil")), device, cpu_fallback=False)


RELU = "(float[N,3] x) => (float[N,3] y) { y = Relu(x) }"
SOFTMAX = "(float[N,3] x) => (float[N,3] y) { y = Softmax(x) }"


def test_an_operator_without_a_kernel_runs_as_its_function_body():
    with fake_device([on_device("Max", np.maximum)]) as device:
        graph = clika.load(model(RELU), device, cpu_fallback=False)
        equal(graph.run([X]), [np.maximum(X, 0)])
    assert device.count("Max") == 1
    assert [(node.op_type, node.device) for node in graph.placement_report()] == [("Relu", "fake:0")]


class Primitive(CpuDevice):
    def __init__(self):
        clika.Device.__init__(self, "primitive")


def primitive_device(*lacking):
    """It has all the CPU's kernels but those."""
    kernels = [k for found in installed().kernels("cpu").values() for k in found if k.op_type not in lacking]
    return registered(Plugin("primitive", devices=lambda: [Primitive()], kernels=kernels))


@pytest.mark.parametrize("name", ["attention_4d_gqa", "flexattention", "sce_mean", "clip", "gelu_tanh_1"])
def test_the_function_bodies_pass_onnx_cases(name):
    case = collect(["node"], [], [f"node/{name}"])[0]
    with primitive_device(case.operator.rpartition(".")[2]):
        case.check(Settings(device="primitive", optimize=False))


def test_a_body_that_loses_accuracy_is_not_used():
    (case,) = collect(["field"], [], ["layernorm_with_large_mean"])
    with primitive_device("LayerNormalization"), pytest.warns(RuntimeWarning, match="lacks LayerNormalization"):
        case.check(Settings(device="primitive", cpu_fallback=True))


def test_it_stays_whole_if_the_device_lacks_part_of_the_body():
    with fake_device([on_device("Sub", np.subtract), on_device("Div", np.divide)]) as device:
        with refused("UNIMPLEMENTED", ": Softmax (no kernel, at node 'y')"):
            clika.load(model(SOFTMAX), device, cpu_fallback=False)
        with pytest.warns(RuntimeWarning, match="lacks Softmax:"):
            assert clika.load(model(SOFTMAX), device).placement_report().partitions == 1
