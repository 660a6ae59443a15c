"""The built-in operators' records."""

import importlib
import runpy
from pathlib import Path

import onnx

from clika_core._element_types import TYPE_CODES
from clika_core.backend import element_type
from clika_core.ops._catalog import built_in
from clika_cpu.kernels import all_kernels
from clika_cpu.kernels.ml.trees import TREE_OPERATORS

SCRIPT = runpy.run_path(str(Path(__file__).parents[2] / "scripts/operator_table.py"))


def test_a_record_stands_in_the_family_of_its_kernel():
    for kernel in all_kernels():
        if record := built_in().get(kernel.operator):
            family = importlib.import_module(f"clika_core.ops._{SCRIPT['family_of'](kernel)}")
            assert record in family.OPERATORS, kernel.operator


def test_the_table_in_the_docs_is_current():
    page = SCRIPT["PAGE"].read_text()
    assert page == SCRIPT["updated"](page), "run scripts/operator_table.py"


def test_the_tables_that_stand_in_for_onnx_agree_with_it():
    assert {name: code for name, code in onnx.TensorProto.DataType.items() if code} == TYPE_CODES
    for code in TYPE_CODES.values():
        assert element_type(code) == onnx.helper.tensor_dtype_to_np_dtype(code)
    for op_type, attributes in TREE_OPERATORS.items():
        assert set(attributes.split()) == set(onnx.defs.get_schema(op_type, "ai.onnx.ml").attributes)
