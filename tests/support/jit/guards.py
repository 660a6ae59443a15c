"""The JIT for a chosen processor, with every buffer fenced in."""

import contextlib
import ctypes
import itertools
import mmap
from unittest import mock

import attrs
import numpy as np
from support.fake_device import Plugin, registered

from clika_core.backend import LoadContext, PartitionCompiler
from clika_core.loops import MemoryPlan, dims, plan_memory
from clika_cpu import loader
from clika_cpu.jit import compiler
from clika_cpu.jit.image import writer
from clika_cpu.jit.target import Target
from clika_cpu.loader.code import anonymous_pages
from clika_cpu.loader.layout import RESERVED_BYTES, Header, Outcome, Table

# As floats these bytes are NaN, so that reading them spoils a result too.
CANARY = 0xFF
GAP = 256

HOST = Target.host()
_AVX2 = frozenset({"avx", "avx2", "fma", "f16c", "bmi", "bmi2"})
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512vl", "avx512dq", "avx512cd"}
X86_TARGETS = {
    "avx2": Target(HOST.triple, "haswell", _AVX2),
    "avx2-vnni": Target(HOST.triple, "haswell", _AVX2 | {"avxvnni"}),
    "avx512": Target(HOST.triple, "skylake-avx512", _AVX512),
    "avx512-vnni": Target(HOST.triple, "cascadelake", _AVX512 | {"avx512vnni"}),
}
#: Those that this machine can run.
TARGETS = {"host": HOST} | {name: target for name, target in X86_TARGETS.items() if HOST.has(*target.features)}


def forbid(page):
    if HOST.is_windows:
        assert ctypes.windll.kernel32.VirtualProtect(page, mmap.PAGESIZE, 1, ctypes.byref(ctypes.c_ulong()))
    else:
        assert ctypes.CDLL(None).mprotect(page, mmap.PAGESIZE, 0) == 0


class Fenced:
    """A copy of an array that touches an inaccessible page at one end, and has canaries at the other."""

    def __init__(self, array, at_end):
        room = -(-(array.nbytes + GAP) // mmap.PAGESIZE) * mmap.PAGESIZE
        pages = np.frombuffer(anonymous_pages(room + 2 * mmap.PAGESIZE), np.uint8)
        for page in (pages, pages[-mmap.PAGESIZE :]):
            forbid(ctypes.c_void_p(page.ctypes.data))
        inside = pages[mmap.PAGESIZE : -mmap.PAGESIZE]
        inside[:] = CANARY
        parts = np.split(inside, [room - array.nbytes if at_end else array.nbytes])
        own, self.canaries = parts[::-1] if at_end else parts
        self.array = own.view(array.dtype).reshape(array.shape)
        self.array[...] = array


def spaced(plan):
    """The plan with an unused slot before and after each of its own."""
    demands = [[GAP], *itertools.chain.from_iterable((own, [GAP]) for own in plan.demands)]
    return MemoryPlan({buffer: 2 * slot + 1 for buffer, slot in plan.slots.items()}, demands)


def gaps_in(plan, sizes):
    """The bytes of a spaced plan that no buffer has."""
    demands = [dims.evaluator(own)(sizes) for own in plan.demands]
    starts = plan.offsets(itertools.chain(*demands), 64)
    after_each = [slice(starts[i] + max(demands[i]), starts[i + 2]) for i in range(1, len(demands), 2)]
    return [slice(0, GAP), *after_each]


class FencedWeights:
    def __init__(self, weights):
        self.pack, self._resident = weights.pack, weights.resident

    def resident(self, array):
        return Fenced(self._resident(array), at_end=True).array


def call_at(program, values):
    (call,) = (call for call in program._calls.values() if call.address == values)
    return call


def fence(program, partition):
    """Run every walk twice, against the pages on either side."""
    walk, plan = program._walk, program.memory_plan

    def fenced_walk(values, arrays, first, times):
        (arena, *tensors), count = arrays, len(partition.inputs)
        gaps = gaps_in(plan, call_at(program, values).sizes)
        goes_on = first != Table.FIRST_ENTRY  # A loop stopped to have its stacks resized or its log read.
        for at_end in (True,) if goes_on else (False, True):
            copies = [Fenced(tensor, at_end) for tensor in tensors]
            slots = arena[RESERVED_BYTES:][: gaps[-1].stop]
            for untouched in (slots, *(copy.array.reshape(-1).view(np.uint8) for copy in copies[count:])):
                untouched[: 0 if goes_on else None] = CANARY
            moved = (arena, *(copy.array for copy in copies))
            log = times if at_end else 0
            outcome = walk(values, moved, first, log)
            while outcome == Outcome.PAUSED and not log:
                outcome = walk(values, moved, int(arena[:GAP].view(np.int64)[Header.RESUME]), 0)
            assert all((slots[gap] == CANARY).all() for gap in gaps), "a write outside an arena slot"
            assert all((copy.canaries == CANARY).all() for copy in copies), "a write outside a tensor"
            assert [copy.array.tobytes() for copy in copies[:count]] == [x.tobytes() for x in tensors[:count]]
        for tensor, copy in zip(tensors[count:], copies[count:], strict=True):
            tensor[...] = copy.array
        return outcome

    program._walk = fenced_walk


@contextlib.contextmanager
def compiling_for(target, adapt=fence, load=loader.load):
    """`adapt` gets each program with its partition."""

    def compile_partition(partition):
        plans = []

        def plan_with_gaps(*arguments):
            plans.append(spaced(plan_memory(*arguments)))
            return plans[-1]

        with mock.patch.object(writer, "plan_memory", plan_with_gaps):
            image = compiler.compile_partition(
                attrs.evolve(partition, weights=FencedWeights(partition.weights)), target
            )
        program = load(image, LoadContext(partition.device, partition.options.threads, {}))
        program.image, program.memory_plan = image, plans[-1]
        adapt(program, partition)
        return program

    with registered(
        Plugin("cpu", compilers=[PartitionCompiler("jit", compiler.declines, compile_partition, 20, regions=True)])
    ):
        yield
