"""Calls of operators of any domain, and whole models, held against ONNX Runtime."""

import numpy as np
import pytest
from onnx import helper, numpy_helper
from support.models import INVALID, refused, run, run_elsewhere
from support.single_node import Call, noise

OPSETS = {"": 22, "ai.onnx.ml": 3, "com.microsoft": 1}


def other_noise(*shape, seed=1, dtype=np.float32):
    """Samples that differ from those of `noise`, and from seed to seed."""
    return noise(seed + 1, *shape, dtype=dtype)[seed]


class Case(Call):
    """`operator` has its domain in front. Outputs at `omitted` get no name, and inputs at `constants` are weights."""

    def __init__(self, operator, *inputs, opset=None, omitted=(), constants=(), **attributes):
        self.domain, _, op_type = operator.rpartition(".")
        super().__init__(op_type, *inputs, opset=opset or OPSETS[self.domain], **attributes)
        self.omitted = omitted
        self.weights = {f"x{index}": self.feeds.pop(f"x{index}") for index in constants}

    def model(self):
        model = super().model()
        (node,) = model.graph.node
        node.domain = self.domain
        for index in sorted(self.omitted, reverse=True):
            node.output[index] = ""
            del model.graph.output[index]
        model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in self.weights.items())
        del model.opset_import[:]
        model.opset_import.extend(helper.make_opsetid(*entry) for entry in (OPSETS | {self.domain: self.opset}).items())
        return model

    def assert_matches_onnxruntime(self, tolerance=1e-5):
        assert_close(self.run(), self.run_onnxruntime(), tolerance)

    def assert_refused(self, message, status=INVALID):
        with refused(status, message):
            self.run()


def assert_matches_onnxruntime(model, feeds, tolerance=1e-5):
    assert_close(run(model, feeds), run_elsewhere(model, feeds), tolerance)


def assert_close(actual, expected, tolerance=1e-5):
    """Compares tensors, sequences and maps. Integers may differ by the whole part of `tolerance`."""
    if isinstance(expected, list):
        assert len(actual) == len(expected)
        for pair in zip(actual, expected, strict=True):
            assert_close(*pair, tolerance)
    elif isinstance(expected, dict):
        assert actual == pytest.approx(expected, abs=tolerance)
    elif expected.dtype.kind in "Ob":
        np.testing.assert_array_equal(actual, expected, strict=True)
    else:
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        relative = tolerance if expected.dtype.kind == "f" else 0
        np.testing.assert_allclose(actual.astype(float), expected.astype(float), relative, tolerance)
