"""All that the core does differently from one operating system to another."""

import sys

if sys.platform == "win32":
    from clika_core._system import windows as system
else:
    from clika_core._system import posix as system

__all__ = ["system"]
