"""ModelGraph from compiling to closing, and CompileOptions."""

import gc
import pickle
import types
import weakref

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from support.fake_device import fake_device
from support.runtime import W, affine, auditing, equal, floats, model, refused, serves_affine

import clika_core as clika
from clika_core._runtime.threads import available_cpus
from clika_core.backend import PartitionCompiler

X = floats(2, 3)
REDUNDANT = "(float[N,3] x) => (float[N,3] y) { a = Identity(x) unused = Abs(x) y = Neg(a) }"
DEFAULTED = "(float[3] x, float[3] w) => (float[3] y) { twice = Add(w, w) y = Mul(x, twice) }"


def compiled(source=None, **options):
    return clika.OnnxModel.open(source or affine()).compile(clika.CompileOptions(**options))


def operators(graph):
    return [node.op_type for node in graph.model.graph]


def test_a_source_is_a_path_bytes_or_a_proto_that_stays_as_it_is(tmp_path):
    proto = affine()
    onnx.save(proto, tmp_path / "m.onnx")
    for source in (tmp_path / "m.onnx", str(tmp_path / "m.onnx"), proto.SerializeToString(), proto):
        with clika.load(source) as graph:
            assert graph.is_finalized and graph.device == "cpu"
            serves_affine(graph)
    assert proto == affine()


def test_names_and_specs_are_lists_in_declaration_order():
    graph = compiled(model("(int64[B,?] q, float[2] a) => (float[2] z, int64[B,?] c) { c = Neg(q) z = Neg(a) }"))
    for _ in ("before finalizing", "after"):
        graph.input_names.clear()
        assert (graph.input_names, graph.output_names) == (["q", "a"], ["z", "c"])
        assert graph.inputs() == [clika.TensorSpec("q", np.int64, (-1, -1)), clika.TensorSpec("a", np.float32, (2,))]
        assert graph.outputs() == [clika.TensorSpec("z", np.float32, (2,)), clika.TensorSpec("c", np.int64, (-1, -1))]
        graph.finalize()
    spec = graph.inputs()[0]
    assert isinstance(spec.dtype, np.dtype)
    assert spec.dims == (clika.TensorSpec.DYNAMIC_DIM,) * 2
    assert spec.dim_names == ("B", None)


def test_an_input_with_an_initializer_is_unlisted_and_can_be_fed_by_name():
    graph = clika.load(model(DEFAULTED, w=W))
    assert graph.input_names == ["x"]
    equal(graph.run({"x": X[0], "w": X[1]}), [X[0] * 2 * X[1]])
    equal(graph.run([X[0]]), [X[0] * 2 * W])
    equal(graph.run({"x": X[0], "w": -W}), [X[0] * -2 * W])


def test_below_ir_version_4_it_is_a_constant():
    graph = clika.load(model(DEFAULTED, opset=8, ir_version=3, w=W))
    assert operators(graph) == ["Mul"]
    equal(graph.run([X[0]]), [X[0] * 2 * W])
    with refused("INVALID_ARGUMENT", "no input 'w'"):
        graph.run({"x": X[0], "w": W})


@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize("method", ["finalize", "finalize_graph"])
def test_finalizing_opens_the_graph_for_runs_and_closes_it_for_optimizing(method, optimize):
    graph = compiled()
    if optimize:
        graph.optimize()
    assert not graph.is_finalized
    for use in (lambda: graph.run([X, X]), lambda: graph.executor, graph.placement_report):
        with refused("FAILED_PRECONDITION", "finalize"):
            use()
    getattr(graph, method)()
    assert graph.is_finalized
    serves_affine(graph)
    with refused("FAILED_PRECONDITION", "finalized"):
        graph.optimize()


def test_a_second_finalize_changes_nothing():
    with fake_device() as device:
        graph = compiled().to(device).finalize()
        assert device.count("upload") == 1
        graph.finalize()
        assert device.count("upload") == 1


def test_a_failed_finalize_can_be_tried_again():
    with fake_device() as device:
        graph, device.is_full = compiled().to(device), True
        with refused("RESOURCE_EXHAUSTED", "fake:0"):
            graph.finalize()
        assert not graph.is_finalized
        serves_affine(graph.to("cpu").finalize())


