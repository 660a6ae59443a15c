"""Linux and macOS."""

import ctypes
import mmap
import os
import stat
import sys
from pathlib import Path
from typing import BinaryIO

#: Whether others may replace or delete a file while it is mapped.
MAPPED_FILES_STAY_FREE = True
_MAP_FIXED = 0x10

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64

register_at_fork = os.register_at_fork


def processor_count() -> int:
    """Of those that this process may use. A Mac's efficiency cores would only hold the others up."""
    if sys.platform == "darwin":
        count, size = ctypes.c_int(), ctypes.c_size_t(ctypes.sizeof(ctypes.c_int))
        _libc.sysctlbyname(
            b"hw.perflevel0.logicalcpu", ctypes.byref(count), ctypes.byref(size), None, ctypes.c_size_t()
        )
        return count.value or os.cpu_count() or 1
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def change_time_ns(file: BinaryIO) -> int:
    """When anything about the file last changed. Setting its other times back does not set this one back."""
    return os.fstat(file.fileno()).st_ctime_ns


def written_at(status: os.stat_result) -> float:
    """The latest time at which the file may have been written, as far as its status tells."""
    return status.st_ctime


def make_private_folder(folder: Path) -> None:
    """Unless it exists. Its parent must."""
    folder.mkdir(0o700, exist_ok=True)


def open_private(path: Path) -> BinaryIO:
    """Open a file for reading, or raise PermissionError if anyone else owns it or could have written it."""
    file = open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb")  # noqa: SIM115
    status = os.fstat(file.fileno())
    if status.st_uid != os.geteuid() or status.st_mode & 0o022 or not stat.S_ISREG(status.st_mode):
        file.close()
        raise PermissionError(f"{path} is not private")
    return file


def map_over(address: int, size: int, file: BinaryIO) -> None:
    """Put the file's pages, read-only, in the place of a mapping."""
    if _libc.mmap(address, size, mmap.PROT_READ, mmap.MAP_SHARED | _MAP_FIXED, file.fileno(), 0) == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def drop_pages(pages: mmap.mmap, start: int, size: int) -> None:
    """Take a range of a mapped file out of this process's resident memory. Reading it again brings it back."""
    pages.madvise(mmap.MADV_DONTNEED, start, size)


def use_utf8_in_pipes() -> None:
    """They follow the locale here, which is what the programs at their other ends expect."""
