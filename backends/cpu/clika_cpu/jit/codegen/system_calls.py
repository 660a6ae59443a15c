"""What generated code asks of each operating system: the time, and that a thread sleeps, wakes or yields."""

from __future__ import annotations

from clika_cpu.jit.codegen.function import Function
from clika_cpu.jit.codegen.values import I32, I64, Pointer, Value

PATIENT_SPINS = 4096
_SECOND = 1_000_000_000
#: The clocks that `time.perf_counter` reads: CLOCK_MONOTONIC, and Apple's CLOCK_UPTIME_RAW.
_LINUX_CLOCK, _APPLE_CLOCK = 1, 8


def nanoseconds(f: Function) -> Value:
    """On the clock of `time.perf_counter`."""
    words = f.local(I64, 2)
    if f.target.is_windows:
        _call(f, "QueryPerformanceCounter", words)
        _call(f, "QueryPerformanceFrequency", words + 1)
        ticks, rate = words[0], words[1]
        return ticks // rate * _SECOND + ticks % rate * _SECOND // rate
    _call(f, "clock_gettime", f.constant(_APPLE_CLOCK if "apple" in f.target.triple else _LINUX_CLOCK, I32), words)
    return words[0] * _SECOND + words[1]


def lock(f: Function, mutex: Pointer) -> None:
    _call(f, "AcquireSRWLockExclusive" if f.target.is_windows else "pthread_mutex_lock", mutex)


def sleep(f: Function, condition: Pointer, mutex: Pointer) -> None:
    """Until a `wake`, or now and then for no reason. The mutex must be locked."""
    if f.target.is_windows:
        _call(f, "SleepConditionVariableSRW", condition, mutex, f.constant(-1, I32), f.constant(0, I32))
    else:
        _call(f, "pthread_cond_wait", condition, mutex)


def wake(f: Function, condition: Pointer) -> None:
    _call(f, "WakeConditionVariable" if f.target.is_windows else "pthread_cond_signal", condition)


def relax(f: Function, spins: Value) -> None:
    """After a while, let whoever is waited for have this core. A busy neighbour would keep it, so not at once."""
    for is_long in f.cases((spins > PATIENT_SPINS) & (spins % 64).equals(0)):
        if is_long:
            _call(f, "SwitchToThread" if f.target.is_windows else "sched_yield")
        elif f.target.is_x86:
            f.call("llvm.x86.sse2.pause", None)
        else:
            f.call("llvm.aarch64.hint", None, "i32 1")


def _call(f: Function, name: str, *args: object) -> None:
    f.call_c(name, f.constant(0, I32), *args)
