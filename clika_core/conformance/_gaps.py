"""The checked-in list of the cases that a device is known not to pass, each with its reason."""

from __future__ import annotations

import fnmatch
import json
import os
import re
import tomllib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import attrs

from clika_core._errors import invalid
from clika_core._frontend.files.sources import file_error
from clika_core.conformance._cases import EDITION, Case, Settings
from clika_core.conformance._results import Gap, Outcome, Result

#: A backend keeps its list under this name, beside the file that defines its Device.
FILE_NAME = "known_gaps.toml"
_KEYS = {"reason", "outcome", "cases", "except", "when"}
_NEWER_THAN_THE_LIST = Gap(Outcome.UNSUPPORTED, "The case is newer than the list of known gaps.")

# These failed on every device until the second edition, when the core began to keep float16 values in float32.
_MENDED_BY_THE_CORE = ("*/attention_4d_causal_fp16_expanded", "node/logsoftmax_small_log_probability_*_expanded*")


class KnownGaps:
    """Of the entries that cover a case, the first counts."""

    def __init__(self, path: str | os.PathLike[str] | None, settings: Settings) -> None:
        try:
            document = {} if path is None else tomllib.loads(Path(path).read_text(encoding="utf-8"))
            if unknown := document.keys() - {"edition", "gap"}:
                raise ValueError(f"expected an edition and [[gap]] tables only, found {min(unknown)!r}")
            self._edition = document.get("edition", 1)
            if type(self._edition) is not int or self._edition < 1:
                raise ValueError(f"the edition is a whole number from 1, found {self._edition!r}")
            entries = [(_entry(table), table.get("when", {})) for table in document.get("gap", ())]
            self._entries = [entry for entry, when in entries if attrs.evolve(settings, **when) == settings]
        except OSError as error:
            raise file_error(f"cannot read the known gaps in {path}", error) from error
        except (ValueError, TypeError) as error:
            raise invalid(f"{path} is not a list of known gaps: {error}") from error

    def of(self, case: str) -> Gap | None:
        gaps = (gap for gap, covered, spared in self._entries if covered.match(case) and not spared.match(case))
        return next(gaps, None)

    def excuse(self, case: Case, outcome: Outcome) -> Gap | None:
        """The gap to hold an outcome against.

        The list's author never saw a newer case, so that case may pass or be unsupported whatever the patterns say.
        """
        gap = self.of(case.name)
        if outcome is Outcome.PASSED and self._edition < 2 and any_of(_MENDED_BY_THE_CORE).match(case.name):
            return None
        if case.edition <= self._edition or (gap and gap.outcome is outcome):
            return gap
        return _NEWER_THAN_THE_LIST if outcome is Outcome.UNSUPPORTED else None


def any_of(patterns: Iterable[str]) -> re.Pattern[str]:
    """Matches the names that one of the shell-style patterns does."""
    return re.compile("|".join(map(fnmatch.translate, patterns)) or "(?!)")


def draft(results: Sequence[Result]) -> str:
    """A list that covers exactly the cases that did not pass. A new gap's reason is its error."""
    groups: dict[Gap, list[str]] = {}
    for result in results:
        if result.outcome is not Outcome.PASSED:
            reason = re.sub(r",? at node '[^']*'( and \d+ more)?", "", result.message)
            listed = None if result.surprise or result.gap == _NEWER_THAN_THE_LIST else result.gap
            gap = listed or Gap(result.outcome, reason)
            groups.setdefault(gap, []).append(re.sub(r"[*?[]", r"[\g<0>]", result.name))
    lines = [f"edition = {EDITION}", ""]
    for gap, names in groups.items():
        lines += ["[[gap]]", f"reason = {_quoted(gap.reason)}", f'outcome = "{gap.outcome}"', "cases = ["]
        lines += [*(f"    {_quoted(name)}," for name in names), "]", ""]
    return "\n".join(lines)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _entry(table: dict[str, Any]) -> tuple[Gap, re.Pattern[str], re.Pattern[str]]:
    if not isinstance(table, dict) or not {"reason", "cases"} <= table.keys() <= _KEYS or not table["reason"]:
        raise ValueError(f"a gap has a reason and cases, and may have outcome, except and when; found {table!r:.200}")
    covered, spared = table["cases"], table.get("except", [])
    if not isinstance(covered, list) or not isinstance(spared, list):
        raise ValueError(f"cases and except are lists of patterns, unlike in the gap {table['reason']!r}")
    return Gap(table.get("outcome", Outcome.UNSUPPORTED), table["reason"]), any_of(covered), any_of(spared)
