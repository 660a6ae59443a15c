"""Which of ONNX Runtime's packages this stands in for."""

from clika_core.ort._settings import VERSION

package_name = "onnxruntime"
__version__ = VERSION
