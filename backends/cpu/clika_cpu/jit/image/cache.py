"""Keeps the object files of kernels, in memory and on disk."""

from __future__ import annotations

import functools
import hashlib
import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm

import clika_core
import clika_cpu
from clika_core.backend import DiskCache, hold_across_fork, raise_if_stopped
from clika_cpu.jit.image import objects
from clika_cpu.jit.target import Target
from clika_cpu.loader.workers import POLL_SECONDS

MAX_IN_MEMORY = 2048

_disk = DiskCache("cpu")
_in_memory: OrderedDict[tuple[str, Target], bytes] = OrderedDict()
_lock = threading.RLock()
# A child forked in the middle of a compilation would hang in LLVM.
hold_across_fork(_lock)
hold_across_fork(llvm.ffi.lib._lock)


def object_files(generators: Mapping[str, Callable[[], str]], target: Target) -> dict[str, bytes]:
    """For each description of a module, its object file. Its generator runs only if no cache has the file."""
    while not _lock.acquire(timeout=POLL_SECONDS):  # Another graph may be compiling for long.
        raise_if_stopped()
    _lock.release()
    with _lock:
        heading = f"{_generator_version()} {target.triple} {target.cpu} {target.feature_string} {target.product_type}\n"
        files: dict[str, bytes] = {}

        def remember(text: str, code: bytes) -> None:
            files[text] = _in_memory[text, target] = code
            _in_memory.move_to_end((text, target))
            while len(_in_memory) > MAX_IN_MEMORY:
                _in_memory.popitem(last=False)

        def store(text: str, code: bytes) -> None:
            remember(text, code)
            _disk.put(heading + text, code)

        for text in generators:
            if code := _in_memory.get((text, target)) or _disk.get(heading + text):
                remember(text, code)
        objects.compile_all({text: write for text, write in generators.items() if text not in files}, target, store)
        return files


@functools.cache
def _generator_version() -> str:
    """The core shapes the code too: it describes the kernels, and rewrites their expressions and strides."""
    digest = hashlib.sha256()
    for package in (clika_core, clika_cpu):
        # An installation without sources has its bytecode in their place.
        folder = Path(*package.__path__)
        for path in sorted(folder.rglob("*.py")) or sorted(folder.rglob("*.pyc")):
            digest.update(path.read_bytes())
    return f"{clika_core.__version__} {llvmlite.__version__} {llvm.llvm_version_info} {digest.hexdigest()}"
