"""Mixtures of experts, against ONNX Runtime, or against a form that it runs where its CPU kernel lacks one."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from support.microsoft import microsoft, quantized, scales
from support.oracle import assert_close, other_noise
from support.single_node import f32, noise, whole

EXPERTS, HIDDEN, INNER = 4, 64, 128
X, LOGITS = noise(2, 3, HIDDEN), noise(6, EXPERTS)
SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1, "k": 2, "normalize_routing_weights": 1}
GATE, UP = (other_noise(EXPERTS, INNER, HIDDEN, seed=seed) / 8 for seed in (0, 1))
DOWN = noise(EXPERTS, HIDDEN, INNER) / 8
INTERLEAVED = np.stack([GATE, UP], axis=2).reshape(EXPERTS, 2 * INNER, HIDDEN)


def moe(first=INTERLEAVED, last=DOWN, up=None, logits=LOGITS, **attributes):
    return microsoft("MoE", X, logits, first, None, last, None, up, **attributes)


def qmoe(bits=4, block=0, zeros=False, shares=None, dtype=np.float32, **attributes):
    def layer(rows, depth):
        blocks = [depth // block] if block else []
        zero_shape = [rows, -(-blocks[0] * bits // 8)] if block else [rows * bits // 8]
        parts = scales(EXPERTS, rows, *blocks) * 16 / 2**bits, noise(EXPERTS, rows)
        weights = quantized(EXPERTS, rows, depth * bits // 8)
        return [weights, *(part.astype(dtype) for part in parts)], quantized(EXPERTS, *zero_shape) if zeros else None

    attributes = SWIGLU | ({"block_size": block} if block else {}) | attributes
    first, first_zeros = layer(INNER * (2 if attributes["activation_type"] == "swiglu" else 1), HIDDEN)
    last, last_zeros = layer(HIDDEN, INNER)
    inputs = X.astype(dtype), LOGITS.astype(dtype), *first, *last, None, None, None, first_zeros, last_zeros, None
    return microsoft("QMoE", *inputs, shares, expert_weight_bits=bits, **attributes)


def float4_experts(quant_type, block, scale_type, **attributes):
    def layer(rows, depth):
        steps = (2.0 ** whole(-3, 0, EXPERTS, rows, depth // block)).astype(scale_type)
        return quantized(EXPERTS, depth, rows // 2), steps, None

    inputs = X, LOGITS, *layer(2 * INNER, HIDDEN), *layer(HIDDEN, INNER), *[None] * 7, *scales(2, EXPERTS) * 10
    attributes |= SWIGLU | {"quant_type": quant_type, "block_size": block}
    return microsoft("QMoE", *inputs, constants=(2, 3, 5, 6, 15, 16), **attributes)


@pytest.mark.parametrize(
    "case",
    [
        *(moe(GATE, activation_type=name, k=2) for name in ("relu", "gelu", "silu", "identity")),
        moe(**SWIGLU),
        moe(**SWIGLU, swiglu_limit=0.5, activation_alpha=1.702, activation_beta=1.0),
        moe(logits=np.zeros_like(LOGITS), **SWIGLU),
        moe(GATE.reshape(EXPERTS, HIDDEN, INNER), DOWN.reshape(EXPERTS, INNER, HIDDEN)),
        microsoft("MoE", X[0], LOGITS[:3], GATE, noise(EXPERTS, INNER), DOWN, noise(EXPERTS, HIDDEN), k=4),
        *(qmoe(bits, block, zeros) for bits, block in ((2, 0), (4, 0), (4, 32), (8, 0), (8, 32)) for zeros in (0, 1)),
        *(qmoe(activation_type=name, swiglu_fusion=0) for name in ("relu", "gelu", "silu", "identity")),
        qmoe(shares=scales(6, EXPERTS)),
        qmoe(shares=scales(6, EXPERTS) * 50, normalize_routing_weights=0),
        qmoe(3, 32, dtype=np.float16, weights_prepacked=0),
        qmoe(dtype=np.float16),
        microsoft("MoEGroupRouter", noise(2, 3, 16), noise(16) / 9, top_k=3, n_group=4, topk_group=2),
        microsoft("MoEGroupRouter", noise(3, 16), noise(16) / 9, top_k=2, router_sentinel=-5.0),
        microsoft("MoEGroupRouter", noise(3, 16), noise(16), top_k=2, outputs=3, omitted=[0]),
        microsoft("MoEGroupRouter", noise(3, 256) / 9, noise(8), noise(8, 256), top_k=2, outputs=3, omitted=[0]),
    ],
    ids=repr,
)
def test_matches_onnxruntime(case):
    case.assert_matches_onnxruntime(2e-3 if case.feeds["x0"].dtype == np.float16 else 1e-4)


@pytest.mark.parametrize(
    "case",
    [
        moe(np.concatenate([GATE, UP], axis=1), **SWIGLU | {"swiglu_fusion": 2}),
        moe(GATE, up=UP, **SWIGLU | {"swiglu_fusion": 0}),
        moe(GATE, up=UP, k=2, normalize_routing_weights=1, activation_type="silu"),
    ],
)
def test_other_layouts_of_a_gate_equal_the_interleaved_one(case):
    assert_close(case.run(), moe(**SWIGLU).run_onnxruntime())


@pytest.mark.parametrize(
    "case",
    [
        qmoe(2, 32),
        qmoe(2, 32, zeros=True),
        float4_experts("nvfp4", 16, ml_dtypes.float8_e4m3fn, weights_prepacked=1),
        float4_experts("fp4", 32, ml_dtypes.float8_e8m0fnu, weights_prepacked=1),
    ],
)
def test_matches_onnxruntime_where_it_rounds_the_activations(case):
    (actual,), (expected,) = case.run(), case.run_onnxruntime()
    assert np.abs(actual - expected).max() < np.abs(expected).max() / 128


def test_float4_experts_packed_along_their_outputs():
    by_rows, by_columns = (float4_experts("nvfp4", 16, ml_dtypes.float8_e4m3fn, weights_prepacked=p) for p in (1, 0))
    for name in ("x2", "x5"):
        packed = by_rows.weights[name]
        codes = np.stack([packed & 15, packed >> 4], axis=-1).reshape(EXPERTS, -1, packed.shape[1]).mT
        by_columns.weights[name] = codes[..., ::2] | codes[..., 1::2] << 4
    assert_close(by_columns.run(), by_rows.run())


def test_routing_weights_are_normalized_only_on_request():
    """ONNX Runtime's QMoE always normalizes on a CPU, unlike its MoE and its GPU kernels."""
    probabilities = np.exp(LOGITS) / np.exp(LOGITS).sum(axis=1, keepdims=True)
    expected = qmoe(shares=probabilities, normalize_routing_weights=0).run_onnxruntime()
    assert_close(qmoe(normalize_routing_weights=0).run(), expected, 1e-4)


