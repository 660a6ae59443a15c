"""Where the cases come from."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from clika_core._errors import ClikaError, Status
from clika_core.conformance._cases import Case
from clika_core.conformance._gaps import any_of
from clika_core.conformance._suites import contract, field, layout, nodes, stress

_SOURCES = {
    "contract": contract.cases,
    "field": field.cases,
    "stress": stress.cases,
    "node": nodes.as_given,
    "constant": nodes.with_constants,
}
#: The names of the built-in suites, in the order in which they run.
SUITES = tuple(_SOURCES)


def collect(suites: Sequence[str] | None, folders: Sequence[str | os.PathLike[str]], only: Sequence[str]) -> list[Case]:
    suites = _several(suites or (() if folders else SUITES))
    if unknown := [name for name in suites if name not in _SOURCES]:
        raise ClikaError(Status.NOT_FOUND, f"no suite {unknown[0]!r}; there are {', '.join(SUITES)}")
    cases = [case for folder in _several(folders) for case in layout.cases(Path(folder))]
    cases += [case for name in dict.fromkeys(suites) for case in _SOURCES[name]()]
    wanted = any_of(f"*{pattern}*" for pattern in _several(only or "*"))
    if not (cases := [case for case in cases if wanted.match(case.name)]):
        raise ClikaError(Status.NOT_FOUND, f"no case has a name like {' or '.join(map(repr, _several(only)))}")
    return cases


def _several(given: Sequence[str | os.PathLike[str]] | os.PathLike[str]) -> list[str]:
    return [os.fspath(item) for item in ([given] if isinstance(given, str | os.PathLike) else given)]
