"""The kit fails a backend for each bug in the table of docs/conformance.md, and passes it without them."""

import functools
import re
from pathlib import Path

import pytest
from support.planted_bugs import BUGS, toy_backend

from clika_core.conformance import Outcome, Settings
from clika_core.conformance._isolation import verdict_of
from clika_core.conformance._suites import collect


@functools.cache
def cases_of(suite):
    return {case.name: case for case in collect([suite], [], [])}


def verdict(name, bug=None):
    with toy_backend(bug):
        return verdict_of(cases_of(name.partition("/")[0])[name].check, Settings(device="toy"))


@pytest.mark.parametrize("name", sorted({bug.case for bug in BUGS}))
def test_the_case_finds_nothing_without_a_bug(name):
    outcome, message = verdict(name)
    assert outcome is (Outcome.UNSUPPORTED if name.startswith("stress/pow") else Outcome.PASSED), message


@pytest.mark.parametrize("bug", BUGS, ids=lambda bug: bug.description)
def test_the_case_finds_the_bug(bug):
    outcome, message = verdict(bug.case, bug)
    assert outcome is Outcome.WRONG
    assert re.search("expected|must be float32|shares memory|zero-size array", message), (
        "the variant has another fault than its bug"
    )


def test_the_docs_list_every_bug():
    page = (Path(__file__).parents[2] / "docs/conformance.md").read_text()
    assert [bug for bug in BUGS if f"| {bug.description} | `{bug.case}` |" not in page] == []
