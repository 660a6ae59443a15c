import subprocess
import sys

import pytest
from support.runtime import affine

SCRIPT = """
import sys
{before}
import clika_core as clika, onnx_ir as ir
clika.load({model!r}).run([[[1, 2, 3]], [[1, 2, 3]]])
print("sympy" in sys.modules)
print(ir.SymbolicDim("max(a, 3) + floor(a / 2)").evaluate({{"a": 5}}))
import sympy
print(isinstance(sympy.Max, type), ir.SymbolicDim(sympy.Symbol("n") + 1).value)
"""


@pytest.mark.parametrize("before", ["", "import sympy", "import onnx_ir"])
def test_sympy_is_imported_only_for_those_who_use_it(before):
    script = SCRIPT.format(before=before, model=affine().SerializeToString())
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert printed.splitlines() == [str(bool(before)), "7", "True n + 1"]