@pytest.mark.parametrize("how", ["close", "take"])
@pytest.mark.parametrize(
    "use",
    [
        *(f"g.{name}" for name in ("device", "input_names", "output_names", "transforms", "executor")),
        *(f"g.{name}()" for name in ("inputs", "outputs", "optimize", "finalize", "placement_report", "take")),
        *("g.to('cpu')", "g.run([X, X])", "g.__enter__()", "pickle.dumps(g)", "executor.input_size"),
    ],
)
def test_an_empty_graph_refuses_every_use(how, use):
    graph = clika.load(affine(), jit=False)
    executor = graph.executor
    assert not graph.is_empty
    getattr(graph, how)()
    assert graph.is_empty and not graph.is_finalized
    with refused("FAILED_PRECONDITION", "empty"):
        eval(use, {"g": graph, "executor": executor, "X": X, "pickle": pickle})


@pytest.mark.parametrize("finalized", [False, True])
def test_take_hands_the_graph_over_as_it_is(finalized):
    graph = compiled().finalize() if finalized else compiled()
    heir = graph.take()
    graph.close()
    assert heir.is_finalized == finalized
    serves_affine(heir.finalize())


def test_close_is_repeatable_and_ends_a_with_block():
    with pytest.raises(KeyError), clika.load(affine()) as graph:
        raise KeyError
    assert graph.is_empty
    graph.close()


@pytest.fixture
def no_cycle_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.filterwarnings("ignore:fake.0 lacks")
def test_close_releases_device_memory_at_once(no_cycle_collector):
    text = """(float[3] x, bool c) => (float[3] y) { s = Mul(x, w)
        y = If(c) <then_branch = t () => (float[3] a) { a = Add(s, w) },
                   else_branch = e () => (float[3] b) { b = Neg(s) }>
    }"""
    with fake_device() as device:
        graph = clika.load(model(text, w=W), device)
        graph.run([W, True], options=clika.ExecutionOptions(dump_minmax=True))
        graph.run([W, True])
        assert device.live
        graph.close()
        assert not device.live


@pytest.mark.parametrize("leave", [lambda graph: graph.close(), lambda graph: graph.to("cpu")])
def test_packed_weights_go_even_if_a_compiler_holds_on_to_their_store(no_cycle_collector, leave):
    kept = []

    def compile_partition(partition):
        kept.append(partition.weights)
        partition.weights.resident(W)
        return types.SimpleNamespace(steps=list)

    with fake_device([], compilers=[PartitionCompiler("leaky", lambda *_: None, compile_partition)]) as device:
        graph = clika.load(affine(), device).to(device.stream())
        assert device.live
        leave(graph)
        assert not device.live


@pytest.mark.parametrize("optimize", [False, True])
def test_close_releases_the_weights_on_the_host_at_once(no_cycle_collector, optimize):
    source = model("(float[N,3] x) => (float[N,3] y) { a = Identity(x) y = Mul(a, w) }", w=W)
    graph = compiled(source, jit=False)
    weight = weakref.ref(graph.model.graph.initializers["w"].const_value.numpy())
    if optimize:
        graph.optimize()
    gc.collect()
    graph.finalize().run([X])
    assert weight() is not None
    graph.close()
    assert weight() is None


def test_closing_a_graph_leaves_its_model_and_its_siblings_whole():
    source = clika.OnnxModel.open(affine())
    first, second = source.compile(), source.compile()
    first.finalize().close()
    serves_affine(second.finalize())
    serves_affine(source.compile().finalize())


def negation_to_abs(model: ir.Model) -> bool:
    negations = [node for node in model.graph if node.op_type == "Neg"]
    for node in negations:
        node.op_type = "Abs"
    return bool(negations)


def test_each_graph_has_its_own_editable_list_of_transforms():
    graph, other = compiled(model(REDUNDANT)), compiled()
    assert graph.transforms == other.transforms != []
    graph.transforms.clear()
    graph.transforms.append(negation_to_abs)
    assert other.transforms == compiled().transforms != graph.transforms
    report = graph.optimize()
    assert (report.iterations, report.converged, report.changes) == (2, True, {"negation_to_abs": 1})
    equal(graph.finalize().run([X]), [np.abs(X)])


def test_optimize_stops_at_max_iterations():
    graph = compiled()
    graph.transforms = [lambda model: True]
    report = graph.optimize(clika.OptimizeOptions(max_iterations=3))
    assert (report.iterations, report.converged) == (3, False)


def test_a_transform_that_fails_is_undone_and_the_others_go_on():
    def raises(model):
        negation_to_abs(model)
        raise KeyError("half way")

    def invalidates(model):
        model.graph[-1].replace_input_with(0, ir.Value(name="from_nowhere"))
        return True

    graph = compiled(model(REDUNDANT))
    graph.transforms[:0] = [raises, invalidates]
    report = graph.optimize()
    assert report.failures.keys() == {"raises", "invalidates"}
    assert isinstance(report.failures["raises"], KeyError)
    assert report.nodes_before > report.nodes_after == 1
    assert report.seconds.keys() == report.changes.keys() >= {"raises", "remove_no_ops"}
    assert "undone: KeyError" in str(report)
    equal(graph.finalize().run([X]), [-X])


