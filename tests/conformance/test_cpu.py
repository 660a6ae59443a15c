"""The whole kit on the CPU, against its known gaps."""

import pytest

from clika_core.conformance import Settings
from clika_core.conformance.pytest_plugin import for_each_case

pytest_plugins = ["clika_core.conformance.pytest_plugin"]

EVERY_WAY = [Settings(optimize=optimize, jit=jit) for optimize in (True, False) for jit in (True, False)]


@for_each_case(*EVERY_WAY, suites=["contract", "field"])
def test_our_own_cases(check_case):
    check_case()


@for_each_case(Settings(), Settings(jit=False), suites=["stress"])
def test_operators_under_stress(check_case):
    check_case()


@for_each_case(Settings(), suites=["node"])
def test_onnx_node_cases(check_case):
    check_case()


@pytest.mark.slow
@for_each_case(Settings(), suites=["constant"])
def test_onnx_node_cases_with_constant_inputs(check_case):
    check_case()
