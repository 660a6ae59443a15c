"""The JIT on AArch64: a sample is cross-compiled everywhere, and every case runs where qemu is installed."""

import pytest
from support.jit.emulation import ARM_TARGETS, IS_INSTALLED, Emulator, load_on_host
from support.jit.families import FAMILIES
from support.jit.guards import compiling_for

import clika_core as clika
from clika_cpu.jit.target import Target

RETURN = bytes.fromhex("c0035fd6")


def cases(stride):
    """Only products of bytes differ with dotprod and i8mm."""
    return [
        pytest.param(case, name, id=f"{family}{number}-{case}-{name}")
        for name in ARM_TARGETS
        for family, members in FAMILIES.items()
        for number, case in list(enumerate(members))[::stride]
        if name == "neon" or family in ("bytes", "low_bits")
    ]


@pytest.mark.parametrize(("case", "target"), cases(stride=5))
def test_kernels_compile_and_link(case, target):
    images = []
    with compiling_for(ARM_TARGETS[target], lambda program, _: images.append(program.image), load_on_host):
        clika.load(case.model(dynamic=True), optimize=False).close()
    assert images and all(RETURN in image.contents[part]["bytes"] for image in images for part in ("code", "scheduler"))


@pytest.fixture(scope="module")
def emulators(tmp_path_factory):
    return {name: Emulator(target, tmp_path_factory.mktemp(name)) for name, target in ARM_TARGETS.items()}


@pytest.mark.slow
@pytest.mark.skipif(not IS_INSTALLED, reason="needs qemu-user and gcc-aarch64-linux-gnu")
@pytest.mark.parametrize(("case", "target"), cases(stride=1))
def test_matches_the_numpy_kernels_under_qemu(emulators, case, target):
    with emulators[target].running():
        case.check(dynamic=True, threads=[2])


@pytest.mark.slow
@pytest.mark.skipif(not IS_INSTALLED, reason="needs qemu-user and gcc-aarch64-linux-gnu")
@pytest.mark.parametrize("core", ["cortex-x3", "neoverse-v3", "a64fx", "apple-m4"])
def test_nothing_is_used_that_the_cores_name_implies_and_the_system_withholds(core, tmp_path, capfd):
    """A Cortex-A53 has nothing beyond the first version of the architecture."""
    emulator = Emulator(Target("aarch64-unknown-linux-gnu", core, frozenset({"neon"})), tmp_path, "cortex-a53")
    with emulator.running():
        for members in FAMILIES.values():
            members[len(core) % len(members)].check(dynamic=True, threads=[2])
    assert not capfd.readouterr().err


def test_features_are_read_from_both_capability_words():
    from clika_cpu.loader.system.posix import features_among

    assert features_among(1 << 20 | 1 << 64 + 13) == {"dotprod", "i8mm"}
