"""ONNX Runtime's version, and its settings for a whole process."""

#: The release of ONNX Runtime whose API this follows. Clients compare it. `_search_path` has it too.
VERSION = "1.32.0"


def get_version_string() -> str:
    """The release of ONNX Runtime whose API this follows."""
    return VERSION


def enable_telemetry_events() -> None:
    """There is nothing to enable: clika sends no telemetry."""


def disable_telemetry_events() -> None:
    """There is nothing to disable: clika sends no telemetry."""


def set_default_logger_severity(severity: int) -> None:
    """There is nothing to set: clika keeps no log, and warns through Python's `warnings`."""


def set_default_logger_verbosity(verbosity: int) -> None:
    """There is nothing to set: clika keeps no log."""


def preload_dlls(cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: str | None = None) -> None:
    """There is nothing to load ahead: each backend finds its own libraries."""
