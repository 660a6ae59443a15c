"""Compiles LLVM IR to machine code, keeps it on disk, and loads it into the process."""

from __future__ import annotations

import functools
import hashlib
import itertools
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from clika_core.backend import DiskCache, hold_across_fork
from clika_cpu.jit.target import Target

MAX_LOADED = 2048

_disk = DiskCache("cpu")
_loaded: OrderedDict[tuple[str, Target], Any] = OrderedDict()
_serials = itertools.count()
_lock = threading.RLock()
# A child forked in the middle of a compilation, or of freeing some code, would hang in LLVM.
hold_across_fork(_lock)
hold_across_fork(llvm.ffi.lib._lock)


def load(description: str, target: Target, generate: Callable[[], str], exports: Sequence[str]) -> Any:
    """The addresses of `exports`, by name. The code lives as long as the returned object does."""
    with _lock:
        library = _loaded.pop((description, target), None)
        if library is None:
            key = f"{_generator_version()} {target.triple} {target.cpu} {target.feature_string}\n{description}"
            code = _disk.get(key)
            if code is None:
                _disk.put(key, code := machine_code(generate(), target))
            builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
            for name in exports:
                builder.export_symbol(name)
            library = builder.link(_engine(), f"library{next(_serials)}")
        _loaded[description, target] = library
        if len(_loaded) > MAX_LOADED:
            _loaded.popitem(last=False)
        return library


def machine_code(source: str, target: Target) -> bytes:
    """An object file. The generators write the vector code themselves, so a few clean-up passes are enough."""
    machine = _machine(target)
    with llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
        module.triple, module.data_layout = target.triple, str(machine.target_data)
        module.verify()
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_dead_code_elimination_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
        return machine.emit_object(module)


@functools.cache
def _machine(target: Target) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    options = {"cpu": target.cpu, "features": target.feature_string, "opt": 2, "reloc": "pic", "codemodel": "small"}
    return llvm.Target.from_triple(target.triple).create_target_machine(**options)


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
