"""A toolkit for backends that compile C for an accelerator, shared by OpenCL and CUDA. See docs/devices.md.

A backend subclasses `Accelerator`, and offers `COMPILER`, `KERNELS` and `PACKERS` through its hooks.
"""

from clika_core.gpu._branches import KERNELS
from clika_core.gpu._device import Accelerator
from clika_core.gpu._limits import KernelTooLarge
from clika_core.gpu._program import COMPILER
from clika_core.gpu._steps import Function, LibraryCall, LibraryError, Memory
from clika_core.gpu._target import CUDA, OPENCL, Dialect, Target
from clika_core.gpu._weights import PACKERS

__all__ = [
    "COMPILER",
    "CUDA",
    "KERNELS",
    "OPENCL",
    "PACKERS",
    "Accelerator",
    "Dialect",
    "Function",
    "KernelTooLarge",
    "LibraryCall",
    "LibraryError",
    "Memory",
    "Target",
]
