"""The JIT on AArch64 and other systems: a sample is cross-compiled, and every case runs under qemu."""

import pytest
from support.jit.cases import Case, normal
from support.jit.emulation import ARM_TARGETS, IS_INSTALLED, Emulator, load_on_host
from support.jit.families import FAMILIES
from support.jit.guards import X86_TARGETS, compiling_for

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


@pytest.mark.parametrize(
    ("target", "wait"),
    [
        (Target("arm64-apple-darwin23.0.0", "apple-m1", frozenset({"dotprod"})), "pthread_cond_wait"),
        (Target("x86_64-pc-windows-msvc", "haswell", X86_TARGETS["avx2"].features), "win64.SleepConditionVariableSRW"),
    ],
    ids=["macos", "windows"],
)
def test_kernels_for_other_systems_link_and_import_only_by_their_rules(target, wait):
    images = []
    with compiling_for(target, lambda program, _: images.append(program.image), load_on_host):
        for case in (Case("y = Tan(x)", x=normal("N")), *(members[0] for members in FAMILIES.values())):
            clika.load(case.model(dynamic=True), optimize=False).close()
    imports = {name for image in images for part in ("code", "scheduler") for name in image.contents[part]["imports"]}
    assert {wait, "win64." * target.is_windows + "tanf"} <= imports
    assert all(name.startswith("win64.") == target.is_windows for name in imports)


@pytest.mark.slow
@pytest.mark.skipif(not IS_INSTALLED, reason="needs qemu-user and gcc-aarch64-linux-gnu")
def test_the_code_for_an_apple_core_runs_under_qemu(tmp_path):
    """Apple's number for its clock names another clock on Linux, which the walk only compares with itself."""
    target = Target("arm64-apple-darwin23.0.0", "apple-m2", frozenset({"dotprod", "i8mm", "lse", "fullfp16"}))
    with Emulator(target, tmp_path).running():
        for members in FAMILIES.values():
            members[1].check(dynamic=True, threads=[2])


@pytest.mark.posix
def test_features_are_read_from_both_capability_words():
    from clika_cpu.loader.system.posix import features_among

    assert features_among(1 << 20 | 1 << 64 + 13) == {"dotprod", "i8mm"}
