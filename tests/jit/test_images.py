"""Images hold no address, load without LLVM, and run at any thread count and into the caller's buffers."""

import gc
import pickle
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.jit.cases import Case, normal, weights
from support.jit.guards import HOST, compiling_for
from support.runtime import refused

import clika_core as clika
from clika_core.backend import LoadContext, ProgramImage
from clika_core.loops import dims
from clika_cpu import loader
from clika_cpu.device import CpuDevice
from clika_cpu.jit.image import cache
from clika_cpu.jit.image.linker import Linker, LinkError
from clika_cpu.jit.image.sizes import SizeWriter
from clika_cpu.loader.sizes import SizeProgram

# Tan calls the C library.
LAYER = Case("h = MatMul(x, w) y = Tan(h) y1 = Softmax(h)", x=normal("M", 300), w=weights(300, 200, scale=0.01))
X = np.random.default_rng(0).standard_normal((150, 300), np.float32)


def image_of(case):
    images = []
    with compiling_for(HOST, lambda program, _: images.append(program.image)):
        clika.load(case.model(dynamic=True), optimize=False, threads=1).close()
    (image,) = images
    return image


def program_of(image, threads=1):
    return loader.load(image, LoadContext(CpuDevice(), threads, {}))


def sizes_of(image, size):
    return dict.fromkeys(image.contents["sizes"]["symbols"], size)


@pytest.fixture(scope="module")
def image():
    return image_of(LAYER)


@pytest.fixture(scope="module")
def expected(image):
    outputs = program_of(image)([X], sizes_of(image, len(X)), None)
    np.testing.assert_allclose(outputs[0], np.tan(X @ LAYER.constants["w"]), rtol=1e-3, atol=1e-4)
    return [y.tobytes() for y in outputs]


ELSEWHERE = """
import pickle, sys
import clika_cpu
from clika_core.backend import LoadContext, ProgramImage
contents, x, sizes = pickle.load(sys.stdin.buffer)
before = set(sys.modules)
clika_cpu.clika_weight_packers("cpu")
compiler, _ = clika_cpu.clika_partition_compilers("cpu")
(device := clika_cpu.CpuDevice()).fingerprint()
outputs = compiler.load(ProgramImage(contents, []), LoadContext(device, 2, {}))([x], sizes, None)
pickle.dump((outputs, set(sys.modules) - before, device.fingerprint()), sys.stdout.buffer)
"""


def test_another_process_runs_it_without_the_compiler(image, expected):
    given = pickle.dumps((image.contents, X, sizes_of(image, len(X))))
    answer = subprocess.run([sys.executable, "-c", ELSEWHERE], input=given, stdout=subprocess.PIPE, check=True)
    outputs, modules, fingerprint = pickle.loads(answer.stdout)
    assert [y.tobytes() for y in outputs] == expected
    assert not [name for name in modules if name.startswith(("llvmlite", "onnx", "clika_core.loops", "clika_cpu.jit"))]
    assert fingerprint == CpuDevice().fingerprint()


def test_two_compilations_give_the_same_bytes(image):
    again = image_of(LAYER)
    assert all(again.contents[part] == image.contents[part] for part in ("code", "table", "relocations", "sizes"))


@pytest.mark.parametrize("threads", [2, 3, 64])
def test_the_thread_count_changes_no_bit(image, expected, threads):
    assert [y.tobytes() for y in program_of(image, threads)([X], sizes_of(image, len(X)), None)] == expected


@pytest.mark.parametrize(
    "misfit",
    [
        None,
        np.zeros((150, 200)),
        np.zeros((150, 200), ">f4"),
        np.zeros((200, 150), np.float32),
    ],
    ids=["none", "type", "byte order", "shape"],
)
def test_a_buffer_is_written_in_place_only_if_it_fits(image, expected, misfit):
    fit = np.zeros((150, 200), np.float32)
    outputs = program_of(image).run_into([X], sizes_of(image, len(X)), None, [fit, misfit])
    assert outputs[0] is fit and outputs[1] is not misfit and not np.any(misfit)
    assert [y.tobytes() for y in outputs] == expected


def test_a_run_that_may_be_abandoned_leaves_the_buffers_alone(image, expected, monkeypatch):
    monkeypatch.setattr(loader.program, "LONG_STEP", 1)
    buffers = [np.zeros((150, 200), np.float32) for _ in expected]
    outputs = program_of(image).run_into([X], sizes_of(image, len(X)), None, buffers)
    assert [y.tobytes() for y in outputs] == expected and not np.any(buffers)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_code_is_never_writable_and_goes_with_its_program(image):
    def permissions():
        for line in Path("/proc/self/maps").read_text().splitlines():
            start, end = (int(bound, 16) for bound in line.split()[0].split("-"))
            if start <= address < end:
                return line.split()[1]
        return ""

    gc.collect()
    program = program_of(image)
    address = program._code.address
    assert permissions() == "r-xp"
    del program
    assert "x" not in permissions()


def test_a_function_that_the_c_library_lacks_is_an_error(image):
    code = {**image.contents["code"], "imports": {"no_such_function": 0}}
    with pytest.raises(clika.ClikaError, match="no_such_function"):
        program_of(ProgramImage({**image.contents, "code": code}, image.steps))


def object_file(source):
    return cache.object_files({source: lambda: source}, HOST)[source]


@pytest.mark.parametrize(
    ("data", "message"), [("external global i64", "neither defined"), ("global i64 1", "neither code nor constants")]
)
def test_the_linker_refuses_variables(data, message):
    source = f"@x = {data}\ndefine i64 @f() nounwind {{\n%x = load i64, ptr @x\nret i64 %x\n}}"
    with pytest.raises(LinkError, match=message):
        Linker().add(object_file(source))


def test_the_linker_refuses_an_absolute_address():
    with pytest.raises(LinkError, match="unknown relocation"):
        Linker()._relocate(struct.unpack_from("<H", object_file(""), 18)[0], 1, 0, 0)


@pytest.mark.parametrize("values", [(0, 0), (7, 3), (-7, 3), (-9, 3), (2**63 - 1, 5), (-(2**63), 5), (2**40, 2**48)])
def test_sizes_are_exact_even_where_a_part_overflows(image, values):
    a, b = dims.symbol("a", -(2**63), 2**63 - 1), dims.symbol("b")
    wanted = [a, a // b, a // 4, dims.minimum(dims.maximum(a * b + b, -5), 100), (a * b + 2**70) // (b * b + 2**66)]
    writer, sizes = SizeWriter(), dict(zip("ab", values, strict=True))
    positions = [writer.dim(dim) for dim in wanted]
    program = SizeProgram(writer.contents(writer.dim(0)), 0, 1, program_of(image)._scheduler)
    assert tuple(program.values(sizes)[position] for position in positions) == dims.evaluator(wanted)(sizes)


def test_sizes_are_rounded_down_by_generated_code(image):
    a, writer = dims.symbol("a", -100), SizeWriter()
    position = writer.dim(dims.minimum(a // 4 * a, 20))
    program = SizeProgram(writer.contents(writer.dim(0)), 0, 1, program_of(image)._scheduler)
    program._without_overflow = None
    assert [program.values({"a": a})[position] for a in range(-12, 12)] == [min(a // 4 * a, 20) for a in range(-12, 12)]


@pytest.mark.parametrize("rows", [2**40, 2**62])
def test_sizes_beyond_all_memory_are_refused(image, rows):
    with refused("RESOURCE_EXHAUSTED", "this run needs"):
        program_of(image).memory_needed(sizes_of(image, rows))
