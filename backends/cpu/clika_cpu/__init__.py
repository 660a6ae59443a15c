"""The CPU backend: numpy kernels for every operator, and a JIT compiler for speed."""

from collections.abc import Iterable

from clika_core import hookimpl
from clika_core.backend import Backend, Kernel, PartitionCompiler, WeightPacker
from clika_cpu.device import CpuDevice

CLIKA_HOOK_VERSION = 1


@hookimpl
def clika_backends() -> Iterable[Backend]:
    return [Backend("cpu", lambda: [CpuDevice()])]


@hookimpl
def clika_kernels(backend: str) -> Iterable[Kernel]:
    if backend != "cpu":
        return []
    from clika_cpu.kernels import all_kernels

    return all_kernels()


@hookimpl
def clika_weight_packers(backend: str) -> Iterable[WeightPacker]:
    if backend != "cpu":
        return []
    from clika_cpu.jit.packing import PACKERS

    return PACKERS


@hookimpl
def clika_partition_compilers(backend: str) -> Iterable[PartitionCompiler]:
    if backend != "cpu":
        return []
    from clika_cpu.jit.compiler import compiler_for
    from clika_cpu.jit.target import Target
    from clika_cpu.jit.trees import tree_compiler_for

    return [compiler_for(Target.host()), tree_compiler_for(Target.host())]
