"""The real CuPy, nvmath and NVRTC over a stub of NVIDIA's driver and cuBLAS, which logs each call with its stream.

    with stub() as driver, clika.load(model, "cuda") as graph:
        counts = driver.count(lambda: graph.run(inputs))
    assert (counts.launches, counts.allocations, counts.waits) == (1, 0, 1)

Copies happen, but no kernel runs, so results are zeros: values are the double's job. On leaving, the log must obey
the rules in rules.py.
"""

import contextlib
import functools
import importlib
from unittest import mock

import pytest
from support.cuda_stub import linking, rules
from support.cuda_stub.cublas import Cublas
from support.cuda_stub.driver import Driver

from clika_core._plugins.registry import installed


@functools.cache
def _linked_driver():
    """One for the process, since CuPy's pools keep its memory."""
    driver = Driver()
    linking.link(driver, Cublas(driver))
    return driver


@contextlib.contextmanager
def stub():
    """Yields the `Driver`. Inside, "cuda" has two GPUs. Skips the test where the stub cannot be linked."""
    if reason := linking.obstacle():
        pytest.skip(reason)
    driver, backend = _linked_driver(), importlib.import_module("clika_cuda.device")
    compile_module = backend.compile_module

    def compile_and_declare(text, architecture):
        driver.declare(text, architecture)
        return compile_module(text, architecture)

    driver.switch_on()
    installed()._devices.pop("cuda", None)
    try:
        with mock.patch.object(backend, "compile_module", compile_and_declare):
            yield driver
        assert not (broken := rules.violations(driver.log)), "\n".join(broken)
    finally:
        installed()._devices.pop("cuda", None)
        driver.switch_off()
