"""Windows. `posix.py` has the contracts of these names."""

import ctypes
import functools
import io
import mmap
import os
import sys
from collections.abc import Callable, Iterator
from ctypes import byref, c_size_t, c_ulong, c_void_p
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

assert sys.platform == "win32"
import msvcrt  # noqa: E402

MAPPED_FILES_STAY_FREE = False

_GENERIC_READ, _SHARE_ALL, _OPEN_EXISTING, _OPEN_REPARSE_POINT = 0x80000000, 7, 3, 0x200000
_OWNER_AND_ACCESS_LIST, _FILE_OBJECT, _TOKEN_USER, _BASIC_INFORMATION = 5, 1, 1, 0
#: Writing, appending, changing the access list or the owner, and the two generic rights that include those.
_WRITING_RIGHTS = 0x2 | 0x4 | 0x40000 | 0x80000 | 0x40000000 | 0x10000000
_DENYING_ENTRY = 1
#: The system, the administrators, and whoever owns the file.
_ALWAYS_TRUSTED = "S-1-5-18", "S-1-5-32-544", "S-1-3-4"
_TICKS_BEFORE_1970 = 116_444_736 * 10**9
_THIS_PROCESS = c_void_p(-1)

_kernel, _security = (ctypes.WinDLL(name, use_last_error=True) for name in ("kernel32", "advapi32"))
_kernel.CreateFileW.restype = ctypes.c_ssize_t


def register_at_fork(**handlers: Callable[[], object]) -> None:
    """There are no forks."""


def processor_count() -> int:
    own, every = c_size_t(), c_size_t()
    _kernel.GetProcessAffinityMask(_THIS_PROCESS, byref(own), byref(every))
    # The masks cover one group of 64 processors.
    return own.value.bit_count() if own.value not in (0, every.value) else os.cpu_count() or 1


def change_time_ns(file: BinaryIO) -> int:
    """Python's `st_ctime` is the time of creation here."""
    times = (ctypes.c_int64 * 5)()
    _check(_kernel.GetFileInformationByHandleEx(_handle(file), _BASIC_INFORMATION, times, ctypes.sizeof(times)))
    return (times[3] - _TICKS_BEFORE_1970) * 100


def written_at(status: os.stat_result) -> float:
    return max(status.st_ctime, status.st_mtime)


def make_private_folder(folder: Path) -> None:
    if folder.is_dir():
        return
    entries = "".join(f"(A;OICI;FA;;;{account})" for account in (_user(), *_ALWAYS_TRUSTED[:2]))
    descriptor = c_void_p()
    _check(_security.ConvertStringSecurityDescriptorToSecurityDescriptorW(f"D:P{entries}", 1, byref(descriptor), None))
    attributes = (c_size_t * 3)(3 * ctypes.sizeof(c_size_t), descriptor.value or 0, 0)
    is_made = _kernel.CreateDirectoryW(str(folder), attributes)
    error = ctypes.WinError(ctypes.get_last_error())
    _kernel.LocalFree(descriptor)
    if not is_made and not folder.is_dir():
        raise error


def open_private(path: Path) -> BinaryIO:
    """Unlike Python's own `open`, it lets others delete the file meanwhile."""
    access = c_ulong(_GENERIC_READ), _SHARE_ALL, None, _OPEN_EXISTING, _OPEN_REPARSE_POINT, None
    _check((handle := _kernel.CreateFileW(str(path), *access)) != -1)
    file = open(msvcrt.open_osfhandle(handle, os.O_RDONLY), "rb")  # noqa: SIM115
    if not {_user(), *_ALWAYS_TRUSTED}.issuperset(_writers(file)):
        file.close()
        raise PermissionError(f"{path} is not private")
    return file


def drop_pages(pages: mmap.mmap, start: int, size: int) -> None:
    """Unlocking pages that are not locked takes them out of the working set."""
    part = np.frombuffer(pages, np.uint8)[start : start + size]
    _kernel.VirtualUnlock(c_void_p(part.ctypes.data), c_size_t(part.size))


def use_utf8_in_pipes() -> None:
    """Their default, the ANSI code page, lacks most of the world's letters. A console has no such limit."""
    for stream in sys.stdin, sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper) and not stream.isatty():
            stream.reconfigure(encoding="utf-8")


def _writers(file: BinaryIO) -> Iterator[str | None]:
    """Its owner, and the accounts that may change it. None stands for anyone."""
    owner, entries, descriptor, entry = c_void_p(), c_void_p(), c_void_p(), c_void_p()
    wanted = byref(owner), None, byref(entries), None, byref(descriptor)
    if _security.GetSecurityInfo(_handle(file), _FILE_OBJECT, _OWNER_AND_ACCESS_LIST, *wanted):
        yield None
        return
    try:
        yield _account(owner.value) if owner and entries else None
        position = 0
        while entries and _security.GetAce(entries, position, byref(entry)):
            # An entry has its type in the first byte, its rights in the second word, and then its account.
            start, position = entry.value or 0, position + 1
            head, rights = (ctypes.c_uint32 * 2).from_address(start)
            if head & 0xFF != _DENYING_ENTRY and rights & _WRITING_RIGHTS:
                yield _account(start + 8)
    finally:
        _kernel.LocalFree(descriptor)


@functools.cache
def _user() -> str | None:
    token, answer = c_void_p(), (c_size_t * 32)()
    _check(_security.OpenProcessToken(_THIS_PROCESS, 8, byref(token)))
    try:
        _check(_security.GetTokenInformation(token, _TOKEN_USER, answer, ctypes.sizeof(answer), byref(c_ulong())))
    finally:
        _kernel.CloseHandle(token)
    return _account(answer[0])


def _account(identifier: int | None) -> str | None:
    text = ctypes.c_wchar_p()
    _security.ConvertSidToStringSidW(c_void_p(identifier), byref(text))
    account = text.value
    _kernel.LocalFree(text)
    return account


def _handle(file: BinaryIO) -> c_void_p:
    return c_void_p(msvcrt.get_osfhandle(file.fileno()))


def _check(succeeded: Any) -> None:
    if not succeeded:
        raise ctypes.WinError(ctypes.get_last_error())
