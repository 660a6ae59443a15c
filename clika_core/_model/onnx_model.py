"""OnnxModel: an ONNX file in memory, and the way from it to a ModelGraph."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from clika_core._files.reading import Source, read_model
from clika_core._model.preparation import prepare
from clika_core._plugins.placement import Placement
from clika_core._runtime.model_graph import ModelGraph
from clika_core._types import CompileOptions


class OnnxModel:
    def __init__(self, model: ir.Model) -> None:
        self._model = model

    @classmethod
    def open(cls, source: Source) -> OnnxModel:
        return cls(read_model(source))

    def compile(self, options: CompileOptions = CompileOptions()) -> ModelGraph:
        return ModelGraph(prepare(self._model, options.outputs), options)


def load(
    source: Source, device: Placement | str = "cpu", *, optimize: bool = True, **compile_options: Any
) -> ModelGraph:
    options = CompileOptions(**compile_options)
    graph = ModelGraph(prepare(read_model(source), options.outputs, may_change=True), options)
    if optimize:
        graph.optimize()
    graph.to(device)
    graph.finalize()
    return graph
