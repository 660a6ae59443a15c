"""Generated AArch64 code, with its scheduler and one worker, run under qemu."""

import contextlib
import ctypes
import shutil
import subprocess
from pathlib import Path
from unittest import mock

import numpy as np
from support.jit.guards import compiling_for

from clika_cpu.jit.codegen.kernel import SCRATCH_BYTES, Outcome
from clika_cpu.jit.runtime import linking, scheduler
from clika_cpu.jit.runtime.objects import compile_all
from clika_cpu.jit.runtime.scheduler import SEAT_WORDS, Header, Pool, Seat
from clika_cpu.jit.runtime.workers import workers
from clika_cpu.jit.target import Target

COMPILER, QEMU = "aarch64-linux-gnu-gcc", "qemu-aarch64"
IS_INSTALLED = bool(shutil.which(COMPILER) and shutil.which(QEMU))
ARM_TARGETS = {
    "neon": Target("aarch64-unknown-linux-gnu", "cortex-a72", frozenset({"neon"})),
    "i8mm": Target("aarch64-unknown-linux-gnu", "neoverse-n2", frozenset({"neon", "dotprod", "i8mm"})),
}
#: Where the driver maps the image, and where the stand-ins for code addresses start. Neither is a host address.
BASE, TOKENS = 1 << 36, 0x7A7A << 48


@contextlib.contextmanager
def cross_compiling(target, adapt):
    """Yields the object files of the kernels, in the order of their tokens."""
    objects = []

    def load(generators, target, exports, threads):
        first = TOKENS + len(objects)
        objects.extend(compile_all((generate() for generate in generators.values()), target, threads))
        return {description: {"kernel": token} for token, description in enumerate(generators, first)}

    workers()  # The host's own scheduler is linked first.
    with mock.patch.object(linking, "load", load), compiling_for(target, adapt):
        yield objects


class Image:
    """The guest's memory."""

    def __init__(self):
        self.data = bytearray(64)

    def add(self, array):
        self.data += bytes(-len(self.data) % 64)
        start = len(self.data)
        self.data += np.asarray(array).tobytes()
        return BASE + start

    def add_arrays(self, addresses):
        """As much of a tuple of contiguous numpy arrays as the scheduler reads."""
        objects = [self.add([0, 0, address, 0, 0, 0, 0, 0, 1]) for address in addresses]
        return self.add([0, 0, len(objects), *[0] * (tuple.__basicsize__ // 8 - 3), *objects])

    def add_pool(self):
        """The addresses of the pool and of the worker's seat."""
        words, seat = np.zeros(Pool.SEATS + 2 * SEAT_WORDS, np.int64), Pool.SEATS + SEAT_WORDS
        words[seat + Seat.SCRATCH], words[seat + Seat.INDEX] = self.add(np.zeros(SCRATCH_BYTES, np.uint8)), 1
        words[seat + Seat.POOL] = self.add([])
        pool = self.add(words)
        return pool, pool + 8 * seat


class Emulator:
    def __init__(self, target, folder):
        self._target, self._folder, self._libraries = target, folder, {}
        source, definitions = Path(__file__).with_name("driver.c"), [f"-DBASE={BASE}", f"-DPAUSED={Outcome.PAUSED:d}"]
        subprocess.run([COMPILER, *definitions, source, "-o", folder / "driver"], check=True)
        self._scheduler = self._library(*compile_all([scheduler.source(target)], target))

    @contextlib.contextmanager
    def running(self):
        """For graphs with two threads."""

        def adapt(program, partition):
            program._walk = lambda values, arrays, *_: self._walk(program, partition, objects, values, arrays)

        with cross_compiling(self._target, adapt) as objects:
            yield

    def _library(self, code):
        if code not in self._libraries:
            path = self._libraries[code] = self._folder / f"{len(self._libraries)}.so"
            path.with_suffix(".o").write_bytes(code)
            subprocess.run([COMPILER, "-shared", path.with_suffix(".o"), "-o", path, "-lm"], check=True)
        return self._libraries[code]

    def _walk(self, program, partition, objects, values, arrays):
        image, table = Image(), np.array(program._table)
        for weights in partition.weights.arrays:
            inside = (table >= weights.ctypes.data) & (table < weights.ctypes.data + weights.nbytes)
            table[inside] += image.add(weights) - weights.ctypes.data
        table[0], seat = image.add_pool()
        (numbers,) = (np.array(b.values) for b in program._bindings.values() if b.address == values)
        numbers[0] = image.add(table)
        addresses = [image.add(array) for array in arrays]
        header = image.add(numbers), image.add_arrays(addresses), seat, addresses[0] + 8 * Header.STEP
        image.data[16:48] = np.array(header).tobytes()

        symbols = {TOKENS + i: (self._library(code), "kernel") for i, code in enumerate(objects)}
        symbols[workers().together] = self._scheduler, "together"
        symbols[workers().chained] = self._scheduler, "chained"
        patches = [0, self._scheduler, "walk", 8, self._scheduler, "work"]
        for position, word in enumerate(table.tolist()):
            patches += [numbers[0] - BASE + 8 * position, *symbols[word]] if word in symbols else []
        (path := self._folder / "image").write_bytes(image.data)
        command = [QEMU, "-cpu", "max" if self._target.has("i8mm") else self._target.cpu]
        command += ["-L", "/usr/aarch64-linux-gnu", self._folder / "driver", path, *patches]
        subprocess.run([*map(str, command)], check=True)

        memory, skipped = path.read_bytes(), range(1, 1 + len(partition.inputs))
        for position, (array, address) in enumerate(zip(arrays, addresses, strict=True)):
            if position not in skipped:
                ctypes.memmove(array.ctypes.data, memory[address - BASE :][: array.nbytes], array.nbytes)
        return int(np.frombuffer(memory, np.int64, 1, 48)[0])
