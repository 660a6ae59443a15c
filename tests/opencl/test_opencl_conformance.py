"""The conformance kit on OpenCL, against its known gaps."""

import pytest
from support.accelerators import usable

from clika_core.conformance import Settings
from clika_core.conformance.pytest_plugin import for_each_case

pytest_plugins = ["clika_core.conformance.pytest_plugin"]


@pytest.fixture
def _opencl():
    usable("opencl")


@pytest.mark.usefixtures("_opencl")
@for_each_case(Settings(device="opencl"), suites=["contract", "field"])
def test_our_own_cases(check_case):
    check_case()


@pytest.mark.usefixtures("_opencl")
@for_each_case(Settings(device="opencl", cpu_fallback=True), suites=["field"])
def test_what_the_device_lacks_is_right_with_fallback(check_case):
    check_case()


@pytest.mark.slow
@pytest.mark.usefixtures("_opencl")
@for_each_case(Settings(device="opencl"), suites=["stress"])
def test_operators_under_stress(check_case):
    check_case()


@pytest.mark.exhaustive
@for_each_case(Settings(device="opencl"), Settings(device="opencl", cpu_fallback=True), suites=["node"])
def test_onnx_node_cases(check_case):
    check_case()
