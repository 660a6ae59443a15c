"""The JIT on AArch64: a sample is cross-compiled everywhere, and every case runs where qemu is installed."""

import pytest
from support.jit.emulation import ARM_TARGETS, IS_INSTALLED, Emulator, cross_compiling
from support.jit.families import FAMILIES

import clika_core as clika
from clika_cpu.jit.runtime import objects, scheduler

ELF_MACHINE, AARCH64 = 18, 183


def cases(stride):
    """Only byte products differ with i8mm."""
    return [
        pytest.param(case, name, id=f"{family}{number}-{case}-{name}")
        for name in ARM_TARGETS
        for family, members in FAMILIES.items()
        for number, case in list(enumerate(members))[::stride]
        if name == "neon" or family == "bytes"
    ]


@pytest.mark.parametrize(("case", "target"), cases(stride=5))
def test_kernels_compile(case, target):
    with cross_compiling(ARM_TARGETS[target], lambda *_: None) as objects:
        clika.load(case.model(dynamic=True), optimize=False).close()
    assert {code[ELF_MACHINE] for code in objects} == {AARCH64}


@pytest.mark.parametrize("target", ARM_TARGETS.values(), ids=ARM_TARGETS)
def test_the_scheduler_compiles(target):
    assert objects.compile_all([scheduler.source(target)], target)[0][ELF_MACHINE] == AARCH64


@pytest.fixture(scope="module")
def emulators(tmp_path_factory):
    return {name: Emulator(target, tmp_path_factory.mktemp(name)) for name, target in ARM_TARGETS.items()}


@pytest.mark.slow
@pytest.mark.skipif(not IS_INSTALLED, reason="needs qemu-user and gcc-aarch64-linux-gnu")
@pytest.mark.parametrize(("case", "target"), cases(stride=1))
def test_matches_the_numpy_kernels_under_qemu(emulators, case, target):
    with emulators[target].running():
        case.check(dynamic=True, threads=[2])
