"""Name this module as a conformance plugin, and "cuda" is the double for the rest of the process."""

from support.cupy_double import _swap, modules

_swap(modules())