def test_skip_leaves_out_the_named_transforms():
    graph = compiled(model(REDUNDANT))
    graph.optimize(clika.OptimizeOptions(skip=["remove_no_ops"]))
    assert "Identity" in operators(graph)
    with refused("NOT_FOUND", "no_such_transform"):
        graph.optimize(clika.OptimizeOptions(skip=["no_such_transform"]))


def test_specialize_fixes_the_shapes_to_the_samples():
    source = model("(float[N,3] x) => (int64[2] y) { y = Shape(x) }")
    with refused("FAILED_PRECONDITION", "sample_inputs"):
        compiled(source).optimize(clika.OptimizeOptions(specialize=True))
    graph = compiled(source, sample_inputs={"x": X})
    graph.optimize(clika.OptimizeOptions(specialize=True))
    assert graph.inputs()[0].dims == (2, 3)
    assert "Shape" not in operators(graph)
    equal(graph.finalize().run([X]), [np.array([2, 3])])
    with refused("INVALID_ARGUMENT", "[2, 3]", "[5, 3]"):
        graph.run([floats(5, 3)])


def test_sample_inputs_prepare_the_plan_and_fix_nothing():
    untyped = model("(float[] x) => (float[] y) { y = Neg(x) }")
    with auditing() as partitions:
        graph = clika.load(untyped, sample_inputs=[X])
        assert len(partitions) == 1
        for x in (X, floats(7, 1)):
            equal(graph.run([x]), [-x])
        assert len(partitions) == 1
    with refused("INVALID_ARGUMENT", "float32"):
        clika.load(untyped, sample_inputs=[X.astype(int)])


def test_options_reach_the_compilers():
    with auditing() as partitions:
        clika.load(affine())
        clika.load(affine(), threads=3, precision="bf16")
    assert [(p.options.threads, p.options.precision) for p in partitions] == [(available_cpus(), "exact"), (3, "bf16")]


@pytest.mark.parametrize(
    ("membership", "files", "quota"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("3:cpu,cpuacct:/", {"cpu,cpuacct/cpu.cfs_quota_us": "200000", "cpu,cpuacct/cpu.cfs_period_us": "100000"}, 2),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
        ("0::/", {"cpu.max": "6400000 100000"}, 8),
    ],
)
def test_threads_default_to_what_affinity_and_the_quota_allow(tmp_path, monkeypatch, membership, files, quota):
    monkeypatch.setattr("clika_core._system.system.processor_count", lambda: 8)
    for name, text in {**files, "membership": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert available_cpus(tmp_path, tmp_path / "membership") == quota


def test_without_the_jit_only_numpy_kernels_run():
    with auditing() as partitions:
        graph = clika.load(affine(), jit=False)
        serves_affine(graph)
    assert partitions == []
    assert [node.kernel for node in graph.placement_report()] == ["numpy:Mul", "numpy:Add"]


def test_outputs_may_name_any_value():
    graph = clika.load(
        model("(float[N,3] x) => (float[N,3] y) { a = Neg(x) b = Relu(a) y = Abs(b) }"), outputs=["b", "a"]
    )
    assert graph.output_names == ["b", "a"]
    equal(graph.run([X]), [np.maximum(-X, 0), -X])


@pytest.mark.parametrize(
    ("options", "fragment"),
    [
        ({"threads": 0}, "threads"),
        ({"threads": 1.5}, "threads"),
        ({"precision": "fp8"}, "'fp8'"),
        ({"thread": 1}, "'thread'"),
        ({"outputs": ["nothing"]}, "'nothing'"),
    ],
)
def test_bad_options_are_refused(options, fragment):
    with refused("INVALID_ARGUMENT", fragment):
        clika.load(affine(), **options)


@pytest.mark.parametrize("finalized", [False, True])
def test_a_pickled_graph_keeps_its_state_device_and_options(finalized):
    with fake_device():
        graph = compiled(outputs=["z"]).to("fake:1")
        graph.transforms[1:] = [negation_to_abs] if not finalized else [lambda model: False]
        twin = pickle.loads(pickle.dumps(graph.finalize() if finalized else graph))
        assert (twin.is_finalized, str(twin.device), twin.output_names) == (finalized, "fake:1", ["z"])
        assert twin.transforms[0] == graph.transforms[0]
        graph.close()
        equal(twin.finalize().run([X, X]), [X * W + X])
