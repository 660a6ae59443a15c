"""The formats that need no samples."""

import numpy as np
import onnxruntime
import pytest
from support.model_files import write

import clika_core as clika
from clika_transforms._block_rounding import round_to_4_bits
from clika_transforms.quantize import quantize

rng = np.random.default_rng(0)
SHAPES = {"table": (300, 64), "up": (64, 75), "down": (64, 75), "bias": (64,)}
WEIGHTS = {name: rng.standard_normal(shape, np.float32) for name, shape in SHAPES.items()}
TIED = """(int64[n] ids) => (float[n, 300] y) {
    x = Gather(table, ids)
    wide = MatMul(x, up)
    narrow = Gemm<transB = 1>(wide, down, bias)
    head = Transpose(table)
    y = MatMul(narrow, head) }"""


def distance(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(("form", "error", "share"), [("int4", 0.13, 0.27), ("int8-dynamic", 0.03, 0.48)])
def test_onnx_runtime_and_clika_run_the_result(tmp_path, form, error, share):
    original, small = write(TIED, tmp_path / "model.onnx", **WEIGHTS), tmp_path / "small.onnx"
    quantize(original, to=form).save(small)
    feeds = {"ids": np.arange(0, 300, 7)}
    (expected,), (found,) = (onnxruntime.InferenceSession(path).run(None, feeds) for path in (original, small))
    assert distance(found, expected) < error
    assert distance(clika.load(small).run(feeds)[0], found) < 0.02
    assert small.stat().st_size < share * (tmp_path / "model.onnx").stat().st_size


@pytest.mark.parametrize("size", [1e-30, 1, 1e30])
def test_the_search_beats_rounding_over_the_whole_range(size):
    weights = np.random.default_rng(1).standard_normal((64, 32), np.float32)
    weights[0], weights[1] = 0, 0.5
    packed, scales, zero_points = round_to_4_bits(weights * np.float32(size), 32)
    levels = np.stack([packed & 15, packed >> 4], -1).reshape(64, 32).astype(np.float64)
    found = (levels - zero_points) * scales / size
    np.testing.assert_allclose(found[:2], weights[:2], rtol=1e-6)
    low, step = weights[2:].min(1, keepdims=True), np.ptp(weights[2:], axis=1, keepdims=True) / 15
    zero = np.rint(-low / step)
    plain = np.rint(weights[2:] / step).clip(-zero, 15 - zero) * step
    assert distance(found[2:], weights[2:]) < 0.96 * distance(plain, weights[2:])


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"to": "int3"}, "format"), ({"to": "int4", "block_size": 24}, "block size"), ({"to": "int4"}, "nothing to")],
)
def test_refusals(tmp_path, options, cause):
    with pytest.raises(clika.ClikaError, match=cause):
        quantize(write("(float[2] x) => (float[2] y) { y = Relu(x) }", tmp_path / "model.onnx"), **options)
