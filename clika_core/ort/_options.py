"""The options of a session and of a run."""

from __future__ import annotations

import enum
import operator
import posixpath
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import attrs

from clika_core.ort._errors import InvalidArgument, refuse
from clika_core.ort._values import OrtValue

_ADAPTERS = "adapters are in ONNX Runtime's own format; feed their weights as inputs of the model instead"
_EP_DEVICES = "OrtEpDevice describes ONNX Runtime's own providers; pass `providers` to the session instead"


class GraphOptimizationLevel(enum.IntEnum):
    """`ORT_DISABLE_ALL` turns clika's transforms off. Each of the other levels runs them all."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    """Accepted, with no effect: clika runs one layer at a time, on all its threads."""

    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(enum.IntEnum):
    """Accepted, with no effect: clika chooses the order of the nodes."""

    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


class OrtExecutionProviderDevicePolicy(enum.IntEnum):
    """`PREFER_GPU` and `MAX_PERFORMANCE` choose the best available provider. The others choose the CPU."""

    DEFAULT = 0
    PREFER_CPU = 1
    PREFER_NPU = 2
    PREFER_GPU = 3
    MAX_PERFORMANCE = 4
    MAX_EFFICIENCY = 5
    MIN_OVERALL_POWER = 6


class LoraAdapter:
    """Making one raises NotImplemented."""

    def __init__(self) -> None:
        refuse("LoraAdapter", _ADAPTERS)


class _Entries(dict[str, str]):
    def __missing__(self, key: str) -> str:
        raise RuntimeError(f"there is no configuration entry {key!r}")


@attrs.define(kw_only=True, eq=False)
class _Options:
    logid: str = ""
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    _entries: _Entries = attrs.field(factory=_Entries, init=False)


@attrs.define
class ModelEdits:
    """What a session's options change in the model that it loads."""

    sizes_by_name: dict[str, int] = attrs.Factory(dict)
    #: The denotations are in lower case.
    sizes_by_denotation: dict[str, int] = attrs.Factory(dict)
    shared_initializers: dict[str, OrtValue] = attrs.Factory(dict)
    external_initializers: dict[str, OrtValue] = attrs.Factory(dict)
    external_files: dict[str, memoryview] = attrs.Factory(dict)

    def __bool__(self) -> bool:
        return any(attrs.astuple(self, recurse=False))


