"""The results of a run, as text, JSON, JUnit and the operator table."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from xml.etree import ElementTree

import attrs
import onnx

from clika_core.conformance import _gaps
from clika_core.conformance._cases import Settings
from clika_core.conformance._results import Outcome, Result


@attrs.frozen
class Report:
    """What `run` returns: the settings, and each case's result in the order run. It prints as a table of counts."""

    settings: Settings
    results: Sequence[Result]

    @property
    def surprises(self) -> list[Result]:
        """The results that the known gaps do not foresee. The device passes the kit if there are none."""
        return [result for result in self.results if result.surprise]

    def counts(self) -> dict[str, dict[Outcome, int]]:
        """For each suite that ran, the number of cases with each outcome, zeros included."""
        tally = Counter((result.suite, result.outcome) for result in self.results)
        return {suite: {outcome: tally[suite, outcome] for outcome in Outcome} for suite, _ in tally}

    def __str__(self) -> str:
        rows = self._summary()
        return "\n".join(f"{suite:<10}" + "".join(f"{cell:>13}" for cell in cells) for suite, *cells in rows)

    def to_json(self) -> str:
        """A JSON object with `settings`, the version of `onnx`, `counts`, and `results`, each with its `surprise`."""
        results = [attrs.asdict(result) | {"surprise": result.surprise} for result in self.results]
        document = {"settings": attrs.asdict(self.settings), "onnx": onnx.__version__, "counts": self.counts()}
        return json.dumps(document | {"results": results}, indent=1) + "\n"

    def to_junit(self) -> str:
        """JUnit XML, with a test suite for each suite. A surprise is a failure, and a known gap is skipped."""
        root = ElementTree.Element("testsuites", name=f"clika conformance on {self.settings.device}")
        for suite in self.counts():
            root.append(_junit_suite(suite, [result for result in self.results if result.suite == suite]))
        ElementTree.indent(root)
        return ElementTree.tostring(root, "unicode", xml_declaration=True) + "\n"

    def to_operator_table(self) -> str:
        """A Markdown page: the counts, the gaps and each operator's cases."""
        settings = self.settings
        flags = {
            "--fallback": settings.cpu_fallback,
            "--no-jit": not settings.jit,
            "--no-optimize": not settings.optimize,
        }
        command = " ".join(["clika conformance --device", settings.device, *filter(flags.get, flags), "--table FILE"])
        sections = [
            f"# Operators on {settings.device}",
            f"Written by `{command}`, with the cases of onnx {onnx.__version__}.",
            _markdown(self._summary()),
            "## Cases that do not pass",
            _markdown(self._gap_rows()),
            "## Cases by operator",
            "Passed and total cases: as ONNX gives them, as the operator's function body, and with constant inputs.",
            _markdown(self._operator_rows()),
        ]
        return "\n\n".join(sections) + "\n"

    def to_known_gaps(self) -> str:
        """The text of a `known_gaps.toml`, of the present edition, under which this run has no surprise."""
        return _gaps.draft(self.results)

    def _summary(self) -> list[list[str]]:
        rows = [["suite", "cases", *Outcome, "share"]]
        for suite, counts in self.counts().items():
            total = sum(counts.values())
            rows.append([suite, str(total), *map(str, counts.values()), f"{counts[Outcome.PASSED] / total:.2%}"])
        return rows

    def _gap_rows(self) -> list[list[str]]:
        groups: dict[tuple[Outcome, str], list[str]] = {}
        for result in self.results:
            if result.outcome is not Outcome.PASSED:
                reason = result.gap.reason if result.gap and not result.surprise else result.message
                groups.setdefault((result.outcome, reason), []).append(f"`{result.name}`")
        rows = [[", ".join(names), outcome, reason] for (outcome, reason), names in groups.items()]
        return [["cases", "outcome", "reason"], *rows]

    def _operator_rows(self) -> list[list[str]]:
        columns: dict[str, tuple[list[Result], ...]] = {}
        for result in self.results:
            if result.operator:
                column = 2 if result.suite == "constant" else int("_expanded" in result.name)
                columns.setdefault(result.operator, ([], [], []))[column].append(result)
        rows = [[operator, *map(_share, columns[operator])] for operator in sorted(columns)]
        return [["operator", "as given", "function body", "constant inputs"], *rows]


def _share(results: Sequence[Result]) -> str:
    passed = sum(result.outcome is Outcome.PASSED for result in results)
    return "" if not results else f"{passed}/{passed}" if passed == len(results) else f"**{passed}/{len(results)}**"


def _markdown(rows: Sequence[Iterable[str]]) -> str:
    header, *body = ([" ".join(cell.replace("|", "\\|").split()) for cell in row] for row in rows)
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *body))


def _junit_suite(name: str, results: Sequence[Result]) -> ElementTree.Element:
    suite = ElementTree.Element("testsuite", name=name, tests=str(len(results)))
    for result in results:
        case = ElementTree.SubElement(suite, "testcase", classname=name, name=result.name, time=f"{result.seconds:.3f}")
        if remark := result.surprise or (result.gap and result.gap.reason):
            # XML has no way to spell most control characters.
            message = re.sub(r"[\x00-\x1f\ud800-\udfff]", " ", remark)
            ElementTree.SubElement(case, "failure" if result.surprise else "skipped", message=message)
    suite.set("failures", str(len(suite.findall("*/failure"))))
    suite.set("skipped", str(len(suite.findall("*/skipped"))))
    return suite
