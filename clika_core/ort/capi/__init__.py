"""Where ONNX Runtime keeps its exception classes."""

from clika_core.ort.capi import onnxruntime_pybind11_state

__all__ = ["onnxruntime_pybind11_state"]
