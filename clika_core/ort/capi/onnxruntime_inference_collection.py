"""The classes that ONNX Runtime writes in Python."""

from clika_core.ort._binding import IOBinding
from clika_core.ort._providers import OrtDevice
from clika_core.ort._session import InferenceSession
from clika_core.ort._values import OrtValue

#: In ONNX Runtime it is the base class, which clients name in annotations and type checks.
Session = InferenceSession

__all__ = ["IOBinding", "InferenceSession", "OrtDevice", "OrtValue", "Session"]
