"""Windows. `posix.py` has the same names, with their contracts."""

from __future__ import annotations

import ctypes
import os
import sys
import weakref
from collections.abc import Callable
from ctypes import c_size_t, c_void_p
from typing import Any

from clika_cpu.loader.layout import WINDOWS_PREFIX

assert sys.platform == "win32"

_COMMIT_AND_RESERVE, _RELEASE, _READ_WRITE, _EXECUTE_READ = 0x3000, 0x8000, 0x04, 0x20

_kernel, _c_library = ctypes.WinDLL("kernel32", use_last_error=True), ctypes.CDLL("ucrtbase")
_kernel.VirtualAlloc.restype = _kernel.CreateThread.restype = c_void_p

MACHINE = "x86_64" if "AMD64" in sys.version else "other"
#: push rdi; push rsi; mov rdi, rcx; mov rsi, rdx; mov rdx, r8; mov rcx, r9; call what follows; pop rsi; pop rdi; ret
ARGUMENT_ADAPTER = bytes.fromhex("57 56 4889cf 4889d6 4c89c2 4c89c9 e803000000 5e 5f c3")


def register_at_fork(**handlers: Callable[[], object]) -> None:
    """There are no forks."""


def anonymous_pages(size: int) -> Any:
    """Python's anonymous mappings are shared sections here, which can never become executable."""
    if not 0 < size < sys.maxsize or not (address := allocate_for_ever(size)):
        raise ctypes.WinError(ctypes.get_last_error())
    pages = (ctypes.c_char * size).from_address(address)
    weakref.finalize(pages, _kernel.VirtualFree, c_void_p(address), c_size_t(0), _RELEASE).atexit = False
    return pages


def allocate_for_ever(size: int) -> int:
    return _kernel.VirtualAlloc(None, c_size_t(size), _COMMIT_AND_RESERVE, _READ_WRITE) or 0


def make_executable(address: int, size: int) -> None:
    if not _kernel.VirtualProtect(c_void_p(address), c_size_t(size), _EXECUTE_READ, ctypes.byref(ctypes.c_ulong())):
        raise ctypes.WinError(ctypes.get_last_error())
    _kernel.FlushInstructionCache(c_void_p(-1), c_void_p(address), c_size_t(size))


def c_function(name: str) -> int:
    """A name without the prefix is one that LLVM added, and that it would call as Linux does."""
    if (plain := name.removeprefix(WINDOWS_PREFIX)) == name:
        raise AttributeError(name)
    return ctypes.cast((_kernel if plain[0].isupper() else _c_library)[plain], c_void_p).value or 0


def start_native_thread(function: int, argument: int, mutex: int, condition: int) -> None:
    """Zeros are a valid lock and condition."""
    if thread := _kernel.CreateThread(None, c_size_t(0), c_void_p(function), c_void_p(argument), 0, None):
        _kernel.CloseHandle(c_void_p(thread))


def processor_count() -> int:
    return os.cpu_count() or 1


def arm_features() -> set[str]:
    return set()
