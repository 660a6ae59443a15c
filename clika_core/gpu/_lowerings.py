"""The operators that generated code covers: the shared ones, and those that have a kind of kernel here."""

import functools

import numpy as np

from clika_core._plugins.kernels import KernelSet
from clika_core.loops import Lowerer

lowering = KernelSet(family="kernel")


@functools.cache
def lowerer(dtypes: frozenset[np.dtype]) -> Lowerer:
    """`lowering` is complete by now, as the scheduler imports every kind of kernel."""
    return Lowerer(dtypes, lowering)
