"""A row of a product with constant weights has the same bits in any batch, and at any number of threads."""

import numpy as np
import pytest
from support.jit.cases import BF16, Case, integers, normal, weights
from support.jit.families import coded_bits, few_bits

import clika_core as clika

ROWS = 300
GATE = "t = Add(g, bias) s = Sigmoid(t) a = Mul(t, s) y = Mul(a, u)"


def gated(depth, columns, stored=np.float32):
    w, v = (weights(depth, columns, dtype=stored, scale=scale).astype(np.float32) for scale in (0.2, 0.3))
    text = f"g = MatMul(x, w) u = MatMul(x, v) {GATE}"
    return Case(text, x=normal("N", depth), w=w, v=v, bias=weights(columns))


CASES = {
    "float32": gated(1100, 70),
    "stored as bfloat16": gated(1536, 200, BF16),
    "stored as float16": gated(300, 130, np.float16),
    "few columns": gated(256, 3),
    "4 bits": few_bits(4, 32, 1120, 70),
    "8 bits": few_bits(8, 64, 640, 33, zeros=True),
    "code book": coded_bits(1, 576, 33),
    "4 bits in int8": few_bits(4, 32, 1120, 270, int8=True),
    "8 bits in int8": few_bits(8, 64, 640, 33, zeros=True, int8=True),
}


@pytest.mark.parametrize("name", CASES)
def test_a_row_does_not_depend_on_its_batch_or_the_threads(name):
    case = CASES[name]
    x = normal(ROWS, case.inputs["x"].dims[-1]).array()
    with clika.load(case.model(dynamic=True), threads=1) as graph:
        (whole,) = graph.run({"x": x})
    for threads in (1, 3):
        with clika.load(case.model(dynamic=True), threads=threads) as graph:
            for count in (*range(1, 18), 64, 65, 241):
                rows = slice(count, 2 * count)
                assert graph.run({"x": x[rows]})[0].tobytes() == whole[rows].tobytes(), (threads, count)
    with clika.load(case.at({"N": 1}).model(dynamic=False), threads=2) as graph:
        assert graph.run({"x": x[:1]})[0].tobytes() == whole[:1].tobytes()


def test_a_token_of_a_hybrid_layer_does_not_depend_on_its_chunk():
    text = """
        q = com.microsoft.MRotaryEmbedding<mrope_section=[6, 5, 5], mrope_layout=1>(x, at, cos, sin)
        decay, beta = com.microsoft.LinearAttentionGate(a, bias, rate, a)
        v, y1 = com.microsoft.LinearAttention<q_num_heads=2, kv_num_heads=2>(q, q, x, past, decay, beta)
        normed = com.microsoft.GatedRMSNorm(v, scale, x)
        y = com.microsoft.GatedAdd(x, normed, gate)"""
    tokens = {"x": normal(1, "N", 64), "a": normal(1, "N", 2), "gate": normal(1, "N", 1)}
    tokens["at"] = integers(0, 49, 3, 1, "N")
    constants = {"cos": weights(50, 16), "sin": weights(50, 16)[::-1], "scale": weights(32), "bias": weights(2)}
    case = Case(text, **tokens, **constants, rate=-np.abs(weights(2)), past=normal(1, 2, 32, 32))
    feeds = next(case.feeds(dynamic=True))
    with clika.load(case.model(dynamic=True)) as graph:
        _, whole = graph.run(feeds)
        assert [node.name for node in graph.placement_report() if "numpy" in node.kernel] == ["v"]
        past = feeds["past"]
        for rows in (slice(0, 1), slice(1, 20), slice(20, 21), slice(21, 24), slice(24, None)):
            chunk = {name: feeds[name][:, rows] for name in ("x", "a", "gate")} | {"at": feeds["at"][..., rows]}
            past, y = graph.run(chunk | {"past": past})
            assert y.tobytes() == whole[:, rows].tobytes(), rows
