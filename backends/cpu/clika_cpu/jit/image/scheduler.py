"""The native scheduler: walks a program's table of steps, and shares each step's tasks among the workers.

Every thread is dealt a run of tasks, so that it meets the same rows layer after layer. It takes them from the
front, then takes from the back of the others' runs, so that a thread that is descheduled holds nobody up.
"""

from clika_cpu.jit.codegen import system_calls
from clika_cpu.jit.codegen.function import Function, Variable, module_text
from clika_cpu.jit.codegen.values import BOOL, I32, I64, Index, Pointer, Value
from clika_cpu.jit.image.sizes import evaluate
from clika_cpu.jit.target import Target
from clika_cpu.loader.layout import (
    ARENA,
    MAX_ARGUMENTS,
    NO_ARRAY,
    ArgumentField,
    Board,
    Call,
    Header,
    Log,
    Outcome,
    Seat,
    Table,
    Values,
)

SPIN_NANOSECONDS = 1_000_000
#: After this long the walk returns to Python, which may have a signal to handle, or stop the run.
SLICE_NANOSECONDS = 50_000_000
#: A loop of short steps looks at the clock after this many jumps.
JUMPS_PER_LOOK = 32
_C_CONTIGUOUS = 1


def source(target: Target) -> str:
    writers = _walk, _share, _drain, _work, _together, _chained, evaluate
    return module_text(*(write(target) for write in writers))


def _walk(target: Target) -> Function:
    """walk(values, arrays, first entry, log) runs a table's entries, and gives an `Outcome`.

    `arrays` is a tuple of numpy arrays. `log`, unless it is 0, is the address of a `Log`.
    """
    f = Function("walk", 4, target, entry=True)
    walk = _Walk(f)
    walk.check_arrays()
    position = f.variable(f.parameters[2])
    with f.repeat() as leave_if:
        leave_if(position.get() >= walk.table[Table.END])
        entry = walk.table + position.get()
        position.set(position.get() + Call.WORDS + entry[Call.ARGUMENT_COUNT] * ArgumentField.WORDS)
        tasks = walk.call(entry)
        with f.when((walk.header + Header.STOP).atomic_load().differs(0)):
            f.give(Outcome.PAUSED)
        with f.when(walk.header[Header.REPORT].differs(0)):
            walk.follow_report(entry, position)
        # A step that is not worth sharing is too short to be worth a look at the clock.
        with f.when(tasks > 0):
            walk.pause_if_late(position.get())
    return f


class _Walk:
    """Writes the parts of `walk`."""

    def __init__(self, f: Function) -> None:
        self.f, self.values, self._log = f, f.pointer(f.parameters[0]), f.parameters[3]
        self.table = f.pointer(self.values[Values.TABLE])
        self._arrays = f.pointer(f.parameters[1] + self.table[Table.TUPLE_ITEMS])
        self._data_offset = self.table[Table.ARRAY_DATA]
        self.header = f.pointer(self._address_of(ARENA))
        self.header[Header.REPORT] = 0
        self._arguments, self._deadline = f.local(I64, MAX_ARGUMENTS), f.variable(0)
        self._arguments[0] = self.header.address
        self._jumps = f.variable(0)

    def check_arrays(self) -> None:
        f = self.f
        for i in f.loop(0, self.table[Table.ARRAYS]):
            flags = f.pointer(self._arrays[i] + self.table[Table.ARRAY_FLAGS], I32).load()
            with f.when((flags & _C_CONTIGUOUS).equals(0)):
                f.give(Outcome.NOT_CONTIGUOUS)

    def argument(self, fields: Pointer) -> Value:
        array = fields[ArgumentField.ARRAY]
        base = self.f.select(array.equals(NO_ARRAY), 0, self._address_of(self.f.max(array, ARENA)))
        return base + self.values[fields[ArgumentField.VALUE]] + fields[ArgumentField.CONSTANT]

    def call(self, entry: Pointer) -> Value:
        """Run a `Call`. Gives the kernel's count of tasks."""
        f, header, arguments = self.f, self.header, self._arguments.address
        step, kernel, threads = entry[Call.STEP], entry[Call.KERNEL], self.table[Table.THREADS]
        for i in f.loop(0, entry[Call.ARGUMENT_COUNT]):
            self._arguments[i + 1] = self.argument(entry + (Call.WORDS + i * ArgumentField.WORDS))
        scratch = (header + Header.WORDS).address
        tasks = f.call_address(kernel, arguments, -1, scratch)
        with f.when(self._log.differs(0)):
            record = self._next_record()
            record[0], record[1] = step, system_calls.nanoseconds(f)
        for shared in f.cases((tasks > 1) & (threads > 1)):
            if shared:
                f.call("share", tasks, self.table[Table.BOARD], threads, kernel, arguments, tasks, scratch)
            else:
                for task in f.loop(0, f.max(tasks, -tasks)):
                    _do_task(f, kernel, arguments, task, scratch)
        with f.when(self._log.differs(0)):
            self._next_record()[2] = system_calls.nanoseconds(f)
            f.pointer(self._log)[Log.COUNT] = f.pointer(self._log)[Log.COUNT] + 1
        header[Header.STEP] = step
        return tasks

    def follow_report(self, entry: Pointer, position: Variable) -> None:
        """Take the entry's jump, or else end the walk with what its kernel reported."""
        f, header = self.f, self.header
        with f.when(header[Header.REPORT].differs(Outcome.JUMP)):
            self._leave(header[Header.REPORT], position.get())
        header[Header.REPORT] = 0
        position.set(entry[Call.JUMP])
        with f.when(self._log.differs(0)), f.when(f.pointer(self._log)[Log.COUNT] >= Log.FULL):
            self._leave(Outcome.PAUSED, position.get())
        self._jumps.set(self._jumps.get() + 1)
        with f.when((self._jumps.get() % JUMPS_PER_LOOK).equals(0)):
            self.pause_if_late(position.get())

    def pause_if_late(self, resume: Value) -> None:
        f, deadline = self.f, self._deadline
        now = system_calls.nanoseconds(f)
        deadline.set(f.select(deadline.get() > 0, deadline.get(), now + SLICE_NANOSECONDS))
        with f.when(now > deadline.get()):
            self._leave(Outcome.PAUSED, resume)

    def _leave(self, outcome: Index, resume: Value) -> None:
        self.header[Header.RESUME] = resume
        self.f.give(outcome)

    def _address_of(self, array: Index) -> Value:
        return self.f.pointer(self._arrays[array] + self._data_offset).load()

    def _next_record(self) -> Pointer:
        log = self.f.pointer(self._log)
        return log + (log[Log.COUNT] * Log.RECORD_WORDS + Log.FIRST_RECORD)


