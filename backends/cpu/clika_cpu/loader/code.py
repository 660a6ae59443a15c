"""Memory for generated code, and for what it works on."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Mapping
from typing import Any

from clika_core import ClikaError, Status
from clika_cpu.loader.system import system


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


def anonymous_pages(size: int) -> Any:
    """A buffer of zeros."""
    try:
        return system.anonymous_pages(size)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"cannot allocate {size} bytes") from error


def require_memory(size: int, purpose: str) -> None:
    """Raise MemoryError unless the limits on this process's memory leave room for that many bytes. None is touched."""
    try:
        anonymous_pages(size)
    except MemoryError:
        raise MemoryError(f"{purpose} may need {size >> 20} MB more memory than this process can get") from None


def allocate_for_ever(size: int) -> int:
    """For the workers, which outlive the interpreter's objects."""
    if not (address := system.allocate_for_ever(size)):
        raise MemoryError("no memory for the worker threads")
    return address


def keep_for_ever(thing: object) -> None:
    """Not even the interpreter's exit frees it."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))


@functools.cache
def _c_function(name: str) -> int:
    try:
        return system.c_function(name)
    except AttributeError:
        message = f"generated code calls {name!r}, which this system's C library lacks"
        raise ClikaError(Status.FAILED_PRECONDITION, message) from None


def _make_executable(address: int, size: int) -> None:
    try:
        system.make_executable(address, size)
    except OSError as error:
        message = f"the system refuses executable memory ({error.strerror}); jit=False runs without generated code"
        raise ClikaError(Status.FAILED_PRECONDITION, message) from error
