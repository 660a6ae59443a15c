"""Opens a compiled file through a copy of it, so that nothing which happens to the file can harm a serving graph."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import shutil
import stat
from pathlib import Path
from typing import BinaryIO

from clika_core._cache import scratch_file
from clika_core._frontend.files.sources import COMPILED_MAGIC
from clika_core._runtime.storage import fingerprints, shelf
from clika_core._runtime.storage.archive import CHUNK_BYTES, Archive, Damaged


def open_checked(path: Path) -> Archive:
    """Every byte is checked, and in the copy that will be used."""
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        is_regular = stat.S_ISREG(status.st_mode)
        if is_regular and (status.st_size <= CHUNK_BYTES or not file.peek().startswith(COMPILED_MAGIC)):
            return _checked(Archive(file))  # It is read into memory, or refused.
        if is_regular and (shared := _shared_copy(file, status)) is not None:
            return shared
        with scratch_file() as copy:
            _copy(file, copy)
            return _checked(Archive(copy))


def _shared_copy(file: BinaryIO, status: os.stat_result) -> Archive | None:
    """A copy in the cache is made once, and all processes map the same pages."""
    identity = fingerprints.identity(file)
    if identity is None or (folder := shelf.folder_for(hashlib.sha256(identity.encode()).hexdigest())) is None:
        return None

    def is_current() -> bool:
        return fingerprints.identity(file) == identity

    with contextlib.suppress(OSError, Damaged):
        if not (folder / shelf.BASE).exists():
            shelf.put(folder / shelf.BASE, status.st_size, functools.partial(_copy, file), is_current)
        shelf.mark_used(folder)
        return _checked(shelf.read(folder / shelf.BASE))
    shelf.remove(folder)
    file.seek(0)
    return None


def _copy(source: BinaryIO, target: BinaryIO) -> None:
    shutil.copyfileobj(source, target, CHUNK_BYTES)
    target.seek(0)


def _checked(archive: Archive) -> Archive:
    archive.check_whole()
    return archive
