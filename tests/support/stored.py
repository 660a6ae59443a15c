"""Models and helpers for the tests of the plan cache and of compiled files."""

import contextlib
import warnings

import numpy as np
import onnx
import pytest
from support.runtime import floats, model

from clika_core._compiler import planner

X = floats(5, 64)
#: Generated code, a numpy kernel, a size that depends on data, and a subgraph that runs in Python.
MIXED = """(float[N,64] x) => (float[N,64] y, int64[2,M] at, float[?] grown) {
    h = MatMul(x, w)  y = Relu(h)  at = NonZero(y)
    grown = Loop(three, "", seed) <body = b (int64 i, bool c, float[?] v) => (bool d, float[?] u) {
        d = Identity(c)  flipped = Neg(v)  u = Concat<axis=0>(flipped, v) }>
}"""


def weights(seed=0, width=64):
    return np.random.default_rng(seed).integers(-4, 5, (64, width)).astype(np.float32)


def linear(w):
    return model("(float[N,64] x) => (float[N,M] y) { h = MatMul(x, w) y = Relu(h) }", w=w)


def mixed():
    return model(MIXED, w=weights(), three=np.int64(3), seed=np.float32([1]))


def mixed_results(x=X):
    y = np.maximum(x @ weights(), 0)
    return [y, np.array(np.nonzero(y)), np.float32([-1, 1, 1, -1, 1, -1, -1, 1])]


def saved(proto, path, **options):
    onnx.save(proto, path, **options)
    return path


def computes(graph, w):
    np.testing.assert_array_equal(graph.run([X])[0], np.maximum(X @ w, 0), strict=True)


@contextlib.contextmanager
def compilations():
    """Yields a list that gets an item for each plan that is compiled."""
    made, compile_plan = [], planner.compile_plan
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(planner, "compile_plan", lambda *arguments: made.append(0) or compile_plan(*arguments))
        yield made


@contextlib.contextmanager
def without_compiling():
    with compilations() as made, warnings.catch_warnings(action="error"):
        yield
    assert made == []


def mutated(data, rng):
    """Cut, extended, or with some bytes changed, often in the header and the index."""
    data, kind = bytearray(data), rng.randrange(6)
    at = rng.randrange(min(len(data), rng.choice([80, 2000, len(data)])))
    if kind == 0:
        del data[at:]
    elif kind == 1:
        data[at:at] = rng.randbytes(rng.randrange(1, 65))
    elif kind == 2:
        del data[at : at + rng.randrange(1, 65)]
    elif kind == 3:
        data[at] ^= 1 << rng.randrange(8)
    else:
        data[at : at + 8] = bytes(byte ^ rng.randrange(1, 256) for byte in data[at : at + 8])
    return bytes(data)
