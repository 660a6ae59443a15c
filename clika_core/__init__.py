"""clika, an ONNX inference runtime. Use it as `import clika_core as clika`."""

import importlib
from typing import TYPE_CHECKING, Any

from clika_core._errors import ClikaError, Status
from clika_core._loading import load, load_compiled
from clika_core._plugins.hooks import hookimpl
from clika_core._plugins.placement import Device, Placement, Stream
from clika_core._plugins.registry import devices
from clika_core._runtime.model_graph import ModelGraph
from clika_core._types import CompileOptions, ExecutionOptions, Layout, TensorSpec

if TYPE_CHECKING:
    from clika_core._frontend.model.graph import Graph
    from clika_core._onnx_model import OnnxModel
    from clika_core._optimizer.options import OptimizeOptions
    from clika_core._optimizer.report import OptimizeReport
    from clika_core._runtime.executor import Executor
    from clika_core._runtime.state.state import State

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
    "State",
    "Status",
    "Stream",
    "TensorSpec",
    "devices",
    "hookimpl",
    "load",
    "load_compiled",
]

# Importing ONNX takes longer than a whole warm start, so the names that a start does not need wait for their first use.
_LAZY_MODULES = {
    "Executor": "_runtime.executor",
    "Graph": "_frontend.model.graph",
    "OnnxModel": "_onnx_model",
    "OptimizeOptions": "_optimizer.options",
    "OptimizeReport": "_optimizer.report",
    "State": "_runtime.state.state",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_LAZY_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY_MODULES})
