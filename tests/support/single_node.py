"""One-node models, run on the numpy kernels and on ONNX Runtime."""

import zlib

import numpy as np
import onnx
import onnxruntime
from onnx import helper

import clika_core as clika

NEWEST_OPSET = onnx.defs.onnx_opset_version()
INT64_MIN, INT64_MAX = -(2**63), 2**63 - 1


def noise(*shape, dtype=np.float32):
    """Normal samples, the same for the same shape."""
    return np.random.default_rng(zlib.crc32(repr(shape).encode())).standard_normal(shape).astype(dtype)


def whole(low, high, *shape, dtype=np.int64):
    """Integers from `low` to `high`, both included."""
    return np.random.default_rng(zlib.crc32(repr(shape).encode())).integers(low, high + 1, shape).astype(dtype)


def f32(values):
    return np.array(values, np.float32)


def i64(values):
    return np.array(values, np.int64)


def texts(values):
    return np.array(values, object)


class Call:
    """An operator with its inputs and attributes. None stands for an omitted input."""

    def __init__(self, op_type, *inputs, opset=22, outputs=1, **attributes):
        self.op_type, self.opset, self.attributes = op_type, opset, attributes
        self.input_names = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
        self.output_names = [f"y{i}" for i in range(outputs)]
        self.feeds = {name: np.asarray(x) for name, x in zip(self.input_names, inputs, strict=True) if name}

    def __repr__(self):
        return f"{self.op_type}-{self.opset}"

    def model(self):
        node = helper.make_node(self.op_type, self.input_names, self.output_names, **self.attributes)
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in self.feeds.items()
        ]
        graph = helper.make_graph([node], "g", inputs, [onnx.ValueInfoProto(name=name) for name in self.output_names])
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=10)

    def run(self):
        with clika.load(self.model(), jit=False, optimize=False) as graph:
            return graph.run(self.feeds)

    def run_onnxruntime(self):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        return onnxruntime.InferenceSession(self.model().SerializeToString(), options).run(None, self.feeds)


def assert_same(actual, expected):
    """Equal shapes and types, and equal elements up to the rounding of the type."""
    assert [(a.dtype, a.shape) for a in actual] == [(e.dtype, e.shape) for e in expected]
    for a, e in zip(actual, expected, strict=True):
        if e.dtype in (np.float32, np.float64):
            tolerance = 100 * np.finfo(e.dtype).eps
            np.testing.assert_allclose(a, e, rtol=tolerance, atol=tolerance)
        elif "float" in e.dtype.name:
            np.testing.assert_array_equal(a.astype(np.float32), e.astype(np.float32))
        else:
            assert a.tolist() == e.tolist()
