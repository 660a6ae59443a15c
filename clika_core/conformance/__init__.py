"""The conformance kit: does a device compute ONNX, and keep ModelGraph's promises? See docs/conformance.md."""

from clika_core.conformance._cases import Settings
from clika_core.conformance._report import Report
from clika_core.conformance._results import Outcome, Result
from clika_core.conformance._runner import run
from clika_core.conformance._suites import SUITES

__all__ = ["SUITES", "Outcome", "Report", "Result", "Settings", "run"]
