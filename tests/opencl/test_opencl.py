"""Queues, contexts, limits and the program cache."""

import threading
import types

import attrs
import numpy as np
import pytest
from support.accelerators import usable
from support.runtime import W, affine, equal, floats, model, refused, serves_affine

import clika_core as clika

cl = pytest.importorskip("pyopencl")
arrays = pytest.importorskip("pyopencl.array")
X = floats(4, 3)


@pytest.fixture
def device():
    return usable("opencl")


@pytest.fixture
def queue(device):
    """In a context of the caller's own."""
    return cl.CommandQueue(cl.Context([device.native]))


@pytest.mark.parametrize("finalized", [False, True])
def test_a_graph_follows_a_queue_into_its_context(device, queue, finalized, monkeypatch):
    with clika.OnnxModel.open(affine()).compile().to(device) as graph:
        (graph.finalize() if finalized else graph).to(queue).finalize()
        x = arrays.to_device(queue, X)
        with monkeypatch.context() as patched:
            patched.setattr(device, "read", None)
            outputs = graph.run([x, x])
        assert [y.queue for y in outputs] == [queue, queue]
        equal([y.get() for y in outputs], [X * W, X * W + X])
        serves_affine(graph.to(device))


def test_arrays_of_another_context_go_in_and_out(device, queue):
    x, block = arrays.to_device(queue, X), arrays.to_device(queue, np.zeros((4, 6), np.float32))
    with clika.load(affine(), device) as graph:
        y, _ = graph.run({"x": x[::-1], "b": x}, {"z": block[:, ::2]})
    equal([y.get(), block.get()[:, ::2]], [X[::-1] * W, X[::-1] * W + X])
    assert not block.get()[:, 1::2].any()


def test_arrays_without_a_queue_are_ordered_by_their_events(device, queue):
    x, z = (arrays.to_device(queue, array).with_queue(None) for array in (X, np.zeros_like(X)))
    with clika.load(affine(), queue) as graph:
        graph.run({"x": x, "b": x}, {"z": z})
    equal([z.get(cl.CommandQueue(queue.context))], [X * W + X])


def test_a_run_waits_for_the_queue_of_its_inputs(device, queue):
    other, gate = cl.CommandQueue(queue.context), cl.UserEvent(queue.context)
    x, source = arrays.to_device(other, np.zeros_like(X)), arrays.to_device(other, X)
    with clika.load(affine(), device.stream(queue)) as graph:
        serves_affine(graph)
        try:
            cl.enqueue_copy(other, x.data, source.data, wait_for=[gate])
            y, _ = graph.run([x, x])
        finally:
            gate.set_status(cl.command_execution_status.COMPLETE)
    equal([y.get()], [X * W])


@pytest.mark.parametrize("role", ["input", "bound output"])
def test_the_queue_of_a_callers_array_waits_for_the_run(device, queue, role):
    """Else the caller could overwrite an input that is still to be read, or read an output before it is written."""
    other, gate = cl.CommandQueue(queue.context), cl.UserEvent(queue.context)
    x, theirs = arrays.to_device(queue, X), arrays.to_device(other, X)
    with clika.load(affine(), device.stream(queue)) as graph:
        serves_affine(graph)
        try:
            cl.enqueue_barrier(queue, [gate])
            graph.run([theirs, x]) if role == "input" else graph.run([x, x], {"y": theirs})
            later = cl.enqueue_marker(other)
            waiting = threading.Thread(target=later.wait)
            waiting.start()
            waiting.join(0.2)
            assert later.command_execution_status != cl.command_execution_status.COMPLETE
        finally:
            gate.set_status(cl.command_execution_status.COMPLETE)
        waiting.join()


def test_only_in_order_queues_are_streams(device, queue):
    unordered = cl.CommandQueue(queue.context, properties=cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE)
    with refused("INVALID_ARGUMENT", "in-order"):
        device.stream(unordered)
    with refused("INVALID_ARGUMENT", "PyOpenCL queue"):
        device.stream(7)


