"""The host as a device: its tensors are numpy arrays."""

import platform
from typing import Any

import numpy as np

from clika_core import ClikaError, CompileOptions
from clika_core.backend import Array, Device, Peaks


class CpuDevice(Device):
    is_host = True
    auto_priority = 0

    def __init__(self) -> None:
        super().__init__("cpu", 0, platform.machine())

    def fingerprint(self) -> str | None:
        from clika_cpu.loader import processor

        try:
            return processor.fingerprint()
        except (ClikaError, OSError):  # The system allows no executable memory, or hides /proc.
            return None

    def measure_peaks(self, options: CompileOptions) -> Peaks | None:
        if not options.jit:
            return None
        from clika_cpu.jit.peaks import measure_peaks
        from clika_cpu.loader.workers import usable_threads

        return measure_peaks(usable_threads(options.threads or 1), options.precision)

    def upload(self, array: Array) -> Array:
        return np.array(array, order="C")

    def download(self, tensor: Array) -> Array:
        return np.array(tensor, order="C")

    def adopt(self, tensor: Any) -> Array | None:
        return tensor if isinstance(tensor, np.ndarray) else None

    def copy(self, tensor: Array, into: Array | None = None) -> Array:
        if into is None:
            return np.array(tensor, order="C")
        into[...] = tensor
        return into

    def overlaps(self, first: Array, second: Array) -> bool:
        return bool(np.shares_memory(first, second))
