"""What generated code and the loader agree on. Positions count words of 64 bits.

A run walks a program's *table*, whose entries call kernels. Their arguments are made from the run's *arrays* (the
arena, the inputs, then the outputs) and its *values*, which are all the numbers that depend on the sizes.
"""

from typing import Final

#: Each thread has this much memory of its own for a task to use.
SCRATCH_BYTES = 4 << 20
#: Far enough apart that two threads never share a cache line, or a prefetched pair.
SPACING = 16
MAX_ARGUMENTS = 2048
#: The most runs that go through one walk.
MAX_JOINT_RUNS = 16
#: Starts the name of an imported function that is called by Windows' convention.
WINDOWS_PREFIX = "win64."


class Outcome:
    """What a step reports, and how a walk ends."""

    FINISHED: Final = 0
    PAUSED: Final = 1
    NOT_CONTIGUOUS: Final = 2
    BAD_INDEX: Final = 3
    RESIZE: Final = 4  # a loop's outputs need another number of rows before the walk goes on
    JUMP: Final = 5  # never ends a walk


class Table:
    """The first words of a table. The entries follow."""

    END: Final = 0  # the position after the last entry
    ARRAYS: Final = 1  # their number
    # The loader fills in the rest.
    BOARD: Final = 2
    THREADS: Final = 3
    # Where, in bytes, this interpreter keeps a tuple's items and an array's address and flags.
    TUPLE_ITEMS: Final = 4
    ARRAY_DATA: Final = 5
    ARRAY_FLAGS: Final = 6
    FIRST_ENTRY: Final = 7


class Call:
    """An entry that calls a kernel. Its arguments follow."""

    STEP: Final = 0  # which of the program's steps it is, for profiles and errors
    KERNEL: Final = 1
    ARGUMENT_COUNT: Final = 2
    JUMP: Final = 3  # the entry to go on at, if the kernel reports a jump
    WORDS: Final = 4


class ArgumentField:
    """An argument is the sum of an array's address, a value and a constant."""

    ARRAY: Final = 0  # or NO_ARRAY
    VALUE: Final = 1
    CONSTANT: Final = 2
    WORDS: Final = 3


NO_ARRAY, ARENA = -1, 0


class Origin:
    """What a word of a stored table may be relative to. The loader adds the address."""

    CODE: Final = 0
    SCHEDULER: Final = 1
    FIRST_WEIGHT: Final = 2


class Values:
    """The first values. The size program places its symbols, constants and results after them."""

    TABLE: Final = 0
    ZERO: Final = 1
    THREADS: Final = 2  # that kernels cut their work for
    FIRST_COMPUTED: Final = 3


class Operation:
    """An instruction of a size program is one of these, then the positions of its result and its two operands."""

    ADD: Final = 0
    MULTIPLY: Final = 1
    FLOOR_DIVIDE: Final = 2
    MIN: Final = 3
    MAX: Final = 4


class Header:
    """The first words of an arena. The calling thread's scratch memory follows, and then the slots."""

    REPORT: Final = 0  # a step's outcome; for a bad index, its value and the size of its axis follow, or the rows
    STEP: Final = 3  # the step that ran last
    RESUME: Final = 4  # the entry at which a paused walk goes on
    #: Set by another thread to have the walk skip its tasks and pause. It is never cleared: the arena is dropped.
    STOP: Final = SPACING
    WORDS: Final = 2 * SPACING


RESERVED_BYTES = 8 * Header.WORDS + SCRATCH_BYTES


class Log:
    """What a walk writes for a profile: the number of records, then the records of the steps that ran."""

    COUNT: Final = 0
    FIRST_RECORD: Final = 1
    RECORD_WORDS: Final = 3  # the step, its start and its end
    #: With this many records the walk pauses at its next jump. Until then, each step may add one more.
    FULL: Final = 4096


class Board:
    """The block through which a walk hands a step to the workers. Seat 0 is for the thread that holds the board."""

    HELD: Final = 0
    KERNEL: Final = SPACING
    ARGUMENTS: Final = SPACING + 1
    THREADS: Final = SPACING + 2
    DONE: Final = 2 * SPACING
    SEATS: Final = 3 * SPACING


class Seat:
    """One thread's part of the board."""

    TASKS: Final = 0  # the first in the low half, the end in the high half
    ASLEEP: Final = 1
    INDEX: Final = 2
    BOARD: Final = 3
    SCRATCH: Final = 4
    MUTEX: Final = SPACING
    CONDITION: Final = 2 * SPACING
    WORDS: Final = 3 * SPACING
