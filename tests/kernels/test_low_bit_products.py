"""Products with dequantized 4-bit weights, as quantizers write them in the QDQ format."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from support.microsoft import scales
from support.models import parse
from support.oracle import assert_close
from support.single_node import noise, whole

import clika_core as clika


def product(depth, columns, dtype, scale_shape, attributes, zeros=True, outputs="float[n, m] y"):
    least = -8 if dtype == ml_dtypes.int4 else 0
    weights = {"w": whole(least, least + 15, depth, columns, dtype=dtype), "s": scales(*scale_shape)}
    weights |= {"z": whole(least, least + 15, *scale_shape, dtype=dtype)} if zeros else {}
    text = f"v = DequantizeLinear<{attributes}>({', '.join(weights)}) y = MatMul(x, v)"
    return parse(f"g (float[n, {depth}] x) => ({outputs}) {{ {text} }}", **weights), weights


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize(
    ("depth", "dtype", "scale_shape", "attributes", "zeros", "block"),
    [
        (96, ml_dtypes.int4, (3, 5), "axis=0, block_size=32", False, 32),
        (96, ml_dtypes.uint4, (3, 5), "axis=0, block_size=32", False, 32),
        (41, ml_dtypes.int4, (3, 5), "axis=0, block_size=16", True, 16),
        (64, ml_dtypes.uint4, (5,), "axis=1", True, None),
        (64, ml_dtypes.int4, (), "axis=0", True, None),
        (24, ml_dtypes.int4, (3, 5), "axis=0, block_size=8", True, 8),
    ],
)
def test_equals_the_product_with_expanded_weights(depth, dtype, scale_shape, attributes, zeros, block, jit):
    proto, weights = product(depth, 5, dtype, scale_shape, attributes, zeros)
    parameters = weights["s"], weights.get("z", 0 * weights["s"]).astype(np.float32)
    scale, zero = (x.repeat(block, axis=0)[:depth] if block else x for x in parameters)
    x = noise(3, depth)
    assert_close(clika.load(proto, jit=jit).run([x]), [x @ ((weights["w"].astype(np.float32) - zero) * scale)])


def test_the_dequantized_weights_can_be_an_output_too():
    proto, _ = product(32, 5, ml_dtypes.int4, (5,), "axis=1", outputs="float[n, m] y, float[k, m] v")
    y, expanded = clika.load(proto, jit=False).run([noise(3, 32)])
    assert_close(y, noise(3, 32) @ expanded)


def test_the_weights_are_not_expanded_whole():
    proto, weights = product(2048, 2048, ml_dtypes.int4, (64, 2048), "axis=0, block_size=32")
    graph = clika.load(proto, jit=False)
    tracemalloc.start()
    graph.run([noise(1, 2048)])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * weights["w"].size
