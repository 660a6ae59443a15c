"""Weight decay can leave dead channels full of subnormal numbers, which Intel's cores multiply 50 times more slowly."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import numpy as np

from clika_core.backend import Array
from clika_cpu.jit.codegen.function import Function
from clika_cpu.jit.codegen.values import F32, I32

SAMPLES = 1021
#: Beside a weight of this size, a subnormal one is far below the rounding error.
ORDINARY = 1e-6
_FLUSH_TO_ZERO, _OPERANDS_ARE_ZERO = 1 << 15, 1 << 6


def has_dead_weights(weights: Array) -> bool:
    """Whether a sample of a flat array has subnormal numbers among ordinary ones."""
    if weights.dtype != F32:
        return False
    sizes = np.abs(weights[:: weights.size // SAMPLES | 1])
    with np.errstate(invalid="ignore"):
        return bool(((sizes > 0) & (sizes < np.finfo(np.float32).tiny)).any() and (sizes > ORDINARY).any())


@contextlib.contextmanager
def flushed(f: Function) -> Iterator[None]:
    """On x86, the code inside takes subnormal numbers for zero. The thread's own setting is restored after it."""
    if not f.target.is_x86:
        yield
        return
    settings = f.local(I32, 2)
    f.call("llvm.x86.sse.stmxcsr", None, settings)
    settings[1] = settings[0] | _FLUSH_TO_ZERO | _OPERANDS_ARE_ZERO
    f.call("llvm.x86.sse.ldmxcsr", None, settings + 1)
    yield
    f.call("llvm.x86.sse.ldmxcsr", None, settings)
