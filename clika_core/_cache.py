"""The disk cache for compiled code. It is disposable: whatever goes wrong with it, the caller compiles again."""

from __future__ import annotations

import contextlib
import hashlib
import os
from pathlib import Path
from typing import BinaryIO

from clika_core._system import system

MAX_BYTES = 512 << 20
_DIGEST_BYTES = 32


class DiskCache:
    """One section of `$CLIKA_CACHE_DIR`. It holds machine code, so only its owner may have written to it.

    A key must hold everything that shapes its entry. Any number of threads and processes may use a section at once.
    """

    def __init__(self, section: str, max_bytes: int = MAX_BYTES) -> None:
        self._section, self._max_bytes = section, max_bytes
        self._until_trim = 0

    def get(self, key: str) -> bytes | None:
        """What was put under the key, or None if it is missing, damaged or not private."""
        with contextlib.suppress(OSError):
            with system.open_private(path := self._path(key)) as file:
                entry = file.read()
            data = entry[_DIGEST_BYTES:]
            if entry[:_DIGEST_BYTES] == _digest(key, data):
                with contextlib.suppress(OSError):
                    os.utime(path)  # The least recently used go first.
                return data
        return None

    def put(self, key: str, data: bytes) -> None:
        """Store it atomically, evicting the least recently used entries past `max_bytes`. A failure is ignored."""
        import tempfile

        with contextlib.suppress(OSError):
            make_private_folder((path := self._path(key)).parent)
            self._until_trim -= len(data)
            if self._until_trim < 0:
                self._trim(path.parent)
            descriptor, draft = tempfile.mkstemp(dir=path.parent)
            try:
                with open(descriptor, "wb") as file:
                    file.write(_digest(key, data) + data)
                os.replace(draft, path)
            except OSError:
                os.unlink(draft)

    def _path(self, key: str) -> Path:
        if (root := cache_folder()) is None:
            raise FileNotFoundError("there is no folder for the cache")
        return root / self._section / hashlib.sha256(key.encode()).hexdigest()

    def _trim(self, folder: Path) -> None:
        """Make room for what this process will write before it looks again."""
        self._until_trim = self._max_bytes // 16
        entries = sorted((entry.stat().st_mtime, entry.stat().st_size, entry.path) for entry in os.scandir(folder))
        excess = sum(size for _, size, _ in entries) + self._until_trim - self._max_bytes
        for _, size, path in entries:
            if excess <= 0:
                break
            Path(path).unlink(missing_ok=True)
            excess -= size


def _digest(key: str, data: bytes) -> bytes:
    return hashlib.sha256(key.encode() + data).digest()


def cache_folder() -> Path | None:
    """None for a user who has no home folder and names no other."""
    if named := os.environ.get("CLIKA_CACHE_DIR"):
        return Path(named).absolute()
    import platformdirs

    with contextlib.suppress(RuntimeError):
        if (usual := Path(platformdirs.user_cache_dir("clika"))).is_absolute():
            return usual
    return None


def make_private_folder(folder: Path) -> None:
    """Make a folder of the cache, and those above it up to the cache's own, for their owner alone."""
    if folder != cache_folder() and folder != folder.parent and not folder.parent.exists():
        make_private_folder(folder.parent)
    folder.parent.mkdir(parents=True, exist_ok=True)
    system.make_private_folder(folder)


def scratch_file() -> BinaryIO:
    """A private file without a name. It lies beside the cache if it can, since the temporary folder may be memory."""
    import tempfile

    with contextlib.suppress(OSError):
        if (root := cache_folder()) is not None:
            make_private_folder(root)
            return tempfile.TemporaryFile(dir=root)
    return tempfile.TemporaryFile()
