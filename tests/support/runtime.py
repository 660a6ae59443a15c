"""Small models, and a partition compiler that holds the planner's symbolic shapes against the real ones."""

import contextlib
import time

import numpy as np
import onnx
import onnx.parser
import pytest
from support.fake_device import Plugin, registered

import clika_core as clika
from clika_core._compiler.evaluate import evaluate_node
from clika_core._ir import dims
from clika_core.backend import PartitionCompiler, StepTime


def model(text, opset=18, ir_version=8, **initializers):
    parsed = onnx.parser.parse_model(f'<ir_version: {ir_version}, opset_import: ["" : {opset}, "my" : 1]> g {text}')
    parsed.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(x), n) for n, x in initializers.items())
    for node in parsed.graph.node:
        node.name = node.output[0]
    return parsed


def floats(*shape):
    return np.random.default_rng(shape).integers(-9, 10, shape).astype(np.float32)


W = floats(3) + 20


def affine():
    return model("(float[N,3] x, float[N,3] b) => (float[N,3] y, float[N,3] z) { y = Mul(x, w) z = Add(y, b) }", w=W)


def equal(found, expected):
    assert isinstance(found, list)
    for actual, desired in zip(found, expected, strict=True):
        assert type(actual) is np.ndarray
        np.testing.assert_array_equal(actual, desired, strict=True)


def serves_affine(graph, rows=2):
    x, b = floats(rows, 3), floats(rows, 3) + 1
    equal(graph.run([x, b]), [x * W, x * W + b])


@contextlib.contextmanager
def refused(status, *fragments):
    with pytest.raises(clika.ClikaError) as caught:
        yield
    assert caught.value.code is clika.Status[status], caught.value
    assert [fragment for fragment in fragments if fragment not in str(caught.value)] == [], caught.value


class AuditedProgram:
    def __init__(self, partition):
        self.partition = partition

    def steps(self):
        return [(node.op_type, [node]) for node in self.partition.nodes]

    def __call__(self, inputs, sizes, times):
        arrays = dict(zip(self.partition.inputs, inputs, strict=True))

        def array_of(value):
            if value is None or value in arrays:
                return arrays.get(value)
            if value.constant is not None:
                return value.constant
            return np.array(dims.evaluator(value.content.flat)(sizes), value.dtype).reshape(value.content.shape)

        for node in self.partition.nodes:
            start = time.perf_counter()
            arrays.update(zip(node.outputs, evaluate_node(node, [*map(array_of, node.inputs)]), strict=False))
            if times is not None:
                times.append(StepTime(node.op_type, [node], start, time.perf_counter() - start))
        for value, array in arrays.items():
            if value is not None:
                assert (array.dtype, array.shape) == (value.dtype, dims.evaluator(value.shape)(sizes)), value
        return [np.array(arrays[value], order="C") for value in self.partition.outputs]


@contextlib.contextmanager
def auditing(priority=50):
    """The CPU's partitions go to the auditor, ahead of the JIT. Yields the list of those that it compiles."""
    partitions = []

    def compile_partition(partition):
        partitions.append(partition)
        return AuditedProgram(partition)

    with registered(
        Plugin("cpu", compilers=[PartitionCompiler("audit", lambda *_: None, compile_partition, priority)])
    ):
        yield partitions
