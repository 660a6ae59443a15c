"""All that the loader asks of the operating system: memory, C functions and native threads."""

import sys

if sys.platform == "win32":
    from clika_cpu.loader.system import windows as system
else:
    from clika_cpu.loader.system import posix as system

__all__ = ["system"]
