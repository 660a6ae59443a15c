"""Small models on disk, for the tests of commands and examples."""

import numpy as np
import onnx
from support.models import parse


def write(text, path="model.onnx", **initializers):
    """Save a graph that is given in ONNX's text syntax, and return its path."""
    onnx.save(parse(f"g {text}", opsets='"": 21, "ai.onnx.ml": 3, "vendor": 1', **initializers), path)
    return str(path)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def write_network(path="model.onnx"):
    """A convolution and a dense layer, with work for the optimizer."""
    text = """(float[batch, 8, 6, 6] image) => (float[batch, 10] logits) {
        [copy] same = Identity(image)
        [conv] features = Conv(same, kernel)
        [relu] active = Relu(features)
        [flatten] flat = Flatten(active)
        [dense] logits = MatMul(flat, matrix)
        [unused] dead = Neg(logits)
    }"""
    return write(text, path, kernel=normal(16, 8, 3, 3), matrix=normal(256, 10))
