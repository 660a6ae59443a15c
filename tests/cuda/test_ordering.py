"""Runs are ordered with the caller's work on other streams. The double runs nothing until something waits for it."""

import sys
import threading

import numpy as np
import pytest
from support.accelerators import double
from support.cupy_double import torch
from support.runtime import W, affine, equal, floats, model

import clika_core as clika
from clika_core import ort

X, ZEROS = floats(4, 3), np.zeros((4, 3), np.float32)


@pytest.fixture(autouse=True)
def cupy(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", torch)
    with double():
        import cupy

        yield cupy
        cupy.cuda.Stream.null.use()


@pytest.mark.parametrize("has_own_stream", [False, True])
def test_a_stream_that_the_caller_chose_stays_current(cupy, has_own_stream):
    text = "(float[N,3] x) => (float[N,3] y) { a = MatMul(x, w) b = Abs(a) c = MatMul(b, w) y = Relu(c) }"
    w, chosen = floats(3, 3), cupy.cuda.Stream(non_blocking=True).use()
    with clika.load(model(text, w=w), cupy.cuda.Stream(non_blocking=True) if has_own_stream else "cuda") as graph:
        for _ in range(5):  # The later runs are captured and replayed.
            (y,) = graph.run([cupy.asarray(X)])
            assert cupy.cuda.get_current_stream() == chosen
            equal([y.get()], [np.maximum(abs(X @ w) @ w, 0)])


def test_a_bound_output_is_written_after_its_last_use_on_a_side_stream(cupy):
    y, kept, side = torch.Tensor(X), torch.Tensor(ZEROS), torch.cuda.Stream()
    with clika.load(affine(), "cuda") as graph:
        with torch.cuda.stream(side):
            kept.copy_(y)
        graph.run([X, X], {"y": y})
        equal([y.numpy()], [X * W])
        with torch.cuda.stream(side):
            equal([kept.numpy()], [X])


def test_a_side_stream_sees_what_was_written_to_a_bound_output(cupy):
    x, y = cupy.asarray(X), torch.Tensor(ZEROS)
    with clika.load(affine(), "cuda") as graph, torch.cuda.stream(torch.cuda.Stream()):
        graph.run([x, x], {"y": y})
        equal([y.numpy()], [X * W])


def test_a_side_stream_may_overwrite_an_input_as_soon_as_the_run_returns(cupy, monkeypatch):
    x = torch.Tensor(X)
    with clika.load(affine(), "cuda") as graph, torch.cuda.stream(torch.cuda.Stream()):
        with monkeypatch.context() as patched:
            patched.setattr(graph.device, "synchronize", None)
            y, _ = graph.run([x, x])
        x.copy_(torch.Tensor(ZEROS))
        equal([x.numpy(), y.get()], [ZEROS, X * W])


def test_the_whole_device_is_not_waited_for_during_a_capture(cupy):
    """CUDA forbids that, so the wait comes after the capture."""
    device, failures = clika.load(affine(), "cuda").device, []

    def wait():
        try:
            device.synchronize_all()
        except clika.ClikaError as error:
            failures.append(error)

    waiting = threading.Thread(target=wait)
    with device.activate(None):
        assert device.capture(lambda: (waiting.start(), waiting.join(0.2)))
    waiting.join()
    assert not failures


def bound_session(x, y, **options):
    session = ort.InferenceSession(affine().SerializeToString(), providers=[("CUDAExecutionProvider", options)])
    binding = session.io_binding()
    for name in "x", "b":
        binding.bind_input(name, "cuda", 0, np.float32, X.shape, x.data_ptr())
    binding.bind_output("y", "cuda", 0, np.float32, X.shape, y.data_ptr())
    return session, binding


def test_the_stand_in_waits_for_the_whole_device(cupy):
    x, y, kept = torch.Tensor(ZEROS), torch.Tensor(X), torch.Tensor(ZEROS)
    session, binding = bound_session(x, y)
    with torch.cuda.stream(torch.cuda.Stream()):
        x.copy_(torch.Tensor(X))
        binding.synchronize_inputs()
        kept.copy_(y)
        session.run_with_iobinding(binding)
        equal([y.numpy(), kept.numpy()], [X * W, X])


def test_the_stand_in_runs_on_the_callers_stream(cupy):
    x, y, side = torch.Tensor(ZEROS), torch.Tensor(ZEROS), torch.cuda.Stream()
    session, binding = bound_session(x, y, user_compute_stream=str(side.ptr))
    with torch.cuda.stream(side):
        x.copy_(torch.Tensor(X))
        session.run_with_iobinding(binding)
        equal([y.numpy()], [X * W])
