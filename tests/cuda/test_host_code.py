"""What the CUDA backend asks of its libraries, and what it does when they fail. These need the double's insides."""

import gc
import sys
import types

import numpy as np
import pytest
from support.accelerators import double
from support.cupy_double import machine
from support.runtime import W, affine, equal, floats, model, refused, serves_affine

import clika_core as clika
from clika_core.gpu._workspace import MAX_RECORDINGS

MATRIX = np.sign(floats(3, 3))


@pytest.fixture
def state():
    with double() as state:
        yield state


def layers(**options):
    text = "(float[N,3] x) => (float[N,3] y) { a = MatMul(x, w) b = Abs(a) c = MatMul(b, w) y = Relu(c) }"
    return clika.load(model(text, w=MATRIX), "cuda", **options)


def serves_layers(graph, rows=2, times=1):
    for run in range(times):
        x = floats(rows, 3) + run
        equal(graph.run([x]), [np.maximum(abs(x @ MATRIX) @ MATRIX, 0)])


@pytest.mark.parametrize(
    ("facts", "fragments"),
    [
        ({"device_error": 35, "driver_version": 0}, ["no NVIDIA driver"]),
        ({"device_error": 35, "driver_version": 12040}, ["CUDA 12.4", "clika[cuda12]"]),
        ({"device_error": 100}, ["finds no GPU", "CUDA_VISIBLE_DEVICES"]),
        ({"failing": {"nvrtc"}}, ["libnvrtc.so.13", "pip install 'clika[cuda]'"]),
        ({"capabilities": [(6, 1)]}, ["sm_61", "clika[cuda12]"]),
    ],
)
def test_an_unusable_gpu_gives_the_cause_and_the_fix(state, facts, fragments):
    vars(state).update(facts)
    with refused("UNAVAILABLE", *fragments):
        clika.load(affine(), "cuda")
    assert clika.load(affine(), "auto").device.backend != "cuda"


def test_each_gpu_gets_code_for_its_own_architecture(state, tmp_path, monkeypatch):
    monkeypatch.setenv("CLIKA_CACHE_DIR", str(tmp_path))
    state.capabilities = [(9, 0), (8, 0), (12, 0)]
    with clika.load(affine(), "auto") as graph:
        assert graph.device == "cuda:0"
        for name in ("cuda:1", "cuda:2", "cuda:0"):
            serves_affine(graph.to(name))
    assert state.architectures == ["sm_90", "sm_80", "compute_90"]  # The last move finds its code on disk.


def test_a_stream_or_tensor_knows_its_gpu(state):
    import cupy

    with cupy.cuda.Device(1):
        stream = cupy.cuda.Stream(non_blocking=True)
    like_torch = types.SimpleNamespace(cuda_stream=stream.ptr, device=types.SimpleNamespace(index=1))
    elsewhere = cupy.asarray(floats(2, 3))
    for given in (stream, like_torch):
        with clika.load(affine(), given) as graph:
            assert graph.device == "cuda:1"
            equal(graph.run([elsewhere, elsewhere])[:1], [floats(2, 3) * W])
            x, before = graph.device.upload(floats(2, 3)), stream.queue.queued
            graph.run([x, x])
            assert stream.queue.queued > before


def test_weights_are_uploaded_once_and_inputs_are_pinned(state):
    with layers() as graph:
        serves_layers(graph)
        state.counts.clear()
        serves_layers(graph, rows=1)
        assert [state.counts[name] for name in ("pinned upload", "pageable upload", "synchronize")] == [1, 0, 1]


def test_repeated_shapes_are_replayed_from_a_bounded_cache(state):
    with layers() as graph:
        serves_layers(graph, rows=99, times=3)
        state.counts.clear()
        serves_layers(graph, rows=99, times=4)
        assert (state.counts["replay"], state.counts["capture"], state.counts["launch"]) == (4, 0, 0)
        for rows in range(1, 2 * MAX_RECORDINGS):
            serves_layers(graph, rows, times=3)
        assert len(machine.graphs) == MAX_RECORDINGS


def test_a_failed_capture_falls_back_to_launches_and_says_so_once(state):
    state.failing.add("end_capture")
    with layers() as graph, pytest.warns(RuntimeWarning, match="launched one by one") as said:
        serves_layers(graph, times=6)
    assert (len(said), state.counts["replay"]) == (1, 0)


@pytest.mark.parametrize("failure", ["import", "create", "gemm", "gemm in a capture"])
def test_a_failed_cublas_falls_back_to_generated_kernels_and_says_so(state, failure, monkeypatch):
    with monkeypatch.context() as patched, pytest.warns(RuntimeWarning) as said:
        if failure == "import":
            patched.setitem(sys.modules, "nvmath.bindings", None)
        state.failing.add(failure)
        with layers() as graph:
            serves_layers(graph, times=2)
            state.failing.add("gemm")
            serves_layers(graph, times=4)
    assert sum("cuBLAS failed" in str(warning.message) for warning in said) == 1


@pytest.mark.parametrize(
    ("kind", "precision", "expected"),
    [
        ("float", "exact", ("COMPUTE_32F", "float32")),
        ("float", "tf32", ("COMPUTE_32F_FAST_TF32", "float32")),
        ("float", "fp16", ("COMPUTE_32F_FAST_16F", "float32")),
        ("float", "bf16", ("COMPUTE_32F_FAST_16BF", "float32")),
        ("double", "tf32", ("COMPUTE_64F", "float64")),
    ],
)
def test_precision_chooses_the_matrix_units(state, kind, precision, expected):
    x, w = floats(2, 3).astype(expected[1]), MATRIX.astype(expected[1])
    product = model(f"({kind}[N,3] x) => ({kind}[N,3] y) {{ y = MatMul(x, w) }}", w=w)
    equal(clika.load(product, "cuda", precision=precision).run([x]), [x @ w])
    assert state.compute_types == [expected]


@pytest.mark.parametrize(
    ("kind", "nodes", "expected"),
    [
        ("float16", "a = Relu(x) y = MatMul(a, w)", "float16"),
        ("float", "a = Relu(x) v = Cast<to=1>(w) y = MatMul(a, v)", None),
    ],
)
def test_only_a_float16_model_has_a_large_layers_input_narrowed(state, kind, nodes, expected):
    x, w = floats(2, 256).astype(expected or "float32"), np.eye(256, dtype=np.float16)
    layer = model(f"({kind}[N,256] x) => ({kind}[N,256] y) {{ {nodes} }}", w=w)
    equal(clika.load(layer, "cuda", optimize=False).run([x]), [np.maximum(x, 0)])
    assert state.compute_types == ([("COMPUTE_32F", expected)] if expected else [])


def test_running_out_of_memory_leaves_the_graph_usable_and_closing_frees_it(state):
    gc.collect()
    before = machine.bytes_in_use()
    with layers() as graph:
        serves_layers(graph, times=4)
        state.memory_limit = machine.bytes_in_use() + 100_000
        for rows in (3_000, 50_000):  # The arena does not fit; nor does the input.
            with refused("RESOURCE_EXHAUSTED", "cuda:0"):
                serves_layers(graph, rows)
            serves_layers(graph, times=4)
    gc.collect()  # The refusals' tracebacks hold their inputs.
    assert machine.bytes_in_use() == before
