"""Finds every platform's devices, and reads their limits."""

from __future__ import annotations

import sys

import pyopencl as cl

from clika_core import ClikaError, Status
from clika_core.gpu import OPENCL, Target
from clika_opencl.device import OpenCLDevice
from clika_opencl.programs import compile_text

_ADVICE = (
    "install your GPU vendor's OpenCL driver, or PoCL to run on the CPU: "
    "apt install pocl-opencl-icd, or pip install 'pyopencl[pocl]'"
)
MOST_THREADS = 256


def find_devices() -> list[OpenCLDevice]:
    usable: list[cl.Device] = []
    problems = []
    try:
        platforms = cl.get_platforms()
    except cl.Error as error:
        raise ClikaError(Status.UNAVAILABLE, f"no OpenCL driver was found ({error}); {_ADVICE}") from error
    for platform in platforms:
        try:
            found = platform.get_devices()
        except cl.Error as error:
            problems.append(f"{platform.name} lists no devices: {error}")
            continue
        for native in found:
            if problem := _problem_of(native):
                problems.append(f"{native.name.strip()} {problem}")
            else:
                usable.append(native)
    if not usable:
        raise ClikaError(Status.UNAVAILABLE, f"no OpenCL device can be used: {'; '.join([*problems, _ADVICE])}")
    # The best comes first, whatever order the drivers are listed in.
    usable.sort(key=priority_of, reverse=True)
    return [OpenCLDevice(native, i, target_of(native), priority_of(native)) for i, native in enumerate(usable)]


def priority_of(native: cl.Device) -> int:
    """Only a discrete GPU ranks above clika's own CPU backend, to which an integrated one may well lose.

    A simulator claims to be of every type.
    """
    is_gpu, is_cpu = bool(native.type & cl.device_type.GPU), bool(native.type & cl.device_type.CPU)
    if is_gpu and not is_cpu:
        return -1 if native.host_unified_memory else 10
    return -3 if is_gpu else -2


def target_of(native: cl.Device) -> Target:
    threads = min(MOST_THREADS, native.max_work_group_size, native.max_work_item_sizes[0])
    is_cpu = native.type & cl.device_type.CPU and not native.type & cl.device_type.GPU
    return Target(
        dialect=OPENCL,
        threads=1 << (threads.bit_length() - 1),
        local_memory=native.local_mem_size,
        parameter_bytes=native.max_parameter_size,
        largest_buffer=native.max_mem_alloc_size,
        compute_units=native.max_compute_units,
        has_float64="cl_khr_fp64" in native.extensions.split(),
        has_small_types=True,
        vector_width=min(max(native.native_vector_width_float, 4), 16) if is_cpu else 0,
    )


def _problem_of(native: cl.Device) -> str | None:
    if not native.available or not native.compiler_available:
        return "is not available, or has no compiler"
    if native.version.startswith(("OpenCL 1.0", "OpenCL 1.1")):
        return f"has {native.version}, and clika needs 1.2"
    if native.profile != "FULL_PROFILE" and "cles_khr_int64" not in native.extensions.split():
        return "has no 64-bit integers"
    if bool(native.endian_little) != (sys.byteorder == "little"):
        return "does not have the host's byte order"
    if native.version.endswith("-generic"):  # PoCL's word for a CPU that is newer than its LLVM.
        try:
            compile_text(cl.Context([native]), native, "__kernel void probe(void) {}", [])
        except cl.Error:
            return f"cannot compile, as PoCL {native.driver_version} does not know this CPU (Debian's build may)"
    return None
