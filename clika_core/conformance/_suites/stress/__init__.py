"""Common operators, one at a time, under everything that ONNX's small and tame cases leave out.

A case uses no operator but its own, so it runs on any device that has that one.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator

from clika_core.conformance._cases import Case, Settings
from clika_core.conformance._suites.stress.subjects import SUBJECTS


def cases() -> Iterator[Case]:
    return (Case(f"stress/{name}", functools.partial(_check, name), edition=2) for name in SUBJECTS)


def _check(name: str, settings: Settings) -> None:
    SUBJECTS[name].expected_outputs()(settings)
