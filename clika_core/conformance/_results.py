"""How a case ended."""

from __future__ import annotations

import enum

import attrs


class Outcome(enum.StrEnum):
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
    """One case's outcome. `name` is SUITE/CASE."""

    name: str
    outcome: Outcome
    message: str = ""
    seconds: float = 0
    operator: str = ""
    gap: Gap | None = None

    @property
    def suite(self) -> str:
        return self.name.partition("/")[0]

    @property
    def surprise(self) -> str | None:
        """How the outcome departs from the known gaps, if it does. A listed case that passes is a surprise too."""
        if self.outcome is (self.gap.outcome if self.gap else Outcome.PASSED):
            return None
        listed = f", but is listed as {self.gap.outcome} ({self.gap.reason})" if self.gap else ""
        return f"{self.outcome}{listed}{f': {self.message}' if self.message else ''}"
