"""Imports onnx_ir without sympy, which would double the time that `import clika_core` takes.

onnx_ir needs sympy only for arithmetic on its symbolic dimensions. It gets a stand-in that imports sympy on first use.
"""

import importlib
import sys
import threading
import types
from typing import Any

#: onnx_ir puts these in a table as it is imported, and later only calls them.
_TABLED = ("Max", "Min", "Mod", "floor", "sqrt")


class _StandIn(types.ModuleType):
    importer: int | None = threading.get_ident()

    def __getattr__(self, name: str) -> Any:
        if self.importer == threading.get_ident():
            if name in _TABLED:
                return lambda *args, **kwargs: getattr(self, name)(*args, **kwargs)
            if name.startswith("__") and name != "__path__":
                raise AttributeError(name)
        self.withdraw()
        return getattr(importlib.import_module("sympy"), name)

    def withdraw(self) -> None:
        self.importer = None
        if sys.modules.get("sympy") is self:
            del sys.modules["sympy"]


_stand_in = _StandIn("sympy")
sys.modules.setdefault("sympy", _stand_in)
try:
    importlib.import_module("onnx_ir")
finally:
    _stand_in.withdraw()
