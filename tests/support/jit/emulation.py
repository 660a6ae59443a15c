"""Linked AArch64 images, with their scheduler and one worker, run under qemu."""

import contextlib
import ctypes
import shutil
import subprocess
from pathlib import Path

import numpy as np
from support.jit.guards import HOST, call_at, compiling_for

from clika_cpu import loader
from clika_cpu.jit.image import cache, scheduler
from clika_cpu.jit.image.linker import Linker
from clika_cpu.jit.target import Target
from clika_cpu.loader import interpreter
from clika_cpu.loader.layout import SCRATCH_BYTES, Board, Header, Outcome, Seat, Table, Values
from clika_cpu.loader.program import relocated_table

COMPILER, QEMU = "aarch64-linux-gnu-gcc", "qemu-aarch64"
IS_INSTALLED = bool(shutil.which(COMPILER) and shutil.which(QEMU))
ARM_TARGETS = {
    "neon": Target("aarch64-unknown-linux-gnu", "cortex-a72", frozenset({"neon"})),
    "dotprod": Target("aarch64-unknown-linux-gnu", "neoverse-n1", frozenset({"neon", "dotprod"})),
    "i8mm": Target("aarch64-unknown-linux-gnu", "neoverse-n2", frozenset({"neon", "dotprod", "i8mm"})),
}
#: Where the driver maps the guest's memory.
BASE = 1 << 36
PAGE = 1 << 16


def load_on_host(image, context):
    """A program that computes its sizes with this processor's scheduler. It cannot walk."""
    (code,) = cache.object_files({"scheduler": lambda: scheduler.source(HOST)}, HOST).values()
    linker = Linker()
    contents = {**image.contents, "scheduler": linker.contents(linker.add(code))}
    contents["code"] = {**contents["code"], "imports": {}}
    return loader.load(image._replace(contents=contents), context)


class GuestMemory:
    """It starts with the driver's header, and then has the code."""

    def __init__(self):
        self.data = bytearray(PAGE)
        #: The offsets of pointers, each followed by the name of its C function.
        self.imports = []

    def add(self, array):
        self.data += bytes(-len(self.data) % 64)
        start = len(self.data)
        self.data += np.asarray(array).tobytes()
        return BASE + start

    def add_code(self, linked):
        start = len(self.data)
        self.data += linked["bytes"] + bytes(-len(linked["bytes"]) % PAGE)
        self.imports += [word for name, offset in linked["imports"].items() for word in (start + offset, name)]
        return BASE + start

    def add_arrays(self, addresses):
        """As much of a tuple of contiguous numpy arrays as the scheduler reads."""
        fields, objects = np.zeros(interpreter.ARRAY_FLAGS // 8 + 1, np.int64), []
        for address in addresses:
            fields[interpreter.ARRAY_DATA // 8], fields[-1] = address, 1
            objects.append(self.add(fields))
        return self.add(objects) - interpreter.TUPLE_ITEMS

    def add_board(self):
        """The addresses of the board and of the worker's seat."""
        words, seat = np.zeros(Board.SEATS + 2 * Seat.WORDS, np.int64), Board.SEATS + Seat.WORDS
        words[seat + Seat.SCRATCH], words[seat + Seat.INDEX] = self.add(np.zeros(SCRATCH_BYTES, np.uint8)), 1
        words[seat + Seat.BOARD] = self.add([])
        board = self.add(words)
        return board, board + 8 * seat


class Emulator:
    def __init__(self, target, folder, cpu=None):
        self._target, self._folder = target, folder
        self._cpu = cpu or ("max" if target.has("i8mm") else target.cpu)
        constants = {"BASE": BASE, "PAGE": PAGE, "PAUSED": Outcome.PAUSED, "FIRST_ENTRY": Table.FIRST_ENTRY}
        definitions = [f"-D{name}={value}" for name, value in constants.items()]
        source = Path(__file__).with_name("driver.c")
        subprocess.run([COMPILER, *definitions, source, "-o", folder / "driver"], check=True)

    @contextlib.contextmanager
    def running(self):
        """For graphs with two threads."""

        def adapt(program, partition):
            program._walk = lambda values, arrays, *_: self._walk(
                program.image.contents, call_at(program, values).sizes, arrays, len(partition.inputs)
            )

        with compiling_for(self._target, adapt, load_on_host):
            yield

    def _walk(self, contents, sizes, arrays, input_count):
        guest = GuestMemory()
        origins = [guest.add_code(contents["code"]), guest.add_code(contents["scheduler"])]
        code_bytes = len(guest.data) - PAGE
        functions = [origins[1] + contents["scheduler"]["exports"][name] for name in ("walk", "work", "evaluate")]
        origins += map(guest.add, contents["weights"])
        board, seat = guest.add_board()
        values = np.frombuffer(contents["sizes"]["values"], np.int64).copy()
        values[Values.TABLE] = guest.add(relocated_table(contents, origins, board, 2))
        values[Values.THREADS] = 2
        for name, position in contents["sizes"]["symbols"].items():
            values[position] = sizes[name]
        instructions = np.frombuffer(contents["sizes"]["instructions"], np.int64)
        addresses = [guest.add(array) for array in arrays]
        header = [0, *functions, guest.add(values), guest.add_arrays(addresses), seat, guest.add(instructions)]
        header += len(instructions), code_bytes, addresses[0] + 8 * Header.RESUME
        guest.data[: 8 * len(header)] = np.array(header).tobytes()

        (path := self._folder / "memory").write_bytes(guest.data)
        command = [QEMU, "-cpu", self._cpu, "-L", "/usr/aarch64-linux-gnu", self._folder / "driver", path]
        subprocess.run([*map(str, command + guest.imports)], check=True)

        memory, skipped = path.read_bytes(), range(1, 1 + input_count)
        for position, (array, address) in enumerate(zip(arrays, addresses, strict=True)):
            if position not in skipped:
                ctypes.memmove(array.ctypes.data, memory[address - BASE :][: array.nbytes], array.nbytes)
        return int(np.frombuffer(memory, np.int64, 1)[0])
