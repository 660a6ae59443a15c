"""ONNX Runtime's Python API on clika: `import clika_core.ort as onnxruntime`, or call `install()`."""

import sys

from clika_core._errors import ClikaError, Status
from clika_core.ort import capi, transformers
from clika_core.ort._binding import IOBinding
from clika_core.ort._descriptions import ModelMetadata, NodeArg
from clika_core.ort._options import ExecutionMode, ExecutionOrder, GraphOptimizationLevel, RunOptions, SessionOptions
from clika_core.ort._providers import get_available_providers, get_device
from clika_core.ort._session import InferenceSession
from clika_core.ort._values import OrtValue

#: The release of ONNX Runtime whose API this follows. Clients compare it.
__version__ = "1.32.0"
__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "capi",
    "disable_telemetry_events",
    "get_available_providers",
    "get_device",
    "install",
    "preload_dlls",
    "set_default_logger_severity",
    "transformers",
]


def install() -> None:
    """Make `import onnxruntime` give this package. Call it before importing the code that uses ONNX Runtime."""
    if sys.modules.get("onnxruntime") not in (None, sys.modules[__name__]):
        message = "the real onnxruntime is already imported: call install() before importing whatever uses it"
        raise ClikaError(Status.FAILED_PRECONDITION, message)
    for name, module in list(sys.modules.items()):
        if name == __name__ or name.startswith(f"{__name__}."):
            sys.modules["onnxruntime" + name.removeprefix(__name__)] = module


def disable_telemetry_events() -> None:
    """There is nothing to disable: clika sends no telemetry."""


def set_default_logger_severity(severity: int) -> None:
    """There is nothing to set: clika keeps no log, and warns through Python's `warnings`."""


def preload_dlls(cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: str | None = None) -> None:
    """There is nothing to load ahead: each backend finds its own libraries."""
