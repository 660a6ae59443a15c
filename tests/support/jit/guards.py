"""The JIT for a chosen processor, with every buffer fenced in."""

import contextlib
import ctypes
import itertools
import mmap

import attrs
import numpy as np
from support.fake_device import Plugin, registered

from clika_core.loops import MemoryPlan
from clika_cpu.jit.codegen.kernel import Outcome
from clika_cpu.jit.compiler import compiler_for
from clika_cpu.jit.runtime.program import RESERVED_BYTES
from clika_cpu.jit.runtime.scheduler import Header
from clika_cpu.jit.target import Target

# As floats these bytes are NaN, so that reading them spoils a result too.
CANARY = 0xFF
GAP = 256

HOST = Target.host()
_LIBC = ctypes.CDLL(None)
_AVX2 = frozenset({"avx", "avx2", "fma", "f16c", "bmi", "bmi2"})
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512vl", "avx512dq", "avx512cd"}
_NARROWER = {
    "avx2": Target(HOST.triple, "haswell", _AVX2),
    "avx2-vnni": Target(HOST.triple, "haswell", _AVX2 | {"avxvnni"}),
    "avx512": Target(HOST.triple, "skylake-avx512", _AVX512),
}
#: Those that this machine can run.
TARGETS = {"host": HOST} | {name: target for name, target in _NARROWER.items() if HOST.has(*target.features)}


class Fenced:
    """A copy of an array that touches an inaccessible page at one end, and has canaries at the other."""

    def __init__(self, array, at_end):
        room = -(-(array.nbytes + GAP) // mmap.PAGESIZE) * mmap.PAGESIZE
        pages = np.frombuffer(mmap.mmap(-1, room + 2 * mmap.PAGESIZE), np.uint8)
        for page in (pages, pages[-mmap.PAGESIZE :]):
            assert _LIBC.mprotect(ctypes.c_void_p(page.ctypes.data), mmap.PAGESIZE, 0) == 0
        inside = pages[mmap.PAGESIZE : -mmap.PAGESIZE]
        inside[:] = CANARY
        parts = np.split(inside, [room - array.nbytes if at_end else array.nbytes])
        own, self.canaries = parts[::-1] if at_end else parts
        self.array = own.view(array.dtype).reshape(array.shape)
        self.array[...] = array


@attrs.frozen
class SpacedPlan(MemoryPlan):
    """Leaves a gap around each slot, and keeps where those of the latest sizes are."""

    gaps: list = attrs.Factory(list)

    def offsets(self, sizes, alignment):
        sizes, offsets = iter(sizes), [GAP]
        self.gaps[:] = [slice(0, GAP)]
        for demands in self.demands:
            end = offsets[-1] + max(itertools.islice(sizes, len(demands)))
            offsets.append(-(-end // alignment) * alignment + GAP)
            self.gaps.append(slice(end, offsets[-1]))
        return offsets


class FencedWeights:
    def __init__(self, weights):
        self.pack, self._resident = weights.pack, weights.resident
        self.arrays = []

    def resident(self, array):
        self.arrays.append(Fenced(self._resident(array), at_end=True).array)
        return self.arrays[-1]


def fence(program, partition):
    """Run every walk twice, against the pages on either side."""
    walk, plan = program._walk, SpacedPlan(program._plan.slots, program._plan.demands)

    def fenced_walk(values, arrays, first, times):
        (arena, *tensors), count = arrays, len(partition.inputs)
        for at_end in (False, True):
            copies = [Fenced(tensor, at_end) for tensor in tensors]
            slots = arena[RESERVED_BYTES:][: plan.gaps[-1].stop]
            for untouched in (slots, *(copy.array.reshape(-1).view(np.uint8) for copy in copies[count:])):
                untouched[:] = CANARY
            moved = (arena, *(copy.array for copy in copies))
            outcome = walk(values, moved, first, times)
            while outcome == Outcome.PAUSED:
                outcome = walk(values, moved, int(arena[:GAP].view(np.int64)[Header.STEP]) + 1, times)
            assert all((slots[gap] == CANARY).all() for gap in plan.gaps), "a write outside an arena slot"
            assert all((copy.canaries == CANARY).all() for copy in copies), "a write outside a tensor"
            assert [copy.array.tobytes() for copy in copies[:count]] == [x.tobytes() for x in tensors[:count]]
        for tensor, copy in zip(tensors[count:], copies[count:], strict=True):
            tensor[...] = copy.array
        program._bindings.clear()
        return outcome

    program._walk, program._plan = fenced_walk, plan


@contextlib.contextmanager
def compiling_for(target, adapt=fence):
    """`adapt` gets each program with its partition."""
    compiler = compiler_for(target, priority=20)

    def compile_partition(partition):
        partition = attrs.evolve(partition, weights=FencedWeights(partition.weights))
        adapt(program := compiler.compile(partition), partition)
        return program

    with registered(Plugin("cpu", compilers=[attrs.evolve(compiler, compile=compile_partition)])):
        yield
