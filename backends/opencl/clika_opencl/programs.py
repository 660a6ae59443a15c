"""Builds OpenCL programs, through the disk cache."""

from __future__ import annotations

import contextlib

import pyopencl as cl

from clika_core.backend import DiskCache

_CACHE = DiskCache("opencl")


def build_program(context: cl.Context, device: cl.Device, text: str) -> cl.Program:
    # Without the second option, a division may be off by 2.5 units in the last place.
    is_exact = device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
    options = ["-w", "-cl-fp32-correctly-rounded-divide-sqrt"] if is_exact else ["-w"]
    if "cl_khr_fp64" not in device.extensions.split():
        options.append("-cl-single-precision-constant")  # Some compilers refuse even a literal of type double.
    key = "\n".join([device.platform.version, device.name, device.version, device.driver_version, *options, text])
    if binary := _CACHE.get(key):
        with contextlib.suppress(cl.Error):  # A driver may reject what an earlier build of itself made.
            return cl.Program(context, [device], [binary]).build(options, [device])
    program = compile_text(context, device, text, options)
    _CACHE.put(key, program.binaries[program.devices.index(device)])
    return program


def compile_text(context: cl.Context, device: cl.Device, text: str, options: list[str]) -> cl.Program:
    """Without PyOpenCL's own disk cache, which has no bound on its size."""
    return cl.Program(context, text).build(options, [device], cache_dir=False)  # type: ignore[arg-type]
