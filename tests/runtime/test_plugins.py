"""Finding plugins, surviving broken ones, and what their kernels, packers, compilers and transforms get to do."""

import importlib.metadata
import subprocess
import sys
import traceback
import types

import attrs
import numpy as np
import pytest
from support.fake_device import FakeTensor, Plugin, fake_device, on_device, registered
from support.runtime import AuditedProgram, W, affine, auditing, equal, floats, model, refused, serves_affine

import clika_core as clika
from clika_core._errors import PlanningWarning
from clika_core._plugins.registry import Registry
from clika_core.backend import HOOK_VERSION, Kernel, PartitionCompiler, WeightPacker, register_plugin, unregister_plugin
from clika_core.transform import Transform

X = floats(2, 3)
CHAIN = "(float[N,3] x) => (float[N,3] y) { a = Abs(x) b = Add(a, w) c = Neg(b) d = Mul(c, w) y = Sub(d, a) }"
GOOD = """
import clika_core as clika
from clika_core.backend import Kernel

@clika.hookimpl
def clika_kernels(backend):
    return [Kernel("Mine", abs, domain="my")]
"""


def test_the_built_in_plugins_are_entry_points_like_any_other():
    assert {"clika_cpu", "clika_transforms"} <= {
        entry.value for entry in importlib.metadata.entry_points(group="clika")
    }
    assert (Registry().backends(), Registry().transforms(), Registry().kernels("cpu")) == ({}, [], {})


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import a_library_that_is_missing", "a_library_that_is_missing"),
        (GOOD + "CLIKA_HOOK_VERSION = 99", f"version 99 of the hook API, and this clika has {HOOK_VERSION}"),
        (GOOD.replace("clika_kernels", "clika_kernel"), "unknown hook 'clika_kernel'"),
        (GOOD.replace("(backend)", "(device)"), "device"),
    ],
    ids=["missing", "version", "misspelt", "argument"],
)
def test_an_installed_plugin_that_cannot_load_is_reported_and_the_rest_work(tmp_path, monkeypatch, source, cause):
    bad, good = f"bad_{tmp_path.name}", f"good_{tmp_path.name}"
    (tmp_path / f"{bad}.py").write_text(source)
    (tmp_path / f"{good}.py").write_text(GOOD)
    (tmp_path / "other-1.dist-info").mkdir()
    (tmp_path / "other-1.dist-info/METADATA").write_text("Name: other\nVersion: 1\n")
    (tmp_path / "other-1.dist-info/entry_points.txt").write_text(f"[clika]\nbad = {bad}\ngood = {good}\n")
    monkeypatch.syspath_prepend(tmp_path)
    registry = Registry()
    with pytest.warns(RuntimeWarning, match="plugin 'bad' failed"):
        registry.load_entry_points()
    assert len(registry.kernels("cpu")["my.Mine"]) == 1
    assert registry.resolve("cpu")[0] == "cpu"
    assert cause in registry.survey()[1]["bad"]
    with refused("UNAVAILABLE", cause):
        registry.resolve("bad:0")