def _share(target: Target) -> Function:
    """share(board, threads, kernel, arguments, tasks, scratch). While another run holds the board, it works alone."""
    f = Function("share", 6, target)
    address, threads, kernel, arguments, tasks, scratch = f.parameters
    board, first = f.pointer(address), f.variable(0)
    with f.repeat() as leave_if:
        leave_if((board + Board.HELD).compare_exchange(0, 1))
        _do_task(f, kernel, arguments, first.get(), scratch)
        first.set(first.get() + 1)
        with f.when(first.get() >= tasks):
            f.give(0)
    left = tasks - first.get()
    threads = f.min(threads, left)
    board[Board.KERNEL], board[Board.ARGUMENTS], board[Board.THREADS], board[Board.DONE] = kernel, arguments, threads, 0
    for i in f.loop(0, threads):
        begin, end = (first.get() + (left * n + threads - 1) // threads for n in (i, i + 1))
        seat = _seat(board, i)
        (seat + Seat.TASKS).atomic_store(begin | (end << 32))
        with f.when((seat + Seat.ASLEEP).atomic_load().differs(0)):
            system_calls.wake(f, seat + Seat.CONDITION)
    others = left - f.call("drain", left, address, f.value(0), scratch)
    spins = f.variable(0)
    with f.repeat() as leave_if:
        leave_if((board + Board.DONE).atomic_load() >= others)
        system_calls.relax(f, spins.get())
        spins.set(spins.get() + 1)
    (board + Board.HELD).atomic_store(0)
    return f


def _drain(target: Target) -> Function:
    """drain(board, seat, scratch) does tasks until none is left, and returns how many.

    A step cannot end while a task of it is unreported, so the step's description is read only after a claim.
    """
    f = Function("drain", 3, target)
    board, own, scratch = f.pointer(f.parameters[0]), *f.parameters[1:]
    done, distance = f.variable(0), f.variable(0)
    with f.repeat() as leave_if:
        is_own = distance.get().equals(0)
        seat = f.variable(own)
        with f.when(~is_own):
            leave_if(done.get().equals(0) & (own > 0))
            leave_if(distance.get() >= board[Board.THREADS])
            seat.set((own + distance.get()) % board[Board.THREADS])
        run = _seat(board, seat.get()) + Seat.TASKS
        tasks = run.atomic_load()
        begin, end = tasks & 0xFFFFFFFF, tasks >> 32
        for is_empty in f.cases(begin >= end):
            if is_empty:
                distance.set(distance.get() + 1)
                continue
            with f.when(run.compare_exchange(tasks, tasks + f.select(is_own, 1, -(1 << 32)))):
                _do_task(f, board[Board.KERNEL], board[Board.ARGUMENTS], f.select(is_own, begin, end - 1), scratch)
                done.set(done.get() + 1)
    f.give(done.get())
    return f


def _work(target: Target) -> Function:
    """work(seat) is a worker's whole life: it spins for a while after each task, then sleeps."""
    f = Function("work", 1, target, entry=True)
    seat = f.pointer(f.parameters[0])
    board, spins, deadline = seat[Seat.BOARD], f.variable(0), f.variable(0)
    system_calls.lock(f, seat + Seat.MUTEX)
    with f.repeat():
        done = f.call("drain", board, board, seat[Seat.INDEX], seat[Seat.SCRATCH])
        with f.when(done > 0):
            (f.pointer(board) + Board.DONE).atomic_add(done)
            spins.set(0)
        system_calls.relax(f, spins.get())
        with f.when((spins.get() % 64).equals(63)):
            now = system_calls.nanoseconds(f)
            deadline.set(f.select(spins.get() < 64, now + SPIN_NANOSECONDS, deadline.get()))
            with f.when(now > deadline.get()):
                # A signal that comes just too early is lost; its tasks are then taken by others.
                (seat + Seat.ASLEEP).atomic_store(1)
                system_calls.sleep(f, seat + Seat.CONDITION, seat + Seat.MUTEX)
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


def _do_task(f: Function, kernel: Value, arguments: Value, task: Index, scratch: Value) -> None:
    """Unless the run is being stopped. No task waits for one that has not begun, so any may be left out."""
    header = f.pointer(f.pointer(arguments)[0])
    with f.when((header + Header.STOP).atomic_load().equals(0)):
        f.call_address(kernel, arguments, task, scratch)


def _seat(board: Pointer, index: Index) -> Pointer:
    return board + (index * Seat.WORDS + Board.SEATS)
