"""Small models, and the check of a refusal, for the tests of files and models."""

import contextlib

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

import clika_core as clika

INVALID = clika.Status.INVALID_ARGUMENT
PRECONDITION = clika.Status.FAILED_PRECONDITION
EXHAUSTED = clika.Status.RESOURCE_EXHAUSTED


@contextlib.contextmanager
def refused(status, match):
    with pytest.raises(clika.ClikaError, match=match) as caught:
        yield
    assert caught.value.code is status
    assert "\n" not in str(caught.value)


def parse(text, *, ir_version=10, opsets='"": 21, "local": 1', **initializers):
    proto = onnx.parser.parse_model(f"<ir_version: {ir_version}, opset_import: [{opsets}]>\n{text}")
    proto.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in initializers.items())
    return proto


def weights(rows=600, seed=0):
    """Small integers, so that every runtime sums them exactly. The default is large enough to be mapped."""
    return np.random.default_rng(seed).integers(-4, 5, (rows, 512)).astype(np.float32)


def linear(w):
    """y = x @ w"""
    return parse(f"g (float[N, {w.shape[0]}] x) => (float[N, {w.shape[1]}] y) {{ y = MatMul(x, w) }}", w=w)


def save_external(proto, path, location="weights.bin"):
    onnx.save(proto, path, save_as_external_data=True, location=location, size_threshold=0)
    return path


def run_elsewhere(source, feeds):
    """The answer of ONNX Runtime."""
    source = source.SerializeToString() if isinstance(source, onnx.ModelProto) else str(source)
    return onnxruntime.InferenceSession(source, providers=["CPUExecutionProvider"]).run(None, feeds)


def run(model, feeds):
    """The answer of clika, for an OnnxModel or a source."""
    model = model if isinstance(model, clika.OnnxModel) else clika.OnnxModel.open(model)
    with model.compile(clika.CompileOptions(jit=False)) as graph:
        graph.finalize()
        return graph.run(feeds)


def saved(model, folder):
    """The ModelProto that saving an OnnxModel gives."""
    model.save(folder / "saved.onnx")
    return onnx.load(folder / "saved.onnx")
