"""The disk cache for compiled code. It is disposable: whatever goes wrong with it, the caller compiles again."""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

MAX_BYTES = 512 << 20
_DIGEST_BYTES = 32


class DiskCache:
    """One section of `$CLIKA_CACHE_DIR`. It holds machine code, so only its owner may have written to it."""

    def __init__(self, section: str, max_bytes: int = MAX_BYTES) -> None:
        self._section, self._max_bytes = section, max_bytes
        self._until_trim = 0

    def get(self, key: str) -> bytes | None:
        with contextlib.suppress(OSError):
            path = self._path(key)
            with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
                entry = file.read() if _is_private(os.fstat(file.fileno())) else b""
            data = entry[_DIGEST_BYTES:]
            if entry[:_DIGEST_BYTES] == _digest(key, data):
                with contextlib.suppress(OSError):
                    path.touch()  # The least recently used go first.
                return data
        return None

    def put(self, key: str, data: bytes) -> None:
        with contextlib.suppress(OSError):
            path = self._path(key)
            path.parent.parent.mkdir(0o700, parents=True, exist_ok=True)
            path.parent.mkdir(0o700, exist_ok=True)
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
        import platformdirs

        root = os.environ.get("CLIKA_CACHE_DIR") or platformdirs.user_cache_dir("clika")
        return Path(root, self._section, hashlib.sha256(key.encode()).hexdigest())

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


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not status.st_mode & 0o022
