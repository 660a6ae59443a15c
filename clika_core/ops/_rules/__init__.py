"""The shape rules, by family. An operator without one gets its facts from ONNX's own inference."""

import functools
import importlib
import pkgutil

from clika_core._plugins.kernels import Kernel
from clika_core.ops._context import rule


@functools.cache
def all_rules() -> dict[str, Kernel]:
    for module in pkgutil.iter_modules(__path__, f"{__name__}."):
        importlib.import_module(module.name)
    return {entry.operator: entry for entry in rule}
