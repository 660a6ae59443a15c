"""All that the loader asks of the operating system: executable memory, C functions and native threads."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import sys
from collections.abc import Mapping
from typing import Any

from clika_core import ClikaError, Status

_libc = ctypes.CDLL(None, use_errno=True)
_libc.aligned_alloc.restype = ctypes.c_void_p


class MappedCode:
    """Linked code in executable memory, which is freed with this object. It is never writable and executable at once.

    `linked` has the `bytes`, and the offsets by name of its `exports` and of the pointers to its `imports`.
    """

    def __init__(self, linked: Mapping[str, Any]) -> None:
        code = linked["bytes"]
        self._pages = anonymous_pages(max(len(code), 1))
        self._pages[: len(code)] = code
        for name, offset in linked["imports"].items():
            self._pages[offset : offset + 8] = _c_function(name).to_bytes(8, "little")
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._pages))
        _make_executable(self.address, len(self._pages))
        self.exports: dict[str, int] = {name: self.address + offset for name, offset in linked["exports"].items()}


def anonymous_pages(size: int) -> mmap.mmap:
    try:
        return mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"cannot allocate {size} bytes") from error


def require_memory(size: int, purpose: str) -> None:
    """Raise MemoryError unless the limits on this process's memory leave room for that many bytes. None is touched."""
    try:
        anonymous_pages(size).close()
    except MemoryError:
        raise MemoryError(f"{purpose} may need {size >> 20} MB more memory than this process can get") from None


def allocate_for_ever(size: int) -> int:
    """For the workers, which outlive the interpreter's objects."""
    if not (address := _libc.aligned_alloc(ctypes.c_size_t(4096), ctypes.c_size_t(-(-size // 4096) * 4096))):
        raise MemoryError("no memory for the worker threads")
    return address


def keep_for_ever(thing: object) -> None:
    """Not even the interpreter's exit frees it."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))


def start_native_thread(function: int, argument: int, mutex: int, condition: int) -> None:
    """The thread sleeps on `mutex` and `condition`, which are set up here. The system may refuse it."""
    _libc.pthread_mutex_init(ctypes.c_void_p(mutex), None)
    _libc.pthread_cond_init(ctypes.c_void_p(condition), None)
    _libc.pthread_create(ctypes.byref(ctypes.c_void_p()), None, ctypes.c_void_p(function), ctypes.c_void_p(argument))


def processor_count() -> int:
    """Of those that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def _c_function(name: str) -> int:
    try:
        return ctypes.cast(_libc[name], ctypes.c_void_p).value or 0
    except AttributeError:
        message = f"generated code calls {name!r}, which this system's C library lacks"
        raise ClikaError(Status.FAILED_PRECONDITION, message) from None


def _make_executable(address: int, size: int) -> None:
    if _libc.mprotect(ctypes.c_void_p(address), ctypes.c_size_t(size), mmap.PROT_READ | mmap.PROT_EXEC):
        reason = os.strerror(ctypes.get_errno())
        message = f"the system refuses executable memory ({reason}); jit=False runs without generated code"
        raise ClikaError(Status.FAILED_PRECONDITION, message)
    # An ARM core's instruction cache does not follow writes by itself.
    if sys.platform == "darwin":
        _libc.sys_icache_invalidate(ctypes.c_void_p(address), ctypes.c_size_t(size))
    elif os.uname().machine == "aarch64":
        ctypes.CDLL("libgcc_s.so.1")["__clear_cache"](ctypes.c_void_p(address), ctypes.c_void_p(address + size))
