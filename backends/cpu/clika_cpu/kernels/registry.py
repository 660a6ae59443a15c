"""The decorator that every numpy kernel is registered with."""

from clika_core.backend import KernelSet

kernel = KernelSet(family="numpy")
