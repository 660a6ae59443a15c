"""Runs cases on a device, and holds their outcomes against its known gaps."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Sequence

from clika_core._errors import ClikaError
from clika_core.conformance import _gaps
from clika_core.conformance._cases import Case, Settings
from clika_core.conformance._isolation import Child
from clika_core.conformance._report import Report
from clika_core.conformance._results import Result
from clika_core.conformance._suites import collect


class Runner:
    def __init__(self, settings: Settings, known_gaps: str | os.PathLike[str] | None) -> None:
        self._child = Child(settings)
        shipped = self._child.device_file.with_name(_gaps.FILE_NAME)
        try:
            self._gaps = _gaps.KnownGaps(known_gaps or (shipped if shipped.exists() else None), settings)
        except ClikaError:
            self.close()
            raise

    def run(self, case: Case) -> Result:
        start = time.perf_counter()
        outcome, message = self._child.judge(case.check)
        seconds, gap = time.perf_counter() - start, self._gaps.excuse(case, outcome)
        return Result(
            name=case.name, outcome=outcome, message=message, seconds=seconds, operator=case.operator, gap=gap
        )

    def close(self) -> None:
        self._child.close()


def run(
    settings: Settings,
    *,
    suites: Sequence[str] | None = None,
    folders: Sequence[str | os.PathLike[str]] = (),
    only: Sequence[str] = (),
    known_gaps: str | os.PathLike[str] | None = None,
    progress: Callable[[Result, int], object] = lambda result, total: None,
) -> Report:
    """Run conformance cases under `settings`, and report each one's outcome. A case that fails raises nothing.

    `suites` names members of `SUITES`, and `folders` hold cases in ONNX's test layout. With neither, all suites run.
    `only` keeps the cases whose names contain one of its shell-style patterns. `known_gaps` is a file to use in place
    of the list that the backend ships. `progress` is called after each case, with its result and the number of cases.

    The cases run in a spawned process, so a script needs an `if __name__ == "__main__":` guard. A ClikaError is raised
    if the device cannot be opened, the list of gaps is malformed, a suite is unknown, or no case is selected.
    """
    results = []
    with contextlib.closing(Runner(settings, known_gaps)) as runner:
        cases = collect(suites, folders, only)
        for case in cases:
            results.append(runner.run(case))
            progress(results[-1], len(cases))
    return Report(settings, results)
