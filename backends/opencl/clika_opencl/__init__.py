"""The OpenCL backend, through PyOpenCL. See docs/devices.md."""

from collections.abc import Iterable, Sequence

from clika_core import ClikaError, Status, hookimpl
from clika_core.backend import Backend, Device, Kernel, PartitionCompiler, WeightPacker

CLIKA_HOOK_VERSION = 1


def _devices() -> Sequence[Device]:
    try:
        from clika_opencl.discovery import find_devices
    except ImportError as error:
        message = f"PyOpenCL cannot be imported ({error}); install it with: pip install 'clika[opencl]'"
        raise ClikaError(Status.UNAVAILABLE, message) from error
    return find_devices()


@hookimpl
def clika_backends() -> Iterable[Backend]:
    return [Backend("opencl", _devices)]


@hookimpl
def clika_partition_compilers(backend: str) -> Iterable[PartitionCompiler]:
    if backend != "opencl":
        return []
    from clika_core.gpu import COMPILER

    return [COMPILER]


@hookimpl
def clika_kernels(backend: str) -> Iterable[Kernel]:
    if backend != "opencl":
        return []
    from clika_core.gpu import KERNELS

    return KERNELS


@hookimpl
def clika_weight_packers(backend: str) -> Iterable[WeightPacker]:
    if backend != "opencl":
        return []
    from clika_core.gpu import PACKERS

    return PACKERS
