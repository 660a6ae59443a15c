"""clika, an ONNX inference runtime. Use it as `import clika_core as clika`."""

from clika_core import _lazy_sympy  # noqa: F401 (before anything imports onnx_ir)
from clika_core._errors import ClikaError, Status
from clika_core._frontend.model.graph import Graph
from clika_core._frontend.model.onnx_model import OnnxModel, load
from clika_core._frontend.optimizer.options import OptimizeOptions
from clika_core._frontend.optimizer.report import OptimizeReport
from clika_core._plugins.hooks import hookimpl
from clika_core._plugins.placement import Device, Placement, Stream
from clika_core._plugins.registry import devices
from clika_core._runtime.executor import Executor
from clika_core._runtime.model_graph import ModelGraph
from clika_core._types import CompileOptions, ExecutionOptions, Layout, TensorSpec

__version__ = "0.1.0"
__all__ = [
    "ClikaError",
    "CompileOptions",
    "Device",
    "ExecutionOptions",
    "Executor",
    "Graph",
    "Layout",
    "ModelGraph",
    "OnnxModel",
    "OptimizeOptions",
    "OptimizeReport",
    "Placement",
    "Status",
    "Stream",
    "TensorSpec",
    "devices",
    "hookimpl",
    "load",
]