def test_the_sparse_mixer_shares_only_among_close_experts():
    """ONNX Runtime ignores the attribute on a CPU."""
    close = np.exp([3, 2.97]) / np.exp([3, 2.97]).sum()
    case = qmoe(use_sparse_mixer=1)
    reference = qmoe(shares=np.tile(f32([0, close[0], 1, 0]), (6, 1)), normalize_routing_weights=0)
    case.feeds["x1"] = reference.feeds["x1"] = np.tile(f32([1, 3, 2.97, -2]), (6, 1))
    assert_close(case.run(), reference.run_onnxruntime(), 1e-4)


def test_float8_experts_equal_their_expanded_weights():
    weights = [w.astype(ml_dtypes.float8_e4m3fn) for w in (INTERLEAVED, DOWN)]
    steps = [scales(EXPERTS, w.shape[1] // 32, w.shape[2] // 32) * 99 for w in weights]
    inputs = weights[0], steps[0], None, weights[1], steps[1]
    case = microsoft("QMoE", X, LOGITS, *inputs, quant_type="fp8", block_size=32, **SWIGLU)
    expanded = [w.astype(np.float32) * s.repeat(32, 1).repeat(32, 2) for w, s in zip(weights, steps, strict=True)]
    assert_close(case.run(), moe(*expanded, **SWIGLU).run_onnxruntime(), 1e-4)


def test_an_expert_that_is_not_chosen_is_not_read():
    logits, poisoned = LOGITS - [99, 0, 0, 0], INTERLEAVED.copy()
    poisoned[0] = np.nan
    clean, case = (moe(w, logits=logits.astype(np.float32), **SWIGLU) for w in (INTERLEAVED, poisoned))
    assert_close(case.run(), clean.run(), 0)


def test_no_expert_is_expanded_whole():
    weights, steps = quantized(1, 2048, 1024), scales(1, 2048)
    case = microsoft("QMoE", noise(1, 2048), noise(1, 1), weights, steps, None, weights, steps)
    case.run()
    tracemalloc.start()
    case.run()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2048 * 2048 * 4 / 2


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (moe(GATE, k=5), "k must be"),
        (moe(GATE[:3]), "differ in their experts"),
        (moe(GATE, activation_type="cube"), "activation_type"),
        (qmoe(quant_type="int5"), "quant_type"),
    ],
)
def test_refuses(case, message):
    case.assert_refused(message)
