"""The part of the disk cache that holds whole graphs: a folder of archives for each key, within a bound on size.

Files are only ever added and unlinked, so a process that has one mapped is never harmed.
"""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from clika_core._cache import cache_folder, make_private_folder
from clika_core._errors import invalid
from clika_core._runtime.storage.archive import Archive
from clika_core._system import system

SECTION = "plans"
BASE = "base"
KEY = re.compile(r"[0-9a-f]{64}")
SIZE_VARIABLE = "CLIKA_CACHE_SIZE"
DEFAULT_MAX_BYTES = 8 << 30
#: Nothing is stored that would leave the disk with less room than this, or than a tenth of its size if that is less.
RESERVED_BYTES = 2 << 30
_DRAFT = "tmp"
#: A draft this old was left by a writer that was killed.
_ABANDONED_SECONDS = 3600


class Usage(NamedTuple):
    last_used: float
    bytes: int
    folder: Path


def max_bytes() -> int:
    if not (text := os.environ.get(SIZE_VARIABLE)):
        return DEFAULT_MAX_BYTES
    if (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([KMGT])i?)?B?", text.strip(), re.IGNORECASE)) is None:
        raise invalid(f"{SIZE_VARIABLE} must be a size such as 500M or 20G, or 0 for no cache of plans, not {text!r}")
    return int(float(match[1]) * 1024 ** " KMGT".index((match[2] or " ").upper()))


def folder_for(key: str) -> Path | None:
    """None if there is to be no cache."""
    root = cache_folder()
    return root / SECTION / key if root is not None and max_bytes() else None


def read(path: Path) -> Archive:
    with system.open_private(path) as file:
        return Archive(file)


def mark_used(folder: Path) -> None:
    with contextlib.suppress(OSError):
        os.utime(folder)


def put(
    path: Path, size: int, write: Callable[[BinaryIO], None], is_current: Callable[[], bool] = lambda: True
) -> None:
    """Have `write` fill a draft, which appears as `path` if its source `is_current`. Of two, the first stays."""
    import tempfile

    make_private_folder(path.parent)
    try:
        if _make_room(size, path.parent):
            with tempfile.NamedTemporaryFile(dir=path.parent, prefix=_DRAFT) as draft:
                draft.truncate(size)  # So that other writers count it in full from the start.
                write(draft.file)  # type: ignore[arg-type]
                if is_current():
                    with contextlib.suppress(FileExistsError):
                        os.link(draft.name, path)
    finally:
        with contextlib.suppress(OSError):
            path.parent.rmdir()  # Only if it is empty.


def remove(folder: Path) -> None:
    import shutil

    shutil.rmtree(folder, ignore_errors=True)


def usages(section: Path) -> list[Usage]:
    """The entries, the least recently used first."""
    found = []
    # The user may have named a folder that holds models of their own, so only what is named like a key is an entry.
    for folder in (path for path in section.iterdir() if KEY.fullmatch(path.name)):
        with contextlib.suppress(OSError):  # Another process is evicting it.
            found.append(Usage(folder.stat().st_mtime, sum(_sizes_in(folder)), folder))
    return sorted(found)


def _sizes_in(folder: Path) -> Iterator[int]:
    for path in folder.iterdir():
        status = path.lstat()
        if path.name.startswith(_DRAFT) and time.time() - status.st_mtime > _ABANDONED_SECONDS:
            path.unlink()
        else:
            yield status.st_size


def _make_room(size: int, own: Path) -> bool:
    """Evict other entries, but none if even all of them would not give room enough."""
    import shutil

    entries, disk = usages(own.parent), shutil.disk_usage(own)
    over_the_bound = sum(entry.bytes for entry in entries) + size - max_bytes()
    excess = max(over_the_bound, size + min(RESERVED_BYTES, disk.total // 10) - disk.free)
    others = [entry for entry in entries if entry.folder != own]
    if excess > sum(entry.bytes for entry in others):
        return False
    for entry in others:
        if excess > 0:
            remove(entry.folder)
            excess -= entry.bytes
    # The room of a file that some process still maps comes back only when that process ends.
    return shutil.disk_usage(own).free - size >= min(RESERVED_BYTES, disk.total // 10)
