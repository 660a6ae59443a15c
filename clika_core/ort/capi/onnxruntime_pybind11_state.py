"""ONNX Runtime's exception classes, and OrtValueVector.

They are defined elsewhere, so that they stay the same objects if this module is also imported under `onnxruntime`.
"""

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
from clika_core.ort._values import OrtValueVector

__all__ = [
    "EPFail",
    "EngineError",
    "Fail",
    "InvalidArgument",
    "InvalidGraph",
    "InvalidProtobuf",
    "ModelLoadCanceled",
    "ModelLoaded",
    "NoModel",
    "NoSuchFile",
    "NotImplemented",
    "OrtValueVector",
    "RuntimeException",
]
