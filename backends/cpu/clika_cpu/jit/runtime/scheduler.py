"""The native scheduler: walks a program's table of steps, and shares each step's tasks among the workers.

Every thread is dealt a run of tasks, so that it meets the same rows layer after layer. It takes them from the
front, then takes from the back of the others' runs, so that a thread that is descheduled holds nobody up.
"""

import enum
import time

from clika_cpu.jit.codegen.function import SPACING, Function, module_text
from clika_cpu.jit.codegen.kernel import Outcome
from clika_cpu.jit.codegen.values import BOOL, I32, I64, Index, Pointer, Value
from clika_cpu.jit.target import Target

SEAT_WORDS = 3 * SPACING
MAX_ARGUMENTS = 2048
SPIN_NANOSECONDS = 1_000_000
#: After this long the walk returns to Python, which may have a signal to handle.
SLICE_NANOSECONDS = 50_000_000
EXPORTS = ("walk", "work", "together", "chained")
_C_CONTIGUOUS = 1


class Pool(enum.IntEnum):
    """Words of the pool's shared block. The seats follow; seat 0 is for the thread that holds the pool."""

    HELD = 0
    KERNEL = SPACING
    ARGUMENTS = SPACING + 1
    THREADS = SPACING + 2
    DONE = 2 * SPACING
    SEATS = 3 * SPACING


class Seat(enum.IntEnum):
    TASKS = 0  # the first in the low half, the end in the high half
    ASLEEP = 1
    INDEX = 2
    POOL = 3
    SCRATCH = 4
    MUTEX = SPACING
    CONDITION = 2 * SPACING


class Header(enum.IntEnum):
    """Words at the start of an arena. The calling thread's scratch memory follows."""

    REPORT = 0  # a step's outcome; for a bad index, its value and the size of its axis follow
    STEP = 3
    WORDS = 8


def source(target: Target) -> str:
    return module_text(
        _walk(target), _share(target), _drain(target), _work(target), _together(target), _chained(target)
    )


def _walk(target: Target) -> Function:
    """walk(values, arrays, first step, times). `arrays` is a tuple of numpy arrays: the arena, inputs, outputs.

    `values` starts with the table's address. The table holds the pool's address, the threads and the number of
    steps; then for each step its kernel and its number of arguments; then for each of those the array that it points
    into (or -1), the positions of two values to add, and a constant.
    """
    f = Function("walk", 4, target)
    values, arrays, first, times = f.pointer(f.parameters[0]), f.parameters[1], *f.parameters[2:]
    table = f.pointer(values[0])
    fields = object.__basicsize__ // 8
    items = f.pointer(arrays + tuple.__basicsize__)
    for i in f.loop(0, f.pointer(arrays)[fields]):
        with f.when(((f.pointer(items[i]) + fields + 6).to(I32).load() & _C_CONTIGUOUS).equals(0)):
            f.give(Outcome.NOT_CONTIGUOUS.value)
    header = f.pointer(f.pointer(items[0])[fields])
    header[Header.REPORT] = 0
    arguments, entry, deadline = f.local(I64, MAX_ARGUMENTS), f.variable(3), f.variable(0)
    arguments[0] = header.address
    for step in f.loop(0, table[2]):
        kernel, count, recipes = table[entry.get()], table[entry.get() + 1], table + (entry.get() + 2)
        entry.set(entry.get() + 2 + 4 * count)
        with f.when(step >= first):
            for i in f.loop(0, count):
                array, a, b, constant = (recipes[4 * i + field] for field in range(4))
                base = f.select(array < 0, 0, f.pointer(items[f.max(array, 0)])[fields])
                arguments[i + 1] = base + values[a] + values[b] + constant
            scratch = (header + Header.WORDS).address
            tasks = f.call_address(kernel, arguments.address, -1, scratch)
            is_shared = (tasks > 1) & (table[1] > 1)
            _timed(f, times, 2 * step)
            for shared in f.cases(is_shared):
                if shared:
                    f.call("share", tasks, table[0], table[1], kernel, arguments.address, tasks, scratch)
                else:
                    for task in f.loop(0, f.max(tasks, -tasks)):
                        f.call_address(kernel, arguments.address, task, scratch)
            _timed(f, times, 2 * step + 1)
            header[Header.STEP] = step
            with f.when(header[Header.REPORT].differs(0)):
                f.give(header[Header.REPORT])
            with f.when(tasks > 0):
                now = _clock(f)
                deadline.set(f.select(deadline.get() > 0, deadline.get(), now + SLICE_NANOSECONDS))
                with f.when(now > deadline.get()):
                    f.give(Outcome.PAUSED.value)
    return f


