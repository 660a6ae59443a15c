"""Makes a pytest test of each conformance case. See docs/conformance.md.

Test files import this module before pytest loads it, which is harmless: PYTEST_DONT_REWRITE
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pytest

from clika_core.conformance._cases import Settings
from clika_core.conformance._runner import Runner
from clika_core.conformance._suites import collect

__all__ = ["for_each_case"]


def for_each_case(
    *settings: Settings,
    suites: Sequence[str] | None = None,
    folders: Sequence[str | os.PathLike[str]] = (),
    only: Sequence[str] = (),
    known_gaps: str | os.PathLike[str] | None = None,
) -> pytest.MarkDecorator:
    """Repeat a test that calls the `check_case` fixture for each case, under each of the settings.

    Without settings, the cases run on the CPU. The keywords are those of `clika_core.conformance.run`. `check_case()`
    fails the test on a surprise, and marks a known gap as an expected failure. The test module must list this module in
    its `pytest_plugins`.
    """
    cases = collect(suites, folders, only)
    parameters = [
        pytest.param((variant, known_gaps, case), id=f"{_label(variant)}-{case.name}")
        for variant in settings or [Settings()]
        for case in cases
    ]
    return pytest.mark.parametrize("check_case", parameters, indirect=True)


def _label(settings: Settings) -> str:
    unusual = {"fallback": settings.cpu_fallback, "nojit": not settings.jit, "unoptimized": not settings.optimize}
    return "-".join([settings.device, *(word for word, applies in unusual.items() if applies)])


@pytest.fixture(scope="module")
def _conformance_runner() -> Iterator[Callable[[Settings, Any], Runner]]:
    runners: dict[tuple[Settings, Any], Runner] = {}
    with contextlib.ExitStack() as stack:

        def runner(*key: Any) -> Runner:
            if key not in runners:
                runners[key] = stack.enter_context(contextlib.closing(Runner(*key)))
            return runners[key]

        yield runner


@pytest.fixture
def check_case(
    request: pytest.FixtureRequest, _conformance_runner: Callable[[Settings, Any], Runner]
) -> Callable[[], None]:
    """Runs one case. A known gap is an expected failure, and any surprise a failure."""
    settings, known_gaps, case = request.param

    def check() -> None:
        result = _conformance_runner(settings, known_gaps).run(case)
        if result.surprise:
            pytest.fail(result.surprise, pytrace=False)
        if result.gap:
            pytest.xfail(result.gap.reason)

    return check
