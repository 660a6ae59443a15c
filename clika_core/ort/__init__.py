"""ONNX Runtime's Python API on clika: `import clika_core.ort as onnxruntime`, or call `install()`."""

import os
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
from clika_core.ort._providers import OrtDevice, OrtMemoryInfo, get_all_providers, get_available_providers, get_device
from clika_core.ort._session import InferenceSession
from clika_core.ort._settings import (
    VERSION,
    disable_telemetry_events,
    enable_telemetry_events,
    get_version_string,
    preload_dlls,
    set_default_logger_severity,
    set_default_logger_verbosity,
)
from clika_core.ort._values import OrtValue

#: A folder with a module and a distribution that are both called onnxruntime.
_SEARCH_PATH = os.path.join(os.path.dirname(__file__), "_search_path")

__version__ = VERSION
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
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "get_version_string",
    "install",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "transformers",
]


def install() -> None:
    """Make `import onnxruntime` give this package. Call it before importing the code that uses ONNX Runtime.

    `importlib.metadata` then finds a distribution of that name too. It holds for this process, and for the workers
    that `multiprocessing` starts from it. Raises FAILED_PRECONDITION if the real package is already imported.
    """
    if sys.modules.get("onnxruntime") not in (None, sys.modules[__name__]):
        message = "the real onnxruntime is already imported: call install() before importing whatever uses it"
        raise ClikaError(Status.FAILED_PRECONDITION, message)
    if _SEARCH_PATH not in sys.path:
        sys.path.insert(0, _SEARCH_PATH)
    for name, module in list(sys.modules.items()):
        if name == __name__ or name.startswith(f"{__name__}."):
            sys.modules["onnxruntime" + name.removeprefix(__name__)] = module
