"""Each operator as lazy tensors, by family."""

import importlib
import pkgutil

from clika_core._plugins.kernels import KernelSet
from clika_core.ops._lowerings.registry import lowering


def all_lowerings() -> KernelSet:
    for module in pkgutil.iter_modules(__path__, f"{__name__}."):
        importlib.import_module(module.name)
    return lowering
