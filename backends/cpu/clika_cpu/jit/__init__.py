"""The JIT: generates vector code for the loop IR, and links it into images for `clika_cpu.loader`."""

import sys

from clika_cpu.loader.code import require_memory

#: The size of LLVM's library, with room for what it allocates as it starts.
LLVM_BYTES = 192 << 20

if "llvmlite.binding" not in sys.modules:
    require_memory(LLVM_BYTES, "loading the compiler")
