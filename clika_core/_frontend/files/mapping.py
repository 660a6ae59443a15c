"""Files mapped into memory, so that weights cost nothing until they are read."""

from __future__ import annotations

import contextlib
import mmap
import os
import shutil
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.lib.array_utils import byte_bounds

from clika_core._cache import scratch_file
from clika_core._errors import ClikaError, Status
from clika_core._system import system
from clika_core._types import Array

# A smaller file is read whole, and may then be overwritten freely.
MIN_MAPPED_BYTES = 1 << 20
_COPIED_AT_ONCE = 8 << 20


class MappedFile(mmap.mmap):
    """A read-only mapping that remembers the state in which it found its file.

    Python's own mappings hold a descriptor each, and a model may have a thousand data files. So this one starts as
    anonymous memory, and the file is mapped over that.
    """

    #: None once the mapping is of a private copy.
    path: Path | None
    opened: os.stat_result

    def check_unchanged(self) -> None:
        """Refuse a file that was written to: its pages now hold other weights, or fault when touched."""
        if self._was_rewritten():
            raise ClikaError(
                Status.FAILED_PRECONDITION,
                f"{self.path} was truncated or rewritten after the model was opened, and its weights are read "
                "from that file: open the model again. To update a file that is in use, rename a new one over it",
            )

    def detach(self) -> None:
        """Map a nameless copy in the file's place, so that the file may change. Without room for one, do nothing."""
        if self.path is None:
            return
        with contextlib.suppress(OSError), scratch_file() as copy, memoryview(self) as contents:
            if shutil.disk_usage(copy.fileno()).free < 2 * len(self):
                return
            for start in range(0, len(self), _COPIED_AT_ONCE):
                copy.write(contents[start : start + _COPIED_AT_ONCE])
                self.drop_pages(start, min(start + _COPIED_AT_ONCE, len(self)))
            copy.flush()
            self.check_unchanged()
            self.show(copy)
            self.path = None

    def show(self, file: BinaryIO) -> None:
        """Put the file's pages at this mapping's address, where the arrays over it go on finding them."""
        system.map_over(self.address, len(self), file)

    @property
    def address(self) -> int:
        return byte_bounds(np.frombuffer(self, np.uint8))[0]

    def drop_pages(self, start: int, stop: int) -> None:
        """Take a range out of this process's resident memory. Reading it again brings it back."""
        start -= start % mmap.PAGESIZE
        if start < stop:
            system.drop_pages(self, start, stop - start)

    def _was_rewritten(self) -> bool:
        if self.path is None:
            return False
        try:
            now = self.path.stat()
        except OSError:
            return False  # The mapping keeps a deleted file's contents.
        if not os.path.samestat(now, self.opened):
            return False
        return (now.st_size, now.st_mtime_ns) != (self.opened.st_size, self.opened.st_mtime_ns)


Contents = bytes | MappedFile


def open_contents(path: Path) -> Contents:
    """The bytes of a file, mapped if they are many."""
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        if status.st_size < MIN_MAPPED_BYTES:
            return file.read()
        if not system.MAPPED_FILES_STAY_FREE:
            return _private_copy(file)
        mapped = MappedFile(-1, status.st_size, mmap.MAP_PRIVATE, mmap.PROT_READ)
        mapped.show(file)
    mapped.path, mapped.opened = path.resolve(), status
    return mapped


def _private_copy(file: BinaryIO) -> Contents:
    """So that the file may be replaced or deleted. Without room on the disk, the copy is in memory."""
    with contextlib.suppress(OSError), scratch_file() as copy:
        shutil.copyfileobj(file, copy, _COPIED_AT_ONCE)
        copy.flush()
        mapped = MappedFile(copy.fileno(), 0, access=mmap.ACCESS_READ)
        mapped.path = None
        return mapped
    file.seek(0)
    return file.read()


def file_behind(owner: object) -> MappedFile | None:
    """The mapping that an array or a memoryview is a view of."""
    while owner is not None and not isinstance(owner, MappedFile):
        owner = owner.obj if isinstance(owner, memoryview) else getattr(owner, "base", None)
    return owner


def is_file_backed(array: Array) -> bool:
    return file_behind(array) is not None


def drop_pages(array: Array) -> None:
    """Take a file-backed array out of resident memory; it stays readable. Other arrays are left alone."""
    if (file := file_behind(array)) is not None and array.size:
        low, high = byte_bounds(array)
        file.drop_pages(low - file.address, high - file.address)


def check_unchanged(array: Array) -> None:
    """Raise FAILED_PRECONDITION if the file behind the array was truncated or rewritten in place."""
    if (file := file_behind(array)) is not None:
        file.check_unchanged()