def _share(target: Target) -> Function:
    """share(pool, threads, kernel, arguments, tasks, scratch). While another run holds the pool, it works alone."""
    f = Function("share", 6, target)
    address, threads, kernel, arguments, tasks, scratch = f.parameters
    pool, first = f.pointer(address), f.variable(0)
    with f.repeat() as leave_if:
        leave_if((pool + Pool.HELD).compare_exchange(0, 1))
        f.call_address(kernel, arguments, first.get(), scratch)
        first.set(first.get() + 1)
        with f.when(first.get() >= tasks):
            f.give(0)
    left = tasks - first.get()
    threads = f.min(threads, left)
    pool[Pool.KERNEL], pool[Pool.ARGUMENTS], pool[Pool.THREADS], pool[Pool.DONE] = kernel, arguments, threads, 0
    for i in f.loop(0, threads):
        begin, end = (first.get() + (left * n + threads - 1) // threads for n in (i, i + 1))
        seat = _seat(pool, i)
        (seat + Seat.TASKS).atomic_store(begin | (end << 32))
        with f.when((seat + Seat.ASLEEP).atomic_load().differs(0)):
            _c_call(f, "pthread_cond_signal", seat + Seat.CONDITION)
    others = left - f.call("drain", left, address, f.value(0), scratch)
    spins = f.variable(0)
    with f.repeat() as leave_if:
        leave_if((pool + Pool.DONE).atomic_load() >= others)
        f.relax(spins.get())
        spins.set(spins.get() + 1)
    (pool + Pool.HELD).atomic_store(0)
    return f


def _drain(target: Target) -> Function:
    """drain(pool, seat, scratch) does tasks until none is left, and returns how many.

    A step cannot end while a task of it is unreported, so the step's description is read only after a claim.
    """
    f = Function("drain", 3, target)
    pool, own, scratch = f.pointer(f.parameters[0]), *f.parameters[1:]
    done, distance = f.variable(0), f.variable(0)
    with f.repeat() as leave_if:
        is_own = distance.get().equals(0)
        seat = f.variable(own)
        with f.when(~is_own):
            leave_if(done.get().equals(0) & (own > 0))
            leave_if(distance.get() >= pool[Pool.THREADS])
            seat.set((own + distance.get()) % pool[Pool.THREADS])
        run = _seat(pool, seat.get()) + Seat.TASKS
        tasks = run.atomic_load()
        begin, end = tasks & 0xFFFFFFFF, tasks >> 32
        for is_empty in f.cases(begin >= end):
            if is_empty:
                distance.set(distance.get() + 1)
                continue
            with f.when(run.compare_exchange(tasks, tasks + f.select(is_own, 1, -(1 << 32)))):
                f.call_address(pool[Pool.KERNEL], pool[Pool.ARGUMENTS], f.select(is_own, begin, end - 1), scratch)
                done.set(done.get() + 1)
    f.give(done.get())
    return f


def _work(target: Target) -> Function:
    """work(seat) is a worker's whole life: it spins for a while after each task, then sleeps."""
    f = Function("work", 1, target)
    seat = f.pointer(f.parameters[0])
    pool, spins, deadline = seat[Seat.POOL], f.variable(0), f.variable(0)
    _c_call(f, "pthread_mutex_lock", seat + Seat.MUTEX)
    with f.repeat():
        done = f.call("drain", pool, pool, seat[Seat.INDEX], seat[Seat.SCRATCH])
        with f.when(done > 0):
            (f.pointer(pool) + Pool.DONE).atomic_add(done)
            spins.set(0)
        f.relax(spins.get())
        with f.when((spins.get() % 64).equals(63)):
            now = _clock(f)
            deadline.set(f.select(spins.get() < 64, now + SPIN_NANOSECONDS, deadline.get()))
            with f.when(now > deadline.get()):
                # A signal that comes just too early is lost; its tasks are then taken by others.
                (seat + Seat.ASLEEP).atomic_store(1)
                _c_call(f, "pthread_cond_wait", seat + Seat.CONDITION, seat + Seat.MUTEX)
                (seat + Seat.ASLEEP).atomic_store(0)
                spins.set(0)
        spins.set(spins.get() + 1)
    return f


def _together(target: Target) -> Function:
    """A kernel whose tasks are those of several others.

    Its arguments give their number, then for each one its code, the length of its own arguments, and those.
    """
    f = Function("together", 3, target)
    arguments, task, scratch = f.pointer(f.parameters[0]), *f.parameters[1:]
    position, before, is_shared = f.variable(2), f.variable(0), f.variable(f.constant(False, BOOL))
    for _ in f.loop(0, arguments[1]):
        kernel, own = arguments[position.get()], (arguments + (position.get() + 2)).address
        signed = f.call_address(kernel, own, -1, scratch)
        end = before.get() + f.max(signed, -signed)
        with f.when((task >= 0) & (task < end)):
            f.give(f.call_address(kernel, own, task - before.get(), scratch))
        before.set(end)
        is_shared.set(is_shared.get() | (signed > 0))
        position.set(position.get() + 2 + arguments[position.get() + 1])
    f.give(f.select(is_shared.get(), before.get(), -before.get()))
    return f


def _chained(target: Target) -> Function:
    """A kernel whose every task is that task of several others in turn. It has the arguments of `together`."""
    f = Function("chained", 3, target)
    arguments, task, scratch = f.pointer(f.parameters[0]), *f.parameters[1:]
    position, result = f.variable(2), f.variable(0)
    for _ in f.loop(0, arguments[1]):
        result.set(f.call_address(arguments[position.get()], (arguments + (position.get() + 2)).address, task, scratch))
        position.set(position.get() + 2 + arguments[position.get() + 1])
    f.give(result.get())
    return f


def _seat(pool: Pointer, index: Index) -> Pointer:
    return pool + (index * SEAT_WORDS + Pool.SEATS.value)


def _timed(f: Function, times: Value, position: Index) -> None:
    with f.when(times.differs(0)):
        f.pointer(times)[position] = _clock(f)


def _clock(f: Function) -> Value:
    now = f.local(I64, 2)
    _c_call(f, "clock_gettime", f.constant(time.CLOCK_MONOTONIC, I32), now)
    return now[0] * 1_000_000_000 + now[1]


def _c_call(f: Function, name: str, *args: object) -> None:
    f.call(name, f.constant(0, I32), *args)
