"""The devices that generated C runs on in tests, and the check of a case against the numpy kernels."""

import contextlib
import shutil

import attrs
import pytest
from support import cupy_double, tilings
from support.fake_device import registered

import clika_core as clika
from clika_core._plugins.registry import installed


def usable(name):
    try:
        return installed().resolve(name)[0]
    except clika.ClikaError as error:
        pytest.skip(error.message)


@contextlib.contextmanager
def double():
    """Yields the state of the double's machine. Inside, "cuda" runs on it."""
    if not shutil.which("g++"):
        pytest.skip("the double of CuPy needs g++")
    with cupy_double.in_place() as state:
        yield state


@contextlib.contextmanager
def opened(name):
    """Besides the backends' own names: "tiled" is OpenCL with a GPU's tiling, and "double" is CUDA on the double.

    "cramped" is the double with tight limits and no cuBLAS.
    """
    is_double = name in ("double", "cramped")
    with double() if is_double else registered(tilings) if name == "tiled" else contextlib.nullcontext():
        device = usable("cuda" if is_double else name)
        if name == "cramped":
            device.target = attrs.evolve(device.target, threads=16, local_memory=2 << 10, parameter_bytes=256)
            device.matmul = lambda *_, **__: None
        yield device


def check(case, device, dynamic, sizes=None):
    """Every node runs on the device, and gives what the numpy kernels do. Returns the names of the kernels."""
    model = case.model(dynamic)
    with (
        clika.load(model, device, optimize=False, cpu_fallback=False) as graph,
        clika.load(model, optimize=False, jit=False) as reference,
    ):
        for feeds in list(case.feeds(dynamic))[:sizes]:
            for actual, expected in zip(graph.run(feeds), reference.run(feeds), strict=True):
                case._assert_close(actual, expected)
        return {name for node in graph.placement_report() for name in node.kernel.partition(":")[2].split("+")}
