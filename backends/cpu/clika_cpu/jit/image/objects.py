"""Compiles LLVM IR to object files, several at a time."""

from __future__ import annotations

import ctypes
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import llvmlite.binding as llvm

from clika_cpu.jit.target import Target

# Writing a kernel's IR takes a third of its time and holds the GIL, so more threads than this would wait.
MAX_THREADS = 4

_idle_machines: dict[Target, list[Any]] = defaultdict(list)


def compile_all(sources: Iterable[str], target: Target, threads: int = 1) -> list[bytes]:
    """Each source is compiled while the following ones are being written."""
    seats = threading.Semaphore(min(threads, MAX_THREADS))
    started: list[_Emission] = []
    try:
        for source in sources:
            seats.acquire()
            started.append(emission := _Emission(source, target, seats.release))
            try:
                emission.start()
            except RuntimeError:  # The system refuses a thread, or the interpreter is exiting.
                emission.run()
    finally:
        for emission in started:
            if emission.ident is not None:
                emission.join()
    return [emission.result() for emission in started]


class _Emission(threading.Thread):
    """The slow part of one compilation, as a single call, since each return to Python waits for the GIL.

    llvmlite takes one lock around every call. A module with a context and a machine of its own does not need it.
    """

    def __init__(self, source: str, target: Target, done: Callable[[], None]) -> None:
        super().__init__(name="clika compiler", daemon=False)
        self._done, self._idle, self._machine = done, _idle_machines[target], _take_machine(target)
        self._module = _cleaned(source, target, self._machine)
        self._buffer, self._error = None, llvm.ffi.OutputString()

    def run(self) -> None:
        emit = llvm.ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn
        self._buffer = emit(self._machine, self._module, 1, self._error)
        self._module.close()
        self._module = None  # With it goes its context.
        self._idle.append(self._machine)
        self._done()

    def result(self) -> bytes:
        lib, buffer = llvm.ffi.lib, self._buffer
        if not buffer:
            raise RuntimeError(str(self._error))
        code = ctypes.string_at(lib.LLVMPY_GetBufferStart(buffer), lib.LLVMPY_GetBufferSize(buffer))
        lib.LLVMPY_DisposeMemoryBuffer(buffer)
        return code


def _cleaned(source: str, target: Target, machine: Any) -> Any:
    """The generators write the vector code themselves, so a few clean-up passes are enough."""
    module = llvm.parse_assembly(source, llvm.create_context())
    module.triple, module.data_layout = target.elf_triple, str(machine.target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_dead_code_elimination_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return module


def _take_machine(target: Target) -> Any:
    """Machines are slow to warm up, so they are reused."""
    if _idle_machines[target]:
        return _idle_machines[target].pop()
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    options = {"cpu": target.cpu, "features": target.feature_string, "opt": 2, "reloc": "pic", "codemodel": "small"}
    return llvm.Target.from_triple(target.elf_triple).create_target_machine(**options)
