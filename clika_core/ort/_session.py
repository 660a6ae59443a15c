"""InferenceSession over a ModelGraph."""

from __future__ import annotations

import functools
import itertools
import os
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from clika_core._errors import ClikaError, Status
from clika_core._runtime import tensors
from clika_core._stopping import Stop
from clika_core._types import ExecutionOptions
from clika_core.ort import _descriptions as descriptions
from clika_core.ort._binding import IOBinding
from clika_core.ort._descriptions import ModelMetadata, NodeArg, OrtEpAssignedNode, OrtEpAssignedSubgraph
from clika_core.ort._errors import Fail, InvalidArgument, MissingInput, translate, translated
from clika_core.ort._loading import load_graph
from clika_core.ort._options import OrtExecutionProviderDevicePolicy as Policy
from clika_core.ort._options import RunOptions, SessionOptions
from clika_core.ort._profiling import Profile
from clika_core.ort._providers import (
    OrtDevice,
    OrtMemoryInfo,
    Providers,
    choose,
    get_available_providers,
    memory_of,
    provider_of,
)
from clika_core.ort._values import OrtValue, unwrapped

_TRACED = ExecutionOptions(trace=True)


class InferenceSession:
    """A model that is ready to run, on the first of `providers` that can be used, or else on the CPU.

    The model is a path or serialized bytes. Other keywords only tune ONNX Runtime, and are accepted. Many threads may
    run one session at once. Every refusal has one of ONNX Runtime's exception classes, and is a ClikaError too.
    """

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
        source = os.fspath(path_or_bytes)
        self._model_path = None if isinstance(source, bytes) else source
        self._sess_options = options = sess_options or SessionOptions()
        self._profile = profile = Profile(options.profile_file_prefix) if options.enable_profiling else None
        self._profiling_start_time_ns = 0 if profile is None else profile.start_time_ns
        placement, self._provider_options = choose(providers or _providers_in(options), provider_options)
        self._graph = load_graph(source, options, placement)
        self._positions = {name: position for position, name in enumerate(self._graph.output_names)}
        self._optional_inputs = {spec.name: None for spec in self._graph.inputs() if spec.kind == "optional"}
        if profile is not None:
            profile.add_span("session_initialization", 0)
            self._write_profile = weakref.finalize(self, profile.write)

    # Clients read these private names of ONNX Runtime's too.
    @functools.cached_property
    def _inputs_meta(self) -> list[NodeArg]:
        return descriptions.node_args(self._graph.inputs(), lambda: self._graph.model.graph.inputs)

    @functools.cached_property
    def _outputs_meta(self) -> list[NodeArg]:
        return descriptions.node_args(self._graph.outputs(), lambda: self._graph.model.graph.outputs)

    @functools.cached_property
    def _model_meta(self) -> ModelMetadata:
        return descriptions.metadata_of(self._graph.model)

    @property
    def _providers(self) -> list[str]:
        return self.get_providers()

    def get_inputs(self) -> list[NodeArg]:
        """The inputs that have no initializer, in order."""
        return list(self._inputs_meta)

    def get_outputs(self) -> list[NodeArg]:
        """The outputs in order, with the shapes that the file declares."""
        return list(self._outputs_meta)

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that have an initializer, which a run may feed or leave out."""
        inputs = self._graph.model.graph.inputs
        return [descriptions.declared_node_arg(value) for value in inputs if value.is_initializer()]

    def get_modelmeta(self) -> ModelMetadata:
        """The producer, descriptions and metadata in the model's file."""
        return self._model_meta

    def get_session_options(self) -> SessionOptions:
        """The options that the session was made with. Changing them does not change the session."""
        return self._sess_options

    def get_providers(self) -> list[str]:
        """The provider that serves, and then the CPU's if that is another."""
        return list(self._provider_options)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        """The options that were given for each of `get_providers()`, as strings."""
        return {name: dict(options) for name, options in self._provider_options.items()}

    def set_providers(
        self, providers: Providers | None = None, provider_options: Sequence[Mapping[str, Any]] | None = None
    ) -> None:
        """Move to the first of these that can be used. If the move fails, the session stays where it is."""
        placement, chosen = choose(providers, provider_options)
        with translated():
            self._graph.to(placement)
        self._provider_options = chosen

    def get_provider_graph_assignment_info(self) -> list[OrtEpAssignedSubgraph]:
        """The optimized graph's nodes, grouped into stretches that run on one provider."""
        placed = zip(self._graph.model.graph, self._graph.placement_report(), strict=True)
        return [
            OrtEpAssignedSubgraph(name, tuple(OrtEpAssignedNode(n.name or "", n.domain, n.op_type) for n, _ in group))
            for name, group in itertools.groupby(placed, lambda pair: provider_of(pair[1].device))
        ]

    def get_input_memory_infos(self) -> list[OrtMemoryInfo]:
        """For each input, the memory in which it needs no copy: that of the session's device."""
        return [memory_of(self._graph.device)] * len(self._graph.input_names)

    def get_output_memory_infos(self) -> list[OrtMemoryInfo]:
        """For each output, the memory in which it is computed: that of the session's device."""
        return [memory_of(self._graph.device)] * len(self._graph.output_names)

    def get_input_epdevices(self) -> list[None]:
        """None for each input, since an OrtEpDevice describes one of ONNX Runtime's own providers."""
        return [None] * len(self._graph.input_names)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Any]:
        """The named outputs, or all of them, as new arrays on the host.

        An input is an array, a nested list, a DLPack tensor or an OrtValue; an optional one may be left out. A wrong
        name, type or shape raises InvalidArgument, which for a missing input is a ValueError too.
        """
        results = self._run(output_names, input_feed, run_options)
        device = self._graph.device
        return results if device.is_host else tensors.to_host(results, device)

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], None],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Queue `run` for one of the session's threads, and return. The inputs must not change until it is done.

        That thread then calls `callback(results, user_data, "")`, or `callback([], user_data, message)` if the run
        failed or was terminated. Only a missing input raises here. The process may exit before then.
        """
        names, feed = list(output_names or ()), dict(input_feed)
        if missing := self._missing(feed):
            raise MissingInput(f"missing input {', '.join(map(repr, missing))}")

        def work() -> None:
            try:
                results, message = self.run(names, feed, run_options), ""
            except Exception as error:  # Whatever went wrong, the caller is waiting for the callback.
                results, message = [], f"{type(error).__name__}: {error}"
            try:
                callback(results, user_data, message)
            except BaseException as error:  # The thread has other runs to serve.
                sys.excepthook(type(error), error, error.__traceback__)

        with translated():
            self._graph._queue.put(work)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        """Like `run`, but the results are OrtValues, which stay on the session's device if any input is there."""
        results = self._run(output_names, input_dict_ort_values, run_options)
        return [OrtValue(result, self._graph.device) for result in results]

    def run_with_ortvaluevector(
        self,
        run_options: RunOptions | None,
        feed_names: Sequence[str],
        feeds: Sequence[OrtValue],
        fetch_names: Sequence[str],
        fetches: list[OrtValue],
        fetch_devices: Sequence[OrtDevice],
    ) -> None:
        """Replace the contents of `fetches` by the outputs in `fetch_names`, each on its device in `fetch_devices`."""
        if len(feed_names) != len(feeds) or len(fetch_names) != len(fetch_devices):
            raise InvalidArgument("there must be one value for each input's name, and one device for each output's")
        results = self.run_with_ort_values(fetch_names, dict(zip(feed_names, feeds, strict=True)), run_options)
        fetches[:] = [result._on(where._device) for result, where in zip(results, fetch_devices, strict=False)]

    def io_binding(self) -> IOBinding:
        """A new binding for this session, with nothing bound."""
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        """Compute the bound outputs from the bound inputs. They are complete on return."""
        iobinding._run(self, run_options)

    def create_ortvalue_from_shape_and_type(
        self, shape: Sequence[int], element_type: Any, device_type: str, device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        """The same as `OrtValue.ortvalue_from_shape_and_type`."""
        return OrtValue.ortvalue_from_shape_and_type(shape, element_type, device_type, device_id)

    def end_profiling(self) -> str:
        """Stop profiling, write the profile and return its file's name; "" if the session is not profiling.

        A profile that is never ended is written when the session goes away.
        """
        was_profiling, self._profile = self._profile is not None, None
        return (self._write_profile() or "") if was_profiling else ""

    def get_profiling_start_time_ns(self) -> int:
        """The `time.time_ns()` from which the profile's times count; 0 without `enable_profiling`."""
        return self._profiling_start_time_ns

    def disable_fallback(self) -> None:
        """Accepted. ONNX Runtime would repeat a failed run on another provider, which clika never does."""

    def enable_fallback(self) -> None:
        """Accepted. A run that fails on a device still raises its error."""

    def get_tuning_results(self) -> list[Any]:
        """An empty list: such results choose among ONNX Runtime's own kernels."""
        return []

    def set_tuning_results(self, results: Sequence[Any], *, error_on_invalid: bool = False) -> None:
        """Accepted, with no effect."""

    def set_ep_dynamic_options(self, options: Mapping[str, str]) -> None:
        """Accepted, with no effect."""

    def release_captured_graph(self, graph_annotation_id: int = 0) -> None:
        """Accepted. clika bounds its own cache of captured graphs, and binds none of them to a caller's buffers."""

    def _run(self, names: Sequence[str] | None, feed: Mapping[str, Any], options: RunOptions | None) -> list[Any]:
        for name in names or ():
            if name not in self._positions:
                raise InvalidArgument(f"the model has no output {name!r}; its outputs are {list(self._positions)}")
        device, profile = self._graph.device, self._profile
        given = self._optional_inputs | {name: unwrapped(value, device) for name, value in feed.items()}
        run: Callable[[Any], list[Any]] = (
            self._graph.run if profile is None else functools.partial(self._run_profiled, profile)
        )
        try:
            results = run(given) if options is None else Stop(None, lambda: options.terminate).run(lambda: run(given))
        except ClikaError as error:
            if error.code is Status.CANCELLED:
                raise Fail("the run was stopped, since its terminate flag is set", error.code) from None
            raise translate(error, MissingInput if self._missing(feed) else InvalidArgument) from None
        return [results[self._positions[name]] for name in names] if names else results

    def _run_profiled(self, profile: Profile, given: Mapping[str, Any]) -> list[Any]:
        start = profile.now()
        results = self._graph.run(given, options=_TRACED)
        profile.add_run(start, self._graph.executor.trace or {}, self.get_providers()[0])
        return results

    def _missing(self, feed: Mapping[str, Any]) -> list[str]:
        return [name for name in self._graph.input_names if name not in feed and name not in self._optional_inputs]


def _providers_in(options: SessionOptions) -> Providers:
    if not options._providers and options._policy in (Policy.PREFER_GPU, Policy.MAX_PERFORMANCE):
        return get_available_providers()
    return options._providers
