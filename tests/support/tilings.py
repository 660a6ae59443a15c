"""A plugin that offers the OpenCL device again as "tiled", which generates the code that a GPU would get."""

import attrs

import clika_opencl
from clika_core import hookimpl
from clika_core.backend import Backend


def _devices():
    (backend,) = clika_opencl.clika_backends()
    device = backend.devices()[0]
    device.backend, device.auto_priority = "tiled", -4
    device.target = attrs.evolve(device.target, vector_width=0, threads=256, local_memory=32 << 10, compute_units=8)
    return [device]


@hookimpl
def clika_backends():
    return [Backend("tiled", _devices)]


@hookimpl
def clika_partition_compilers(backend):
    return clika_opencl.clika_partition_compilers("opencl") if backend == "tiled" else []


@hookimpl
def clika_kernels(backend):
    return clika_opencl.clika_kernels("opencl") if backend == "tiled" else []


@hookimpl
def clika_weight_packers(backend):
    return clika_opencl.clika_weight_packers("opencl") if backend == "tiled" else []