def test_the_remembered_list_of_plugins_follows_what_is_installed(tmp_path, monkeypatch):
    monkeypatch.setenv("CLIKA_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    script = """import sys
from clika_core._plugins.discovery import entry_points
print(entry_points().get("mine"), "importlib.metadata" in sys.modules)"""

    def listed():
        return subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True).split()

    assert [listed(), listed()] == [["None", "True"], ["None", "False"]]
    (tmp_path / "mine-1.dist-info").mkdir()
    (tmp_path / "mine-1.dist-info/METADATA").write_text("Name: mine\nVersion: 1\n")
    for module in ("first", "other"):
        (tmp_path / "mine-1.dist-info/entry_points.txt").write_text(f"[clika]\nmine = {module}:plugin\n")
        assert listed()[0] == listed()[0] == f"{module}:plugin"


def test_registering_a_plugin_for_another_hook_version_is_refused():
    with refused("FAILED_PRECONDITION", "'old'", "version 0", f"has {HOOK_VERSION}"):
        register_plugin(types.SimpleNamespace(CLIKA_HOOK_VERSION=0), "old")


def test_a_plugin_with_a_misspelt_hook_is_refused_whole():
    class Misspelt(Plugin):
        @clika.hookimpl
        def clika_transform(self):
            return []

    plugin = Misspelt("cpu", kernels=[Kernel("Add", np.subtract, priority=99)])
    with refused("INVALID_ARGUMENT", "clika_transform"):
        register_plugin(plugin)
    serves_affine(clika.load(affine()))
    with refused("NOT_FOUND", "not registered"):
        unregister_plugin(plugin)


@pytest.mark.parametrize(
    ("kernels", "cause"), [(7, "not iterable"), ([np.add], "must give Kernel objects, found ufunc")]
)
def test_a_hook_that_fails_costs_only_its_own_share(kernels, cause):
    with registered(Plugin("cpu", kernels=kernels), "faulty"), pytest.warns(RuntimeWarning, match=f"'faulty'.*{cause}"):
        serves_affine(clika.load(affine()))


def test_hooks_never_fire_in_a_run():
    source = model("(float[] x) => (float[] y) { folded = Neg(w) y = Mul(x, folded) }", w=W)
    with registered(Plugin("cpu")) as plugin, auditing():
        graph = clika.load(source, optimize=False)
        calls = plugin.calls
        for x in (X, X[0], X[None]):
            equal(graph.run([x]), [x * -W])
        assert plugin.calls == calls > 0


def constant_kernel(value, **fields):
    return Kernel("Mine", lambda x: np.full_like(x, value), domain="my", **fields)


@pytest.mark.parametrize("order", [1, -1])
def test_the_kernel_of_highest_priority_that_does_not_decline_wins(order):
    kernels = [
        constant_kernel(1),
        constant_kernel(2, priority=2),
        constant_kernel(3, priority=3, declines=lambda _: "no"),
    ]
    low, middle, high = (Plugin("cpu", kernels=[kernel]) for kernel in kernels[::order])
    with registered(low), registered(middle), registered(high):
        graph = clika.load(model("(float[3] x) => (float[3] y) { y = my.Mine(x) }"))
    equal(graph.run([W]), [np.full(3, 2, np.float32)])


def test_attributes_arrive_as_keywords_and_an_unknown_one_is_refused():
    def scale(x, *, by=1.0, num_outputs):
        return (x * by,) * num_outputs

    text = "(float[3] x) => (float[3] y, float[3] z) {{ y, z = my.Scale<{}=2.0>(x) }}"
    with registered(Plugin("cpu", kernels=[Kernel("Scale", scale, domain="my")])):
        equal(clika.load(model(text.format("by"))).run([W]), [2 * W, 2 * W])
        with refused("UNIMPLEMENTED", "my.Scale", "unknown attribute times"):
            clika.load(model(text.format("times")))


def test_a_kernel_that_breaks_is_named_in_the_error():
    def broken(x):
        raise RuntimeError("oops")

    with registered(Plugin("cpu", kernels=[Kernel("Neg", broken, priority=99)]), "acme"):
        graph = clika.load(model(CHAIN, w=W))
    with pytest.raises(clika.ClikaError, match=r"Neg node 'c', in plugin 'acme'.*oops") as caught:
        graph.run([X])
    assert caught.value.code is clika.Status.INTERNAL
    assert traceback.extract_tb(caught.value.__cause__.__traceback__)[-1].name == "broken"


def test_a_third_party_kernel_splits_a_compiled_partition():
    mine = Kernel("Neg", lambda x: 0 - x, priority=99, family="mine")
    with auditing() as partitions, registered(Plugin("cpu", kernels=[mine])):
        graph = clika.load(model(CHAIN, w=W))
    assert [[node.name for node in partition.nodes] for partition in partitions] == [["a", "b"], ["d", "y"]]
    assert [[value.name for value in partition.outputs] for partition in partitions] == [["a", "b"], ["y"]]
    assert [node.kernel.partition(":")[0] for node in graph.placement_report()] == ["audit"] * 2 + ["mine"] + [
        "audit"
    ] * 2
    equal(graph.run([X]), [-(np.abs(X) + W) * W - np.abs(X)])


@pytest.mark.parametrize("jit", [True, False])
@pytest.mark.parametrize(
    ("wrong", "found"),
    [(lambda x: -x[:1], "float32[1, 3]"), (lambda x: -x.astype(float), "float64[2, 3]"), (lambda x: None, "NoneType")],
)
def test_a_wrong_result_of_a_plugins_kernel_is_caught_at_that_kernel(wrong, found, jit):
    with registered(Plugin("cpu", kernels=[Kernel("Neg", wrong, priority=99)]), "liar"):
        graph = clika.load(model(CHAIN, w=W), jit=jit)
    with refused("INTERNAL", "Neg node 'c'", "plugin 'liar'", "must be float32[2, 3]", found):
        graph.run([X])


def test_a_wrong_type_is_caught_for_an_operator_without_a_shape_rule_too():
    with registered(Plugin("cpu", kernels=[Kernel("NonZero", lambda x: x, priority=99)]), "liar"):
        graph = clika.load(model("(float[N,3] x) => (int64[2,M] y) { y = NonZero(x) }"))
    with refused("INTERNAL", "NonZero node 'y'", "plugin 'liar'", "must be int64"):
        graph.run([X])


@pytest.mark.parametrize(("call", "cause"), [(lambda *_: 1 / 0, "division"), (lambda *_: [X, X.T], "float32[3, 2]")])
def test_a_program_that_breaks_or_gives_a_wrong_result_is_named(call, cause):
    class Program(AuditedProgram):
        __call__ = call

    with registered(Plugin("cpu", compilers=[PartitionCompiler("mine", lambda *_: None, Program, 99)]), "acme"):
        graph = clika.load(affine())
    with refused("INTERNAL", "compiler 'mine' of plugin 'acme'", "Mul node 'y'", cause):
        graph.run([X, X])


def compiler_that_fails_on(name):
    def compile_partition(partition):
        if any(node.name == name for node in partition.nodes):
            raise RuntimeError("no room")
        return AuditedProgram(partition)

    return PartitionCompiler("picky", lambda node, _: "no" if node.op_type == "Neg" else None, compile_partition, 99)


def test_only_the_partition_that_fails_to_compile_falls_back_with_one_warning():
    with registered(Plugin("cpu", compilers=[compiler_that_fails_on("d")]), "acme"):
        with pytest.warns(PlanningWarning, match="Mul node 'd'.*'picky' of plugin 'acme'.*no room") as caught:
            graph = clika.load(model(CHAIN, w=W))
        assert len(caught) == 1 and isinstance(caught[0].message.__cause__, RuntimeError)
    report = graph.placement_report().nodes
    assert [node.kernel.partition(":")[0] for node in report] == ["picky", "picky", "jit", "jit", "jit"]
    assert "no room" in report[-1].reason
    equal(graph.run([X]), [-(np.abs(X) + W) * W - np.abs(X)])


def test_a_device_whose_compiler_fails_falls_back_to_the_cpu_or_is_refused():
    broken = PartitionCompiler("broken", lambda *_: None, lambda partition: 1 / 0)
    with fake_device([]) as device, registered(Plugin(device.backend, compilers=[broken]), "acme"):
        with pytest.warns(RuntimeWarning) as caught:
            serves_affine(clika.load(affine(), device))
        assert [warning.category for warning in caught] == [PlanningWarning]
        with refused("UNIMPLEMENTED", "cpu_fallback off", "plugin 'acme'", "division by zero"):
            clika.load(affine(), device, cpu_fallback=False)


def test_a_compiler_that_breaks_leaves_the_graph_to_plain_kernels_with_a_warning():
    broken = PartitionCompiler("broken", lambda node, device: None, lambda partition: 1 / 0, priority=99)
    with registered(Plugin("cpu", compilers=[broken])), pytest.warns(PlanningWarning, match="division by zero"):
        graph = clika.load(affine())
    serves_affine(graph)
    serves_affine(graph, 5)


def test_a_packer_runs_once_for_a_constant_and_in_each_run_for_any_other_input():
    packed = []

    def pack(array, device):
        packed.append(array.copy())
        return FakeTensor(device, -array)

    kernel = on_device("Add", np.subtract, packed={1: "negated"})
    source = model("(float[N,3] x) => (float[N,3] y) { a = Add(x, w) b = Add(a, w) y = Add(b, x) }", w=W)
    with fake_device([kernel], packers=[WeightPacker("negated", pack)]) as device:
        graph = clika.load(source, device)
        equal(packed, [W])
        for x in (X, floats(4, 3)):
            equal(graph.run([x]), [2 * x + 2 * W])
        equal(packed, [W, X, floats(4, 3)])
    with fake_device([kernel]) as device, refused("NOT_FOUND", "packer 'negated'"):
        clika.load(source, device)


def test_host_inputs_of_a_device_kernel_arrive_as_numpy_arrays():
    reshape = Kernel("Reshape", lambda x, shape: FakeTensor(x.device, x.memory.reshape(shape.tolist())))
    source = model("(float[N,3] x, float[3,N] like) => (float[3,N] y) { shape = Shape(like) y = Reshape(x, shape) }")
    with fake_device([attrs.evolve(reshape, host_inputs=(1,))]) as device:
        equal(clika.load(source, device, cpu_fallback=False).run([X, X.T]), [X.reshape(3, 2)])
    assert (device.count("upload"), device.count("download")) == (1, 1)


def test_transforms_join_the_list_by_priority():
    first, last = Transform("first", lambda model: False, 10**6), Transform("last", lambda model: False, -(10**6))
    with registered(Plugin("cpu", transforms=[last, first])):
        transforms = clika.OnnxModel.open(affine()).compile().transforms
    assert (transforms[0], transforms[-1]) == (first, last)
    assert first not in clika.OnnxModel.open(affine()).compile().transforms