@attrs.define(kw_only=True, eq=False)
class SessionOptions(_Options):
    """How a session loads its model. A session reads them once, when it is made.

    The first five fields have an effect. The others tune what clika decides for itself, and can only be read back.
    """

    intra_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    optimized_model_filepath: str = ""
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    inter_op_num_threads: int = 0
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    _edits: ModelEdits = attrs.field(factory=ModelEdits, init=False)
    _providers: list[tuple[str, Mapping[str, Any]]] = attrs.field(factory=list, init=False)
    _policy: OrtExecutionProviderDevicePolicy | None = attrs.field(default=None, init=False)
    _is_load_cancelled: bool = attrs.field(default=False, init=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        """Set a key. Those that do more than tune either work, or are refused by name when a session is made."""
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        """The value of a key. Raises RuntimeError if it was not set."""
        return self._entries[key]

    def add_free_dimension_override_by_name(self, name: str, size: int, /) -> None:
        """Fix the size of every input axis of this name. Runs with another size are then refused."""
        self._edits.sizes_by_name[name] = operator.index(size)

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int, /) -> None:
        """Fix the size of every input axis with this denotation, such as "DATA_BATCH", in upper or lower case."""
        self._edits.sizes_by_denotation[denotation.lower()] = operator.index(size)

    def add_initializer(self, name: str, value: OrtValue, /) -> None:
        """Use `value` for the initializer of this name, if the model has one.

        The type must be the initializer's. The memory is shared, so it must not change while a session lives.
        """
        _add_values(self._edits.shared_initializers, [name], [value])

    def add_external_initializers(self, names: Sequence[str], values: Sequence[OrtValue], /) -> None:
        """Use a copy of each value for the initializer of its name, whose data file is then not needed.

        The model must have each initializer, with the value's type and shape.
        """
        _add_values(self._edits.external_initializers, names, values)

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[Any], lengths: Sequence[int], /
    ) -> None:
        """Use a copy of the first `length` bytes of each buffer for the external data file of its name."""
        if not len(names) == len(buffers) == len(lengths):
            raise InvalidArgument("there must be one buffer and one length for each file name")
        for name, buffer, length in zip(names, buffers, lengths, strict=True):
            contents = memoryview(buffer).cast("B")
            if not 0 <= length <= len(contents):
                raise InvalidArgument(f"the buffer for {name!r} has {len(contents)} bytes, not {length}")
            self._edits.external_files[posixpath.normpath(name.replace("\\", "/"))] = contents[:length]

    def add_provider(self, name: str, options: Mapping[str, str], /) -> None:
        """Add a provider to those that a session tries if it is given no `providers` of its own."""
        self._providers.append((name, dict(options)))

    def set_provider_selection_policy(self, policy: OrtExecutionProviderDevicePolicy, /) -> None:
        """Choose by this policy if no provider is named, here or to the session."""
        self._policy = OrtExecutionProviderDevicePolicy(policy)

    def has_providers(self) -> bool:
        """Whether a provider was added or a policy set."""
        return bool(self._providers) or self._policy is not None

    def set_load_cancellation_flag(self, cancel: bool, /) -> None:
        """While this is set, making a session raises ModelLoadCanceled: at once, or when a load in progress ends."""
        self._is_load_cancelled = cancel

    def register_custom_ops_library(self, path: str, /) -> NoReturn:
        """Raises NotImplemented."""
        advice = "register its operators with clika_core.ops.register_operator instead"
        refuse("register_custom_ops_library", f"{str(path)!r} is built against ONNX Runtime's binaries; {advice}")

    def add_provider_for_devices(self, devices: Sequence[Any], options: Mapping[str, str], /) -> NoReturn:
        """Raises NotImplemented."""
        refuse("add_provider_for_devices", _EP_DEVICES)

    def set_provider_selection_policy_delegate(self, delegate: Any, /) -> NoReturn:
        """Raises NotImplemented."""
        refuse("set_provider_selection_policy_delegate", _EP_DEVICES)

    def set_ep_context_data_read_func(self, read_func: Any, max_data_size: int) -> NoReturn:
        """Raises NotImplemented."""
        refuse("set_ep_context_data_read_func", "an EPContext holds code for ONNX Runtime's own providers")

    def clear_ep_context_data_read_func(self) -> None:
        """There is nothing to clear, since no such function can be set."""


def _add_values(known: dict[str, OrtValue], names: Sequence[str], values: Sequence[OrtValue]) -> None:
    if len(names) != len(values):
        raise InvalidArgument(f"there are {len(names)} names of initializers, but {len(values)} values")
    for name, value in zip(names, values, strict=True):
        if not isinstance(value, OrtValue) or not value.is_tensor():
            raise InvalidArgument(f"the initializer {name!r} must be a tensor's OrtValue, not {type(value).__name__}")
        if name in known:
            raise InvalidArgument(f"a value for the initializer {name!r} has already been added")
        known[name] = value


@attrs.define(kw_only=True, eq=False)
class RunOptions(_Options):
    """Setting `terminate`, from any thread, stops the runs with these options: they raise Fail until it is cleared.

    The other fields can only be read back.
    """

    terminate: bool = False
    only_execute_path_to_fetches: bool = False

    def add_run_config_entry(self, key: str, value: str) -> None:
        """Set a key. Those of a run only tune ONNX Runtime, so none has an effect."""
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        """The value of a key. Raises RuntimeError if it was not set."""
        return self._entries[key]

    def add_active_adapter(self, adapter: Any, /) -> NoReturn:
        """Raises NotImplemented."""
        refuse("add_active_adapter", _ADAPTERS)
