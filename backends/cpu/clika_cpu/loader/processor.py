"""Asks the processor and the system what LLVM would ask them, without importing LLVM."""

from __future__ import annotations

import ctypes
import functools
import sys

from clika_cpu.loader.code import MappedCode
from clika_cpu.loader.system import system

# cpuid(leaf, subleaf, registers):
# push rbx; mov r8, rdx; mov eax, edi; mov ecx, esi; cpuid; store all four; pop rbx; ret
_CPUID = bytes.fromhex("53 4989d0 89f8 89f1 0fa2 418900 41895804 41894808 4189500c 5b c3")
# The registers that the system saves, and so lets programs use: xor ecx, ecx; xgetbv; ret
_XGETBV = bytes.fromhex("31c9 0f01d0 c3")
_EXTENDED, _OSXSAVE = 0x80000000, 1 << 27
#: Leaves and subleaves, with the registers that tell the model and its features. The others differ from core to core.
_LEAVES = {
    (0, 0): "abcd",
    (1, 0): "acd",
    (7, 0): "abcd",
    (7, 1): "abcd",
    (0xD, 1): "a",
    (0x14, 0): "b",
    (0x19, 0): "b",
    (0x1E, 1): "a",
    (0x24, 0): "b",
    (_EXTENDED + 1, 0): "cd",
    (_EXTENDED + 8, 0): "b",
    (_EXTENDED + 0x21, 0): "a",
}


@functools.cache
def fingerprint() -> str | None:
    """The same in two processes only if the same code would be generated for both. None if that cannot be told."""
    if system.MACHINE == "x86_64":
        facts = _x86_facts()
    elif system.MACHINE == "aarch64" and sys.platform in ("linux", "darwin"):
        facts = system.arm_model()
    else:
        return None
    return " ".join([sys.platform, system.MACHINE, *facts])


def _x86_facts() -> list[str]:
    both = _XGETBV + system.ARGUMENT_ADAPTER + _CPUID
    code = MappedCode({"bytes": both, "imports": {}, "exports": {"xgetbv": 0, "cpuid": len(_XGETBV)}})
    word = ctypes.c_uint32

    @functools.cache
    def cpuid(leaf: int, subleaf: int) -> dict[str, int]:
        ctypes.CFUNCTYPE(None, word, word, ctypes.c_void_p)(code.exports["cpuid"])(leaf, subleaf, found := (word * 4)())
        return dict(zip("abcd", found, strict=True))

    # The first leaf of each range tells where the range ends.
    words = [
        cpuid(leaf, subleaf)[register]
        for (leaf, subleaf), registers in _LEAVES.items()
        if leaf <= cpuid(leaf & _EXTENDED, 0)["a"]
        for register in registers
    ]
    if cpuid(1, 0)["c"] & _OSXSAVE:
        words.append(ctypes.CFUNCTYPE(word)(code.exports["xgetbv"])())
    return [f"{word:x}" for word in words]
