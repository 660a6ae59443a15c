"""Linux and macOS. `windows.py` has the same names."""

from __future__ import annotations

import ctypes
import mmap
import os
import sys
from ctypes import c_size_t, c_void_p
from typing import Any

_AT_HWCAP, _AT_HWCAP2 = 16, 26
#: By LLVM's name for an ARM feature that it does not look for by itself: Linux's bit for it, and Apple's name.
_ARM_FEATURES = {
    "lse": (8, "LSE"),
    "fullfp16": (10, "FP16"),
    "rcpc": (15, "LRCPC"),
    "dotprod": (20, "DotProd"),
    "i8mm": (64 + 13, "I8MM"),
    "bf16": (64 + 14, "BF16"),
}

_libc = ctypes.CDLL(None, use_errno=True)
_libc.aligned_alloc.restype = c_void_p

#: "x86_64", "aarch64", or another that has no generated code.
MACHINE = os.uname().machine.replace("arm64", "aarch64")
#: Machine code that lets a function of up to four integers find them where Linux on x86 puts them.
ARGUMENT_ADAPTER = b""
register_at_fork = os.register_at_fork


def anonymous_pages(size: int) -> Any:
    """A buffer of zeros that starts on a page, and is freed with the object. Raises OSError if there is no room."""
    return mmap.mmap(-1, size, mmap.MAP_PRIVATE)


def allocate_for_ever(size: int) -> int:
    """The address, or 0 if there is no room."""
    return _libc.aligned_alloc(c_size_t(4096), c_size_t(-(-size // 4096) * 4096)) or 0


def make_executable(address: int, size: int) -> None:
    """The pages are never writable and executable at once, so macOS needs no MAP_JIT for them."""
    if _libc.mprotect(c_void_p(address), c_size_t(size), mmap.PROT_READ | mmap.PROT_EXEC):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    # An ARM core's instruction cache does not follow writes by itself.
    if sys.platform == "darwin":
        _libc.sys_icache_invalidate(c_void_p(address), c_size_t(size))
    elif MACHINE == "aarch64":
        ctypes.CDLL("libgcc_s.so.1")["__clear_cache"](c_void_p(address), c_void_p(address + size))


def c_function(name: str) -> int:
    """Its address. Raises AttributeError if there is none."""
    return ctypes.cast(_libc[name], c_void_p).value or 0


def start_native_thread(function: int, argument: int, mutex: int, condition: int) -> None:
    """The thread sleeps on `mutex` and `condition`, which are zeros so far. The system may refuse it."""
    _libc.pthread_mutex_init(c_void_p(mutex), None)
    _libc.pthread_cond_init(c_void_p(condition), None)
    _libc.pthread_create(ctypes.byref(c_void_p()), None, c_void_p(function), c_void_p(argument))


def processor_count() -> int:
    """Of those that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def arm_features() -> set[str]:
    """Those that the system lets programs use, of the ones that LLVM may miss."""
    if sys.platform == "darwin":
        return {name for name, (_, own) in _ARM_FEATURES.items() if any(_sysctl(f"hw.optional.arm.FEAT_{own}"))}
    return features_among(_linux_capabilities())


def features_among(capabilities: int) -> set[str]:
    """From Linux's two words of them, the first in the low 64 bits."""
    return {name for name, (bit, _) in _ARM_FEATURES.items() if capabilities >> bit & 1}


def arm_model() -> list[str]:
    """Words that differ between any two ARM processors for which LLVM would generate different code."""
    if sys.platform == "darwin":
        return [_sysctl("hw.cpufamily").hex(), *sorted(arm_features())]
    with open("/proc/cpuinfo") as file:
        models = {"".join(line.split()) for line in file if line.startswith(("CPU ", "Features", "Hardware"))}
    return [f"{_linux_capabilities():x}", *sorted(models)]


def _linux_capabilities() -> int:
    getauxval = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", _libc))
    return int(getauxval(_AT_HWCAP) | getauxval(_AT_HWCAP2) << 64)


def _sysctl(name: str) -> bytes:
    """Zeros for a name that this version of macOS does not know."""
    answer, size = ctypes.create_string_buffer(8), c_size_t(8)
    _libc.sysctlbyname(name.encode(), answer, ctypes.byref(size), None, c_size_t())
    return answer.raw
