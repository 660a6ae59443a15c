"""Execution providers are clika's backends: `cuda` is CUDAExecutionProvider, and so on."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from clika_core._errors import ClikaError
from clika_core._plugins.placement import Device
from clika_core._plugins.registry import installed
from clika_core.ort._errors import translated

Providers = Sequence[str | tuple[str, Mapping[str, Any]]]

_SUFFIX = "ExecutionProvider"
_CPU = f"CPU{_SUFFIX}"
_SPELLINGS = {"opencl": "OpenCL"}


def get_available_providers() -> list[str]:
    """The backends with a device that is preferred to the CPU, the best first, and then the CPU."""
    preferred = [device for device in installed().survey()[0] if device.auto_priority > 0]
    preferred.sort(key=lambda device: -device.auto_priority)
    return list(dict.fromkeys([*map(_provider_of, preferred), _CPU]))


def get_device() -> str:
    """Clients take "GPU" to mean that CUDA can be used."""
    return "GPU" if f"CUDA{_SUFFIX}" in get_available_providers() else "CPU"


def choose(
    providers: Providers | None, options: Sequence[Mapping[str, Any]] | None
) -> tuple[Device, dict[str, dict[str, str]]]:
    """The device of the first provider that can be used, and the options of that provider and of the CPU."""
    for name, settings in _with_options(providers or (), options):
        index = f":{settings['device_id']}" if "device_id" in settings and name != _CPU else ""
        try:
            device, _ = installed().resolve(name.removesuffix(_SUFFIX).lower() + index)
        except ClikaError as error:
            warnings.warn(f"{name} is not available, so the next provider is used: {error}", stacklevel=3)
        else:
            return device, {_provider_of(device): {key: str(value) for key, value in settings.items()}, _CPU: {}}
    return device_named("cpu", 0), {_CPU: {}}


def device_named(device_type: str, device_id: int) -> Device:
    with translated():
        return installed().resolve("cpu" if device_type == "cpu" else f"{device_type}:{device_id}")[0]


def _provider_of(device: Device) -> str:
    return _SPELLINGS.get(device.backend, device.backend.upper()) + _SUFFIX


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
