"""Kernels that are laid out for VNNI or AVX-512, on an x86 processor that may have neither.

The generators see the wider target. Its own instructions are spelled out, and LLVM splits the wide vectors.
"""

import contextlib
from unittest import mock

import attrs
from support.jit.guards import HOST, X86_TARGETS, compiling_for

from clika_cpu.jit.arithmetic.integers import pair_sums
from clika_cpu.jit.codegen.function import Function
from clika_cpu.jit.codegen.values import F32, I16, I32
from clika_cpu.jit.image import objects

WIDER = {name: X86_TARGETS[name] for name in ("avx2-vnni", "avx512", "avx512-vnni")}


def _saturated_pairs(unsigned, signed):
    sums = pair_sums(unsigned.cast(I32) * signed.cast(I32))
    return sums.f.min(sums.f.max(sums, -(2**15)), 2**15 - 1).cast(I16)


def _permuted(table, positions):
    memory = table.f.local(F32, table.lanes)
    memory.store(table)
    return (memory + (positions & (table.lanes - 1))).load()


INSTRUCTIONS = {
    "vpdpbusd": lambda total, unsigned, signed: total + pair_sums(pair_sums(unsigned.cast(I32) * signed.cast(I32))),
    "vpdpwssd": lambda total, a, b: total + pair_sums(a.cast(I32) * b.cast(I32)),
    "pmaddubs": _saturated_pairs,
    "pmaddw": lambda a, b: pair_sums(a.cast(I32) * b.cast(I32)),
    "permvar": _permuted,
}


@contextlib.contextmanager
def standing_in_for(target):
    call, take_machine = Function.call, objects._take_machine

    def spelled_out(f, name, like, *args, **options):
        if name.startswith("llvm.x86.avx512."):
            return INSTRUCTIONS[name.split(".")[3]](*args)
        return call(f, name, like, *args, **options)

    with (
        mock.patch.object(Function, "call", spelled_out),
        mock.patch.object(Function, "pinned", lambda f, x: x),
        mock.patch.object(objects, "_take_machine", lambda _: take_machine(HOST)),
        # Another name keeps this code apart from the real target's in the caches.
        compiling_for(attrs.evolve(target, cpu="stand-in")),
    ):
        yield
