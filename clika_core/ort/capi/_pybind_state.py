"""Another name for `onnxruntime_pybind11_state`, as in ONNX Runtime."""

from clika_core.ort.capi.onnxruntime_pybind11_state import *  # noqa: F403
