"""Casts to and from the types of a byte or less give numpy's values."""

import numpy as np
import pytest
from onnx import helper
from support.accelerators import opened
from support.jit.cases import Case, fed

import clika_core as clika
from clika_core.gpu._small_types import SMALL_FLOATS, SMALL_TYPES

#: Every float16, so every tie and every edge of the smaller floats.
HALVES = np.arange(2**16, dtype=np.uint16).view(np.float16)


@pytest.mark.parametrize("dtype", sorted(SMALL_TYPES, key=str), ids=str)
def test_casts_on_opencl(dtype):
    code, is_float = helper.np_dtype_to_tensor_dtype(dtype), dtype in SMALL_FLOATS
    x = (HALVES if is_float else HALVES[np.isfinite(HALVES)]).astype(np.float32)
    with np.errstate(all="ignore"):
        small = x.astype(dtype) if is_float else np.arange(16).astype(dtype)
    text = f"y = Cast<to={code}>(x)  y1 = Cast<to={code}, saturate=0>(x)  y2 = Cast<to=1>(small)"
    case = Case(text, opset=28, x=fed(x), small=fed(small))
    with opened("opencl") as device, clika.load(case.model(False), device, cpu_fallback=False) as graph:
        results = graph.run([x, small])
    for actual, expected in zip(results, clika.load(case.model(False), jit=False).run([x, small]), strict=True):
        assert actual.dtype == expected.dtype
        np.testing.assert_array_equal(actual.astype(float), expected.astype(float))


@pytest.mark.filterwarnings("ignore:cuda.0 lacks")
def test_cuda_leaves_them_to_the_cpu_since_cupy_cannot_hold_them():
    x = np.float32([0.3, -7, 1000])
    model = Case("t = Cast<to=17>(x)  y = Cast<to=1>(t)", opset=21, x=fed(x)).model(False)
    with opened("double") as device, clika.load(model, device) as graph:
        np.testing.assert_array_equal(graph.run([x])[0], [0.3125, -7, 448])
