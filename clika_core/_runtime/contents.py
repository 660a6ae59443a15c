"""What a ModelGraph holds: its model, options and place. A stored model is read only when something needs it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

from clika_core import _forking
from clika_core._errors import ClikaError, Status
from clika_core._plugins.placement import Device, Stream
from clika_core._plugins.registry import installed
from clika_core._runtime.feeds import Interface
from clika_core._runtime.storage.archive import Damaged
from clika_core._runtime.storage.stored_graph import StoredGraph
from clika_core._types import CompileOptions

if TYPE_CHECKING:
    import onnx_ir as ir


class Contents:
    def __init__(self, model: ir.Model | StoredGraph, options: CompileOptions, device: Device) -> None:
        self.stored = model if isinstance(model, StoredGraph) else None
        self.options, self.device = options, device
        self.stream: Stream | None = None
        #: By a constant key, so that threads which race to read the model agree on one.
        self._model: dict[None, ir.Model] = {} if isinstance(model, StoredGraph) else {None: model}
        self._plugins = installed().snapshot()

    def get_model(self) -> ir.Model:
        if None not in self._model and self.stored is not None:
            try:
                with _forking.postponed():
                    self._model.setdefault(None, self.stored.model())
            except Damaged as error:
                message = f"the stored copy of this graph's model is {error}; clear the cache and load it again"
                raise ClikaError(Status.FAILED_PRECONDITION, message) from error
        return self._model[None]

    def set_model(self, model: ir.Model) -> None:
        self._model[None] = model

    @functools.cached_property
    def transforms(self) -> list[Callable[[ir.Model], bool]]:
        return [*self._plugins.transforms()]

    def interface(self) -> Interface:
        return Interface.of(self._model[None].graph) if self._model or self.stored is None else self.stored.interface()

    def specialized_model(self) -> ir.Model:
        """A clone whose inputs have the shapes of the samples."""
        import onnx_ir as ir

        from clika_core._frontend.model.copying import copy_model

        if self.options.sample_inputs is None:
            raise ClikaError(Status.FAILED_PRECONDITION, "specialize needs CompileOptions.sample_inputs")
        model = copy_model(self.get_model())
        samples = Interface.of(model.graph).accept(self.options.sample_inputs, self.device)
        for value in model.graph.inputs:
            if (shape := getattr(samples.get(value.name or ""), "shape", None)) is not None:
                value.shape = ir.Shape(shape)
        return model

    def release(self) -> None:
        """onnx_ir's graphs are cyclic, so the weights would otherwise stay until a full collection."""
        self.stored = None
        for graph in (graph for model in self._model.values() for graph in model.graphs()):
            for value in graph.initializers.values():
                value.const_value = None
