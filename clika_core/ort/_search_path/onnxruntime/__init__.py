"""What `import onnxruntime` finds in a process that inherited the search path of the launcher, or of `install()`."""

import functools
import sys

from clika_core import ort

# Another thread that imports at this moment is left with this module, and not with its replacement.
__getattr__ = functools.partial(getattr, ort)

del sys.modules[__name__]
ort.install()
