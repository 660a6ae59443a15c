"""InferenceSession over a ModelGraph."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from clika_core._errors import ClikaError
from clika_core._frontend.model.onnx_model import OnnxModel
from clika_core._runtime import tensors
from clika_core._types import CompileOptions
from clika_core.ort._binding import IOBinding
from clika_core.ort._descriptions import ModelMetadata, NodeArg, metadata_of, node_arg
from clika_core.ort._errors import (
    Fail,
    InvalidArgument,
    InvalidGraph,
    InvalidProtobuf,
    MissingInput,
    translate,
    translated,
)
from clika_core.ort._options import GraphOptimizationLevel, RunOptions, SessionOptions
from clika_core.ort._providers import Providers, choose
from clika_core.ort._values import OrtValue, unwrapped


class InferenceSession:
    """A model that is ready to run, on the first of `providers` that can be used. Other keywords are ignored."""

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes,
        sess_options: SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(path_or_bytes, str | os.PathLike | bytes):
            raise TypeError(f"expected a path or bytes, not {type(path_or_bytes).__name__}")
        self._model_path = None if isinstance(path_or_bytes, bytes) else os.fspath(path_or_bytes)
        self._sess_options = options = sess_options or SessionOptions()
        device, self._provider_options = choose(providers, provider_options)
        with translated(InvalidProtobuf):
            model = OnnxModel.open(path_or_bytes)
        with translated(InvalidGraph):
            threads = options.intra_op_num_threads
            self._graph = model.compile(CompileOptions(threads=threads if threads > 0 else None)).to(device)
            self._describe(model)
            if options.graph_optimization_level != GraphOptimizationLevel.ORT_DISABLE_ALL:
                self._graph.optimize()
            if options.optimized_model_filepath:
                OnnxModel.from_graph(self._graph).save(options.optimized_model_filepath)
            self._graph.finalize()

    def _describe(self, model: OnnxModel) -> None:
        """Before optimizing, so that all is as the file declares it."""
        graph = self._graph.model.graph
        self._inputs_meta = [node_arg(value) for value in graph.inputs if not value.is_initializer()]
        self._overridable_initializers = [node_arg(value) for value in graph.inputs if value.is_initializer()]
        self._outputs_meta = [node_arg(value) for value in graph.outputs]
        self._model_meta = metadata_of(model)
        self._positions = {port.name: position for position, port in enumerate(self._outputs_meta)}
        self._optional_inputs = {port.name: None for port in self._inputs_meta if port.type.startswith("optional")}

    def get_inputs(self) -> list[NodeArg]:
        return list(self._inputs_meta)

    def get_outputs(self) -> list[NodeArg]:
        return list(self._outputs_meta)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return list(self._overridable_initializers)

    def get_modelmeta(self) -> ModelMetadata:
        return self._model_meta

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return list(self._provider_options)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {name: dict(options) for name, options in self._provider_options.items()}

    def set_providers(
        self, providers: Providers | None = None, provider_options: Sequence[Mapping[str, Any]] | None = None
    ) -> None:
        device, chosen = choose(providers, provider_options)
        with translated():
            self._graph.to(device)
        self._provider_options = chosen

    def disable_fallback(self) -> None:
        """ONNX Runtime would repeat a failed run on another provider. clika never does."""

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Any]:
        """The named outputs, or all of them, on the host."""
        results = self._run(output_names, input_feed, run_options)
        device = self._graph.device
        return results if device.is_host else tensors.to_host(results, device)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        results = self._run(output_names, input_dict_ort_values, run_options)
        return [OrtValue(result, self._graph.device) for result in results]

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        iobinding._run(self, run_options)

    def _run(self, names: Sequence[str] | None, feed: Mapping[str, Any], options: RunOptions | None) -> list[Any]:
        if options is not None and options.terminate:
            raise Fail("the run was not started, since its terminate flag is set")
        for name in names or ():
            if name not in self._positions:
                raise InvalidArgument(f"the model has no output {name!r}; its outputs are {list(self._positions)}")
        device = self._graph.device
        given = self._optional_inputs | {name: unwrapped(value, device) for name, value in feed.items()}
        try:
            results = self._graph.run(given)
        except ClikaError as error:
            is_missing = any(port.name not in given for port in self._inputs_meta)
            raise translate(error, MissingInput if is_missing else InvalidArgument) from None
        return [results[self._positions[name]] for name in names] if names else results