def test_a_buffer_past_the_limit_is_refused_and_the_graph_goes_on(device, monkeypatch):
    monkeypatch.setattr(device, "target", attrs.evolve(device.target, largest_buffer=4000))
    text = "(float[N,1] x) => (float[N,1] y) { t = Transpose(x) p = MatMul(x, t) y = MatMul(p, x) }"
    with clika.load(model(text), device) as graph:
        with refused("RESOURCE_EXHAUSTED", str(device), "limit of 4000"):
            graph.run([floats(100, 1)])
        x = floats(5, 1)
        equal(graph.run([x]), [x @ x.T @ x])


def test_float64_falls_back_where_the_device_lacks_it(device, monkeypatch):
    monkeypatch.setattr(device, "target", attrs.evolve(device.target, has_float64=False))
    text = "(double[N] x, float[N] a, int32[N] n) => (double[N] y, float[N] z) { y = Neg(x) z = Pow(a, n) }"
    with pytest.warns(RuntimeWarning, match="lacks Neg"):
        graph = clika.load(model(text), device)
        y, z = graph.run([[1e300], [3], [2]])
        assert [(node.op_type, node.device) for node in graph.placement_report()] == [("Neg", "cpu"), ("Pow", device)]
    assert (y[0], z[0]) == (-1e300, pytest.approx(9))


def test_a_program_is_built_from_source_once(device, tmp_path, monkeypatch):
    monkeypatch.setenv("CLIKA_CACHE_DIR", str(tmp_path))
    serves_affine(clika.load(affine(), device))
    monkeypatch.setattr("clika_opencl.programs.compile_text", None)
    serves_affine(clika.load(affine(), device))
    assert len(list((tmp_path / "opencl").iterdir())) == 1


def _native(kind, **facts):
    usual = {
        "name": "x",
        "platform": types.SimpleNamespace(name="p"),
        "version": "OpenCL 3.0",
        "profile": "FULL_PROFILE",
    }
    usual |= {"available": 1, "compiler_available": 1, "host_unified_memory": 0, "extensions": "cl_khr_fp64"}
    usual |= {"endian_little": 1}
    usual |= {"max_work_group_size": 1024, "max_work_item_sizes": [1024] * 3, "max_compute_units": 8}
    usual |= {"local_mem_size": 1 << 15, "max_parameter_size": 1024, "max_mem_alloc_size": 1 << 30}
    return types.SimpleNamespace(type=kind, native_vector_width_float=8, **usual | facts)


def _discover(monkeypatch, *platforms):
    from clika_opencl.discovery import find_devices

    listed = [types.SimpleNamespace(get_devices=found.copy) for found in platforms]
    monkeypatch.setattr(cl, "get_platforms", lambda: listed)
    return find_devices()


def test_every_platform_is_listed_with_the_best_device_first(monkeypatch):
    cpu, gpu = cl.device_type.CPU, cl.device_type.GPU
    built_in = _native(gpu, name="built in", host_unified_memory=1, max_work_group_size=192, extensions="")
    first = [_native(cpu | gpu, name="simulator"), _native(cpu, name="cpu"), _native(gpu, version="OpenCL 1.1")]
    found = _discover(monkeypatch, first, [built_in, _native(gpu, name="card")])
    assert [(d.native.name, d.auto_priority > 0, d.target.vector_width) for d in found] == [
        ("card", True, 0),
        ("built in", False, 0),
        ("cpu", False, 8),
        ("simulator", False, 0),
    ]
    assert [(d.target.threads, d.target.has_float64) for d in found[:2]] == [(256, True), (128, False)]


def test_without_a_usable_device_the_cause_and_the_fix_are_given(monkeypatch):
    with refused("UNAVAILABLE", "no compiler", "pocl"):
        _discover(monkeypatch, [_native(cl.device_type.GPU, compiler_available=0)])
