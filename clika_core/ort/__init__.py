"""ONNX Runtime's Python API on clika: `import clika_core.ort as onnxruntime`, or call `install()`."""

import sys

from clika_core._errors import ClikaError, Status
from clika_core.ort import capi, transformers
from clika_core.ort._binding import IOBinding
from clika_core.ort._descriptions import ModelMetadata, NodeArg, OrtEpAssignedNode, OrtEpAssignedSubgraph
from clika_core.ort._options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    LoraAdapter,
    OrtExecutionProviderDevicePolicy,
    RunOptions,
    SessionOptions,
)
from clika_core.ort._providers import OrtDevice, OrtMemoryInfo, get_available_providers, get_device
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
    "LoraAdapter",
    "ModelMetadata",
    "NodeArg",
    "OrtDevice",
    "OrtEpAssignedNode",
    "OrtEpAssignedSubgraph",
    "OrtExecutionProviderDevicePolicy",
    "OrtMemoryInfo",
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
    "set_default_logger_verbosity",
    "transformers",
]


def install() -> None:
    """Make `import onnxruntime` give this package. Call it before importing the code that uses ONNX Runtime.

    It holds for this process only. Raises FAILED_PRECONDITION if the real package is already imported.
    """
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


def set_default_logger_verbosity(verbosity: int) -> None:
    """There is nothing to set: clika keeps no log."""


def preload_dlls(cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: str | None = None) -> None:
    """There is nothing to load ahead: each backend finds its own libraries."""
