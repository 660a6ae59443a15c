"""Measures what this processor can do at best: multiply-adds on registers alone, and a plain read of main memory."""

from __future__ import annotations

import ctypes
import functools
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from clika_core.backend import Peaks
from clika_cpu.jit.codegen.function import Function, module_text
from clika_cpu.jit.codegen.values import BF16, F32, F64, I8, I16, I32, U8, Value
from clika_cpu.jit.image import cache
from clika_cpu.jit.image.linker import Linker
from clika_cpu.jit.target import Target
from clika_cpu.loader.code import MappedCode

ROUNDS = 5
#: About five milliseconds of work.
TRIPS = 1 << 21
#: Several times any core's share of a cache.
BYTES_PER_THREAD = 96 << 20
MAX_BYTES = 1 << 30
#: One core gets more from memory in a few streams than in one.
STREAMS = 4
_PROBE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)


@functools.cache
def measure_peaks(threads: int, precision: str) -> Peaks | None:
    target = Target.host().with_precision(precision)
    if not target.is_supported:
        return None
    types = [F32, F64, I8, *([I16] if target.is_x86 else []), *([BF16] if target.product_type == BF16 else [])]
    operations = {dtype.name: _operations_per_second(dtype, target, threads) for dtype in types}
    return Peaks(operations, _bytes_per_second(target, threads), functools.partial(_arithmetic_of, [*operations]))


def _arithmetic_of(known: Sequence[str], kernel: str) -> str:
    """A kernel's name ends in its weights' type. Those that the processor cannot multiply are widened to float32."""
    ending = kernel.rpartition(".")[2]
    return ending if ending in known else "float32"


def _operations_per_second(dtype: np.dtype, target: Target, threads: int) -> float:
    sums = dtype if dtype in (F32, F64) else F32 if dtype == BF16 else I32
    # Enough independent sums to hide the instruction's latency on every core.
    lanes, chains = target.lanes * 4 // sums.itemsize, target.registers * 3 // 4
    f = Function("kernel", 2, target, entry=True)
    memory = f.pointer(f.parameters[0], sums)
    a, b, *totals = (f.variable((memory + i * lanes).load(lanes)) for i in range(2 + chains))
    for _ in f.loop(0, f.parameters[1]):
        for total in totals:
            a.set(f.pinned(a.get()))  # Or LLVM would multiply once, ahead of the loop.
            total.set(f.pinned(_multiply_add(dtype, a.get(), b.get(), total.get())))
    memory.store(functools.reduce(Value.__add__, (total.get() for total in totals)))
    seconds = _least_seconds(f, np.zeros((threads, (2 + chains) * lanes), sums), TRIPS)
    return 2 * (4 * target.lanes // dtype.itemsize) * chains * TRIPS * threads / seconds


def _multiply_add(dtype: np.dtype, a: Value, b: Value, total: Value) -> Value:
    """One vector of `dtype` by another, in the fewest instructions."""
    f, target, bits = total.f, total.f.target, 32 * total.lanes
    if dtype in (F32, F64):
        return f.fma(a, b, total)
    if dtype == BF16:
        halves = f"<{2 * total.lanes} x bfloat>"
        pair = (f"{halves} {f.compute(BF16, 1, f'bitcast {x} to {halves}').name}" for x in (a, b))
        return f.call(f"llvm.x86.avx512bf16.dpbf16ps.{bits}", total, total, *pair)
    if not target.is_x86:
        if not target.has("dotprod"):
            return total + (a.bits_as(I16) * b.bits_as(I16) + (a.bits_as(I16) >> 8) * b.bits_as(I16)).bits_as(I32)
        return f.call("llvm.aarch64.neon.sdot.v4i32.v16i8", total, total, a.bits_as(I8), b.bits_as(I8))
    a, b = a.bits_as(U8 if dtype == I8 else I16), b.bits_as(dtype)
    if target.has_byte_dot:
        return f.call(f"llvm.x86.avx512.{'vpdpbusd' if dtype == I8 else 'vpdpwssd'}.{bits}", total, total, a, b)
    if dtype == I8:
        ones = f.constant(1, I16, 2 * total.lanes)
        name = "avx512.pmaddubs.w.512" if target.is_avx512 else "avx2.pmadd.ub.sw"
        a, b = f.call(f"llvm.x86.{name}", ones, a, b), ones
    return total + f.call(f"llvm.x86.{'avx512.pmaddw.d.512' if target.is_avx512 else 'avx2.pmadd.wd'}", total, a, b)


def _bytes_per_second(target: Target, threads: int) -> float:
    f, lanes = Function("kernel", 2, target, entry=True), target.lanes
    memory, length = f.pointer(f.parameters[0], I32), f.parameters[1]
    total = f.variable(f.constant(0, I32, lanes))
    for at in f.loop(0, length, lanes):
        for stream in range(STREAMS):
            total.set(total.get() ^ (memory + (stream * length + at)).load(lanes))
    memory.store(total.get())
    # An odd number of cache lines keeps the streams out of each other's sets.
    lines = min(BYTES_PER_THREAD, MAX_BYTES // threads) // (64 * STREAMS) | 1
    data = np.ones((threads, STREAMS * 16 * lines), I32)
    return data.nbytes / _least_seconds(f, data, 16 * lines)


def _least_seconds(function: Function, rows: np.ndarray, count: int) -> float:
    """How long a thread for each row takes to call `function(row, count)`, in the best round."""
    text, linker = module_text(function), Linker()
    code = MappedCode(linker.contents(linker.add(cache.object_files({text: lambda: text}, function.target)[text])))
    call: Callable[[int, int], int] = _PROBE(code.exports["kernel"])
    together = threading.Barrier(len(rows))

    def span(row: np.ndarray) -> tuple[float, float]:
        together.wait()
        start = time.perf_counter()
        call(row.ctypes.data, count)
        return start, time.perf_counter()

    with ThreadPoolExecutor(len(rows)) as pool:
        rounds = [np.array([*pool.map(span, rows)]) for _ in range(ROUNDS)]
    return min(float(np.ptp(spans)) for spans in rounds)
