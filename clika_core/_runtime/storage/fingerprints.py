"""Tells quickly whether a file, or the installed code, is what it was."""

from __future__ import annotations

import hashlib
import importlib.util
import os
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from clika_core._cache import DiskCache
from clika_core._plugins.registry import Registry
from clika_core._runtime.threads import available_cpus
from clika_core._system import system

#: Some file systems keep times to two seconds, so a file could change again within them and show the same times.
SETTLING_SECONDS = 2.5
#: A smaller file is hashed as quickly as its record is read.
_WORTH_A_RECORD = 1 << 16
_PIECE_BYTES, _MAX_HASHING_THREADS = 2 << 20, 8
#: They shape plans too. Their entry file is rewritten whenever they are installed.
_LIBRARIES = ("llvmlite", "onnx", "onnx_ir")
#: These parts of the core only use plans, so a start need not look at their files.
_FRONT_ENDS = {str(Path(__file__).parents[2] / name) for name in ("_cli", "conformance", "ort", "text")}
#: Code that changed after this may not be the code that runs.
_IMPORTED_AT = time.time()

records = DiskCache("files", max_bytes=16 << 20)


def identity(file: BinaryIO) -> str | None:
    """Text that changes whenever the file does, since nobody can set back its change time. None if it is too new."""
    now, status, changed = time.time(), os.fstat(file.fileno()), system.change_time_ns(file)
    if now - changed / 1e9 < SETTLING_SECONDS or abs(now - status.st_mtime) < SETTLING_SECONDS:
        return None
    return f"{status.st_dev} {status.st_ino} {status.st_size} {status.st_mtime_ns} {changed}"


def digest_of_file(path: Path) -> str:
    """A SHA-256 digest of its contents, which are read only if its identity has not been seen."""
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        key = identity(file) if status.st_size >= _WORTH_A_RECORD else None
        if key is not None and (known := records.get(key)) is not None:
            return known.decode()
        digest = _digest_of_contents(file, status.st_size)
        if key is not None and identity(file) == key:
            records.put(key, digest.encode())
    return digest


def _digest_of_contents(file: BinaryIO, size: int) -> str:
    """The digest of its pieces' digests, so that all cores can share the work."""
    position = threading.Lock()

    def digest_of_piece(start: int) -> bytes:
        with position:
            file.seek(start)
            piece = file.read(_PIECE_BYTES)
        return hashlib.sha256(piece).digest()

    if size <= _PIECE_BYTES:
        return digest_of_piece(0).hex()
    from concurrent.futures import ThreadPoolExecutor

    try:
        with ThreadPoolExecutor(min(available_cpus(), _MAX_HASHING_THREADS)) as pool:
            pieces = b"".join(pool.map(digest_of_piece, range(0, size, _PIECE_BYTES)))
    except RuntimeError:  # The system refuses a thread, or the interpreter is exiting.
        pieces = b"".join(map(digest_of_piece, range(0, size, _PIECE_BYTES)))
    return f"{size}:{hashlib.sha256(pieces).hexdigest()}"


def installation(plugins: Registry) -> str | None:
    """Stands for the code of clika and its plugins on this machine. None if the running code may differ from that."""
    libraries = [spec.origin for name in _LIBRARIES if (spec := importlib.util.find_spec(name)) and spec.origin]
    packages = ["clika_core", *(reference.partition(":")[0] for reference in plugins.entry_points.values())]
    statuses = [(path, os.stat(path)) for path in (*_files_of(packages), *libraries)]
    if plugins.changed_in_process or any(system.written_at(status) > _IMPORTED_AT for _, status in statuses):
        return None
    files = [(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns) for path, status in statuses]
    return hashlib.sha256(
        repr((_interpreter(), plugins.entry_points, sorted(plugins.failures), files)).encode()
    ).hexdigest()


def release(packages: Iterable[str]) -> str:
    """Stands for the code of the core and of these packages, alike on every machine where it is installed."""
    digest = hashlib.sha256(_interpreter().encode())
    for path in _files_of(["clika_core", *packages]):
        if path.endswith(".py"):
            digest.update(Path(path).read_bytes())
    return digest.hexdigest()


def _interpreter() -> str:
    """Generated code reads the objects of these two."""
    return f"{sys.implementation.cache_tag} numpy {np.__version__.partition('.')[0]}"


def _files_of(modules: Iterable[str]) -> Iterator[str]:
    """The files of the top-level packages of some modules, as far as they were imported."""
    for name in sorted({module.partition(".")[0] for module in modules}):
        package = sys.modules.get(name)
        for folder in getattr(package, "__path__", ()):
            yield from _files_in(folder)
        if not hasattr(package, "__path__") and (file := getattr(package, "__file__", None)):
            yield file


def _files_in(folder: str) -> Iterator[str]:
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if not entry.name.startswith((".", "__pycache__")) and entry.path not in _FRONT_ENDS:
            yield from _files_in(entry.path) if entry.is_dir() else [entry.path]
