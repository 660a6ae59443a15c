"""numpy kernels: the reference for every other path, the constant folder and the fallback."""

import importlib
import pkgutil

from clika_core.backend import KernelSet
from clika_cpu.kernels.registry import kernel


def all_kernels() -> KernelSet:
    """Import every module below this package, so that a new file needs no listing."""
    for module in pkgutil.walk_packages(__path__, f"{__name__}."):
        importlib.import_module(module.name)
    return kernel
