import subprocess
import sys

import numpy as np
import onnx_ir
import onnxruntime
import pytest
from support.models import PRECONDITION, parse, refused

import clika_core.ort
from clika_core.ort.transformers.io_binding_helper import TypeHelper

CLIENT = """
import importlib.util, sys
import clika_core.ort
{switch}

import onnxruntime
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidProtobuf
from onnxruntime.transformers.io_binding_helper import TypeHelper

assert importlib.util.find_spec("onnxruntime") and onnxruntime.__path__
assert tuple(map(int, onnxruntime.__version__.split("."))) >= (1, 20)
assert TypeHelper is clika_core.ort._type_helper.TypeHelper
onnxruntime.disable_telemetry_events(), onnxruntime.set_default_logger_severity(3), onnxruntime.preload_dlls()
try:
    onnxruntime.InferenceSession(b"<html>")
except InvalidProtobuf:
    print(sorted({{m.__file__.rpartition("clika_core")[1] for n, m in sys.modules.items() if "onnxruntime" in n}}))
"""


@pytest.mark.parametrize("switch", ["clika_core.ort.install()", "sys.modules['onnxruntime'] = clika_core.ort"])
def test_an_unmodified_client_never_imports_the_real_one(switch):
    done = subprocess.run([sys.executable, "-c", CLIENT.format(switch=switch)], capture_output=True, text=True)
    assert done.stdout == "['clika_core']\n", done.stderr


def test_install_refuses_to_mix_the_two():
    with refused(PRECONDITION, "already imported"):
        clika_core.ort.install()
    assert sys.modules["onnxruntime"] is onnxruntime


def test_every_name_is_one_of_onnxruntime():
    assert [name for name in clika_core.ort.__all__ if not hasattr(onnxruntime, name)] == ["install", "transformers"]


def test_type_helper():
    model = parse("g (float16[2] x) => (bool[2] y) { y = IsNaN(x) }")
    session = clika_core.ort.InferenceSession(model.SerializeToString())
    assert TypeHelper.get_io_numpy_type_map(session) == {"x": np.float16, "y": np.bool_}
    assert TypeHelper.get_input_type(session, "x") == "tensor(float16)"
    assert TypeHelper.ort_type_to_onnx_type(TypeHelper.get_output_type(session, "y")) == 9
    assert TypeHelper.torch_type_to_numpy_type("torch.int64") is np.int64
    with pytest.raises(ValueError, match="not a tensor type"):
        TypeHelper.ort_type_to_numpy_type("seq(tensor(float))")


@pytest.mark.parametrize("name", ["SessionOptions", "RunOptions", "InferenceSession", "OrtValue", "IOBinding"])
def test_each_class_has_the_public_attributes_of_onnxruntime(name):
    ours, theirs = (
        {member for member in dir(getattr(module, name)) if not member.startswith("_")}
        for module in (clika_core.ort, onnxruntime)
    )
    assert ours == theirs


def test_type_names_are_those_of_onnx():
    for name, number in list(onnx_ir.DataType.__members__.items())[1:]:  # The first is UNDEFINED.
        assert TypeHelper.ort_type_to_onnx_type(f"tensor({name.lower()})") == number
