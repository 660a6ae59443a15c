"""The names of ONNX Runtime's compiled module: its exception classes, and most of what the package exports.

They are defined elsewhere, so that they stay the same objects if this module is also imported under `onnxruntime`.
"""

from clika_core.ort._binding import IOBinding as SessionIOBinding
from clika_core.ort._descriptions import ModelMetadata, NodeArg, OrtEpAssignedNode, OrtEpAssignedSubgraph
from clika_core.ort._errors import (
    EngineError,
    EPFail,
    Fail,
    InvalidArgument,
    InvalidGraph,
    InvalidProtobuf,
    ModelLoadCanceled,
    ModelLoaded,
    NoModel,
    NoSuchFile,
    NotImplemented,
    RuntimeException,
)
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
    disable_telemetry_events,
    enable_telemetry_events,
    get_version_string,
    set_default_logger_severity,
    set_default_logger_verbosity,
)
from clika_core.ort._values import OrtValue, OrtValueVector

__all__ = [
    "EPFail",
    "EngineError",
    "ExecutionMode",
    "ExecutionOrder",
    "Fail",
    "GraphOptimizationLevel",
    "InferenceSession",
    "InvalidArgument",
    "InvalidGraph",
    "InvalidProtobuf",
    "LoraAdapter",
    "ModelLoadCanceled",
    "ModelLoaded",
    "ModelMetadata",
    "NoModel",
    "NoSuchFile",
    "NodeArg",
    "NotImplemented",
    "OrtDevice",
    "OrtEpAssignedNode",
    "OrtEpAssignedSubgraph",
    "OrtExecutionProviderDevicePolicy",
    "OrtMemoryInfo",
    "OrtValue",
    "OrtValueVector",
    "RunOptions",
    "RuntimeException",
    "SessionIOBinding",
    "SessionOptions",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "get_version_string",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
]
