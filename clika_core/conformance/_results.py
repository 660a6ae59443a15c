"""How a case ended."""

from __future__ import annotations

import enum

import attrs


class Outcome(enum.StrEnum):
    """How a case ended. Each member equals its name in lower case."""

    #: Every output matched in every run, and every promise was kept.
    PASSED = enum.auto()
    #: A wrong result, a broken promise, or a valid model refused as invalid.
    WRONG = enum.auto()
    #: Refused with UNIMPLEMENTED.
    UNSUPPORTED = enum.auto()
    #: An internal error, a dead process, or no answer in time.
    CRASHED = enum.auto()


@attrs.frozen
class Gap:
    """What the list of known gaps says of a case."""

    outcome: Outcome = attrs.field(converter=Outcome)
    reason: str


@attrs.frozen(kw_only=True)
class Result:
    """One case's outcome, beside what the device's list of known gaps expects of it."""

    #: SUITE/CASE.
    name: str
    outcome: Outcome
    #: What went wrong; empty if the case passed.
    message: str = ""
    seconds: float = 0
    #: For a case of ONNX's own, the operator that it tests.
    operator: str = ""
    #: The `outcome` and `reason` that the list gives for the case, if it covers the case.
    gap: Gap | None = None

    @property
    def suite(self) -> str:
        """The part of `name` before the first slash."""
        return self.name.partition("/")[0]

    @property
    def surprise(self) -> str | None:
        """How the outcome departs from the known gaps, if it does. A listed case that passes is a surprise too."""
        if self.outcome is (self.gap.outcome if self.gap else Outcome.PASSED):
            return None
        listed = f", but is listed as {self.gap.outcome} ({self.gap.reason})" if self.gap else ""
        return f"{self.outcome}{listed}{f': {self.message}' if self.message else ''}"
