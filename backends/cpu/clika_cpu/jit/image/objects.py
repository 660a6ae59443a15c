"""Compiles LLVM IR to object files, on all cores."""

from __future__ import annotations

import contextlib
import ctypes
import queue
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import llvmlite.binding as llvm

from clika_core.backend import raise_if_stopped
from clika_cpu.jit.target import Target
from clika_cpu.loader.code import require_memory
from clika_cpu.loader.system import system

# Writing and parsing a kernel's IR takes a sixth of its time and holds the GIL, so more threads would wait.
MAX_THREADS = 8
IDLE_SECONDS = 5
# LLVM aborts the process when an allocation fails, so the room for it is checked first. These are generous bounds.
MODULE_BYTES, BYTES_PER_CHARACTER = 16 << 20, 256
#: A thread's stack, the address space that malloc reserves for the thread, and the modules that it may be given.
THREAD_BYTES = 256 << 20

_idle_machines: dict[Target, list[Any]] = defaultdict(list)


def compile_all(
    generators: Mapping[str, Callable[[], str]], target: Target, keep: Callable[[str, bytes], None]
) -> None:
    """Give `keep` each generator's key and object file. It gets those that are finished even if this call fails.

    The calling thread writes the IR, and compiles some of it whenever the helpers fall behind.
    """
    helpers = _Helpers(target)
    try:
        helpers.start(min(system.processor_count(), MAX_THREADS, len(generators)) - 1)
        under_way: dict[str, int] = {}
        for key, generate in generators.items():
            raise_if_stopped()
            source = generate()
            under_way[key] = MODULE_BYTES + BYTES_PER_CHARACTER * len(source)
            require_memory(sum(under_way.values()), "compiling a kernel")
            helpers.waiting.put(_Emission(key, _cleaned(source, target, helpers.callers_machine)))
            helpers.help_until(backlog=2 * len(helpers.threads))
            while not helpers.finished.empty():
                emission = helpers.finished.get()
                keep(emission.key, emission.result())
                del under_way[emission.key]
        helpers.help_until(backlog=0)
    finally:
        helpers.stop()
        while not helpers.finished.empty():
            emission = helpers.finished.get()
            keep(emission.key, emission.result())


class _Helpers:
    """Threads that take emissions from `waiting`, run them, and put them in `finished`."""

    def __init__(self, target: Target) -> None:
        self._target, self.callers_machine = target, _take_machine(target)
        self.threads: list[threading.Thread] = []
        self.waiting: queue.SimpleQueue[_Emission | None] = queue.SimpleQueue()
        self.finished: queue.SimpleQueue[_Emission] = queue.SimpleQueue()

    def start(self, count: int) -> None:
        """Or fewer, if memory is short, the system refuses a thread, or the interpreter is exiting."""
        with contextlib.suppress(MemoryError, RuntimeError):
            for started in range(count):
                require_memory((started + 2) * THREAD_BYTES, "a thread")
                machine = _take_machine(self._target)
                self.threads.append(threading.Thread(None, self._serve, "clika compiler", [machine], daemon=False))
                self.threads[-1].start()

    def help_until(self, backlog: int) -> None:
        with contextlib.suppress(queue.Empty):
            while self.waiting.qsize() > backlog and (emission := self.waiting.get_nowait()):
                self._run(emission, self.callers_machine)

    def stop(self) -> None:
        """Drop what has not begun, and wait for the rest."""
        with contextlib.suppress(queue.Empty):
            while True:
                self.waiting.get_nowait()
        self.waiting.put(None)
        _idle_machines[self._target].append(self.callers_machine)
        for thread in self.threads:
            if thread.is_alive():
                thread.join()

    def _serve(self, machine: Any) -> None:
        # A Ctrl-C may cut `stop` short, and a helper that waited for ever would keep the process from exiting.
        with contextlib.suppress(queue.Empty):
            while emission := self.waiting.get(timeout=IDLE_SECONDS):
                self._run(emission, machine)
            self.waiting.put(None)
        _idle_machines[self._target].append(machine)

    def _run(self, emission: _Emission, machine: Any) -> None:
        emission.run(machine)
        self.finished.put(emission)


class _Emission:
    """One module's compilation. The slow part, `run`, is a single call, since each return waits for the GIL.

    llvmlite takes one lock around every call. A module with its own context, on its thread's own machine, needs none.
    """

    def __init__(self, key: str, module: Any) -> None:
        self.key, self._module = key, module
        self._buffer, self._error = None, llvm.ffi.OutputString()

    def run(self, machine: Any) -> None:
        emit = llvm.ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn
        self._buffer = emit(machine, self._module, 1, self._error)

    def result(self) -> bytes:
        self._module.close()
        self._module = None  # With it goes its context.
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
