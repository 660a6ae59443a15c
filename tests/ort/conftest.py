import importlib

import pytest


@pytest.fixture(params=["clika_core.ort", "onnxruntime"])
def ort(request):
    return importlib.import_module(request.param)
