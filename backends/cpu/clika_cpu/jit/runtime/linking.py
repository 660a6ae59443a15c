"""Keeps machine code on disk, and loads it into the process."""

from __future__ import annotations

import functools
import hashlib
import itertools
import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from clika_core.backend import DiskCache, hold_across_fork
from clika_cpu.jit.runtime import objects
from clika_cpu.jit.target import Target

MAX_LOADED = 2048

_disk = DiskCache("cpu")
_loaded: OrderedDict[tuple[str, Target], Any] = OrderedDict()
_serials = itertools.count()
_lock = threading.RLock()
# A child forked in the middle of a compilation, or of freeing some code, would hang in LLVM.
hold_across_fork(_lock)
hold_across_fork(llvm.ffi.lib._lock)


def load(
    generators: Mapping[str, Callable[[], str]], target: Target, exports: Sequence[str], threads: int = 1
) -> dict[str, Any]:
    """For each description of a module, the addresses of `exports` by name. The code lives as long as that does."""
    with _lock:
        libraries = {text: _loaded.get((text, target)) for text in generators}
        heading = f"{_generator_version()} {target.triple} {target.cpu} {target.feature_string} {target.product_type}\n"
        codes = {text: _disk.get(heading + text) for text, library in libraries.items() if library is None}
        if missing := [text for text, code in codes.items() if code is None]:
            compiled = objects.compile_all((generators[text]() for text in missing), target, threads)
            for text, code in zip(missing, compiled, strict=True):
                _disk.put(heading + text, code)
                codes[text] = code
        libraries.update({text: _link(stored, exports) for text, stored in codes.items() if stored})
        for text, library in libraries.items():
            _loaded[text, target] = library
            _loaded.move_to_end((text, target))
        while len(_loaded) > MAX_LOADED:
            _loaded.popitem(last=False)
        return libraries


def _link(code: bytes, exports: Sequence[str]) -> Any:
    builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
    for name in exports:
        builder.export_symbol(name)
    return builder.link(_engine(), f"library{next(_serials)}")


@functools.cache
def _engine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    engine = llvm.create_lljit_compiler(use_jit_link=True)
    # Never freed, not even at exit: the workers may still be inside its code.
    engine._dispose = lambda: None
    return engine


@functools.cache
def _generator_version() -> str:
    sources = sorted(Path(__file__).parent.parent.rglob("*.py"))
    return llvmlite.__version__ + hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
