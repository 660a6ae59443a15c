"""Execution providers are clika's backends: `cuda` is CUDAExecutionProvider, and so on."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import attrs

from clika_core._errors import ClikaError
from clika_core._plugins.placement import Device, Placement
from clika_core._plugins.registry import installed
from clika_core.ort._errors import translated

Providers = Sequence[str | tuple[str, Mapping[str, Any]]]

_SUFFIX = "ExecutionProvider"
_CPU = f"CPU{_SUFFIX}"
_SPELLINGS = {"opencl": "OpenCL"}


@attrs.frozen
class OrtDevice:
    """A device. Get one from `make`."""

    _device: Device

    @staticmethod
    def make(ort_device_name: str, device_id: int, vendor_id: int = -1) -> OrtDevice:
        """By a name such as "cpu" or "cuda". Raises EPFail if the device cannot be used."""
        return OrtDevice(device_named(ort_device_name, device_id))

    def device_id(self) -> int:
        """Its index among the devices of its kind."""
        return self._device.index

    def _get_c_device(self) -> OrtDevice:
        """Clients of ONNX Runtime pass this to `run_with_ortvaluevector`."""
        return self


@attrs.frozen
class OrtMemoryInfo:
    """The memory of one device, as a session describes it. `name` is "Cpu", "Cuda" and so on."""

    name: str
    device_id: int


def get_available_providers() -> list[str]:
    """The backends with a device that is preferred to the CPU, the best first, and then the CPU."""
    preferred = [device for device in installed().survey()[0] if device.auto_priority > 0]
    preferred.sort(key=lambda device: -device.auto_priority)
    return list(dict.fromkeys([*map(provider_of, preferred), _CPU]))


def get_all_providers() -> list[str]:
    """One for each backend that has a device, the CPU last. Unlike `get_available_providers` it omits no slow one."""
    others = [name for name in map(provider_of, installed().survey()[0]) if name != _CPU]
    return list(dict.fromkeys([*others, _CPU]))


def get_device() -> str:
    """Either "GPU", which clients take to mean that CUDA can be used, or "CPU"."""
    return "GPU" if f"CUDA{_SUFFIX}" in get_available_providers() else "CPU"


def choose(
    providers: Providers | None, options: Sequence[Mapping[str, Any]] | None
) -> tuple[Placement, dict[str, dict[str, str]]]:
    """The device or stream of the first provider that can be used, and the options of that provider and of the CPU."""
    for name, settings in _with_options(providers or (), options):
        index = f":{settings['device_id']}" if "device_id" in settings and name != _CPU else ""
        try:
            device, _ = installed().resolve(name.removesuffix(_SUFFIX).lower() + index)
        except ClikaError as error:
            warnings.warn(f"{name} is not available, so the next provider is used: {error}", stacklevel=3)
        else:
            chosen = {provider_of(device): {key: str(value) for key, value in settings.items()}, _CPU: {}}
            return _placement(device, settings), chosen
    return device_named("cpu", 0), {_CPU: {}}


def _placement(device: Device, settings: Mapping[str, Any]) -> Placement:
    """A caller who names a stream relies on it to order the runs with other work."""
    if device.backend != "cuda" or not (address := int(settings.get("user_compute_stream", 0))):
        return device
    with translated():
        return device.stream(SimpleNamespace(cuda_stream=address))


def device_named(device_type: str, device_id: int) -> Device:
    backend = device_type.lower()
    with translated():
        return installed().resolve("cpu" if backend == "cpu" else f"{backend}:{device_id}")[0]


def provider_of(device: Device | str) -> str:
    backend = str(device).partition(":")[0]
    return _SPELLINGS.get(backend, backend.upper()) + _SUFFIX


def memory_of(device: Device) -> OrtMemoryInfo:
    return OrtMemoryInfo(device.backend.capitalize(), device.index)


def _with_options(
    providers: Providers, options: Sequence[Mapping[str, Any]] | None
) -> list[tuple[str, Mapping[str, Any]]]:
    if isinstance(providers, str):
        providers = [providers]
    if options and (len(options) != len(providers) or not all(isinstance(name, str) for name in providers)):
        raise ValueError("provider_options needs one dict for each provider, and providers must then be plain names")
    pairs: list[Any] = [
        (entry, options[i] if options else {}) if isinstance(entry, str) else entry for i, entry in enumerate(providers)
    ]
    for pair in pairs:
        if not isinstance(pair, tuple | list) or len(pair) != 2 or not isinstance(pair[1], Mapping):
            raise ValueError(f"a provider is a name, or a name and a dict of options, not {pair!r}")
    return pairs
