"""A plugin that offers the OpenCL device again as "tiled" and "cramped", generating the code that GPUs would get."""

import attrs

import clika_opencl
from clika_core import hookimpl
from clika_core.backend import Backend

_LIMITS = {
    "tiled": {"threads": 256, "local_memory": 32 << 10, "compute_units": 8},
    "cramped": {"threads": 16, "local_memory": 2 << 10, "parameter_bytes": 256, "has_float64": False},
}


def _devices(name):
    (backend,) = clika_opencl.clika_backends()
    device = backend.devices()[0]
    device.backend, device.auto_priority = name, -3
    device.target = attrs.evolve(device.target, vector_width=0, **_LIMITS[name])
    return [device]


@hookimpl
def clika_backends():
    return [Backend(name, lambda name=name: _devices(name)) for name in _LIMITS]


@hookimpl
def clika_partition_compilers(backend):
    return clika_opencl.clika_partition_compilers("opencl") if backend in _LIMITS else []


@hookimpl
def clika_kernels(backend):
    return clika_opencl.clika_kernels("opencl") if backend in _LIMITS else []


@hookimpl
def clika_weight_packers(backend):
    return clika_opencl.clika_weight_packers("opencl") if backend in _LIMITS else []
