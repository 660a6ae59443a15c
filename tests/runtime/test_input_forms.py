"""Inputs that differ from their declaration in ways that ONNX Runtime allows, and the types that DLPack carries."""

import ctypes

import ml_dtypes
import numpy as np
import onnx
import pytest
from support.models import run_elsewhere
from support.runtime import equal, floats, model, refused

import clika_core as clika
from clika_core._runtime import dlpack

SCALAR_USES = {
    "broadcast": "y = Mul(s, w)",
    "unary": "y = Relu(s)",
    "unsqueeze": "y = Unsqueeze(s, zero)",
    "expand": "y = Expand(s, one)",
    "times one": "y = Mul(s, unit)",
    "reshape": "a = Neg(s)  y = Reshape(a, rest)",
    "squeeze": "a = Unsqueeze(s, zero)  y = Squeeze(a)",
    "sum": "y = ReduceSum<keepdims = 0>(s)",
    "gather": "a = Abs(s)  i = Cast<to = 7>(a)  y = Gather(table, i)",
}


@pytest.mark.parametrize("jit", [True, False])
@pytest.mark.parametrize("nodes", SCALAR_USES.values(), ids=SCALAR_USES)
def test_an_input_of_rank_0_takes_any_shape(nodes, jit):
    constants = {"w": floats(3), "unit": np.float32([1]), "table": floats(10, 2), "zero": [0], "one": [1], "rest": [-1]}
    proto = model(f"(float s) => (float[] y) {{ {nodes} }}", **constants)
    graph = clika.load(proto, jit=jit)
    proto.graph.input[0].type.tensor_type.ClearField("shape")
    for shape in [(), (1,), (2, 3), (1, 1), ()]:
        feed = {"s": np.asarray(floats(*shape))}
        equal(graph.run(feed), run_elsewhere(proto, feed))


@pytest.mark.parametrize("node", ["Reshape(s, sizes)", "CumSum(s, axis)", "PRelu(s, w)"])
def test_a_model_that_could_not_take_a_scalar_loads(node):
    proto = model(f"(float s) => (float[] y) {{ y = {node} }}", sizes=[3, 2], axis=1, w=floats(3))
    graph, feed = clika.load(proto), {"s": floats(2, 3)}
    with refused("INVALID_ARGUMENT", "node 'y'"):
        graph.run([1.0])
    equal(graph.run(feed), run_elsewhere(proto, feed))


def test_a_fault_that_no_shape_could_mend_is_still_refused_at_load():
    with refused("INVALID_ARGUMENT", "node 'a'"):
        clika.load(model("(float s) => (float[] y) { a = Add(v, w)  y = Mul(a, s) }", v=floats(2), w=floats(3)))


def test_the_shape_of_an_input_of_rank_0_is_not_folded():
    graph = clika.load(model("(float s) => (int64[] shape, int64 size) { shape = Shape(s)  size = Size(s) }"))
    for x in np.asarray(floats()), floats(1), floats(2, 3):
        equal(graph.run([x]), [np.array(x.shape, np.int64), np.array(x.size)])


def test_operators_that_need_a_scalar_take_a_vector_of_one():
    text = """(int64 n, float low, bool flag) => (int64[] range, float[] clipped, float[] chosen) {
        range = Range(zero, n, one)  clipped = Clip(w, low)
        chosen = If(flag) <then_branch = a () => (float[] p) { p = Neg(w) },
                           else_branch = b () => (float[] q) { q = Abs(w) }>
    }"""
    proto = model(text, zero=0, one=1, w=floats(3))
    feed = {"n": np.array([4]), "low": np.float32([0]), "flag": np.array([True])}
    equal(clika.load(proto).run(feed), run_elsewhere(proto, feed))


@pytest.fixture(scope="module")
def strings():
    return clika.load(model("(string[] x) => (string[] y) { y = Identity(x) }"))


def test_missing_values_and_numbers_in_a_string_column_are_spelt_out(strings):
    column = np.array(["a", None, np.nan, 3, 2.5, True], object)
    equal(strings.run([column]), [np.array(["a", "None", "nan", "3", "2.5", "True"], object)])


@pytest.mark.parametrize(("given", "found"), [([["a"], ["b", "c"]], "list"), (None, "NoneType"), ([{}], "dict")])
def test_what_is_no_column_is_not_spelt_out(strings, given, found):
    with refused("INVALID_ARGUMENT", "'x'", found):
        strings.run([given])


class Producer:
    """Exports unsigned integers under another of DLPack's element types, as PyTorch would a tensor of that type."""

    def __init__(self, bits, code, lanes=1, versioned=True):
        self._bits, self._versioned = bits, versioned
        self._type = bytes([code, 8 * bits.itemsize // lanes]) + np.uint16(lanes).tobytes()
        self.__dlpack_device__ = bits.__dlpack_device__

    def __dlpack__(self, **options):
        capsule = self._bits.__dlpack__(**options) if self._versioned else self._bits.__dlpack__()
        name, offset = (b"dltensor_versioned", 52) if self._versioned else (b"dltensor", 20)
        address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        ctypes.memmove(address(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name) + offset, self._type, 4)
        return capsule


def transposing(dtype):
    proto = model("(float[A,B] x) => (float[B,A] y) { y = Transpose(x) }", opset=24)
    for port in (*proto.graph.input, *proto.graph.output):
        port.type.tensor_type.elem_type = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return clika.load(proto, jit=False)


CODES = {"bfloat16": 4, "bool": 6, "float8_e4m3fn": 10, "float8_e4m3fnuz": 11, "float8_e5m2": 12}
CODES |= {"float8_e5m2fnuz": 13, "float8_e8m0fnu": 14}


@pytest.mark.parametrize(("dtype", "code"), CODES.items())
def test_dlpack_tensors_of_every_type_go_in_and_out(dtype, code):
    x = np.float32([[0.5, 1, 2], [4, 8, 16]]).astype(dtype)[:, ::-1]
    graph, bits, y = transposing(dtype), x.view(f"u{x.itemsize}"), np.zeros((3, 2), f"u{x.itemsize}")
    equal(graph.run([Producer(bits, code, versioned=False)]), [x.T])
    graph.run([Producer(bits, code)], [Producer(y, code)])
    equal([y], [bits.T])

    class Exported:
        __dlpack_device__ = x.__dlpack_device__

        def __dlpack__(self, **options):
            return dlpack.export(x, **options)

    equal(graph.run([Exported()]), [x.T])


def test_pairs_of_float4_are_unpacked():
    graph, pairs = transposing(ml_dtypes.float4_e2m1fn), Producer(np.uint8([[0x21], [0xF7]]), 17, lanes=2)
    (y,) = graph.run([pairs])
    assert y.astype(np.float32).T.tolist() == [[0.5, 1], [6, -6]]
    with refused("INVALID_ARGUMENT", "read-only"):
        graph.run([y], [pairs])
