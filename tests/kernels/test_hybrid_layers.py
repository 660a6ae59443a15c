"""The com.microsoft operators of language models with gates, recurrent states or n-gram tables."""

import numpy as np
import pytest
from support.microsoft import microsoft
from support.oracle import other_noise
from support.single_node import f32, noise, whole

X, Y = noise(2, 3, 8), other_noise(2, 3, 8)
STREAMS = noise(2, 3, 4, 8)
OFFSETS, COUNTS = np.array([0, 4, 5, 7], np.int32), np.array([2, 3, 0], np.int32)


def linear_attention(q_heads, k_heads, heads, rule="gated_delta", decay_width=1):
    qkv = noise(2, 5, q_heads * 4), other_noise(2, 5, k_heads * 4) / 3, noise(2, 5, heads * 3)
    decay = -np.abs(noise(2, 5, heads * decay_width)) if "gated" in rule else None
    beta = np.abs(other_noise(2, 5, heads)) / 2 if "delta" in rule else None
    counts = {"q_num_heads": q_heads, "kv_num_heads": heads}
    return microsoft("LinearAttention", *qkv, noise(2, heads, 4, 3), decay, beta, outputs=2, update_rule=rule, **counts)


def delta_net(*tokens, offsets=None, packed=False, per_key=(), counts=None, update_rule="gated_delta", **attributes):
    qkv = [noise(*tokens, 2, 4), other_noise(*tokens, 2, 4) / 3, noise(*tokens, 4, 3)]
    if packed:
        qkv = [np.concatenate([x.reshape(*tokens, -1) for x in qkv], axis=-1), None, None]
    decay = -np.abs(noise(*tokens, 4, *per_key)) if "gated" in update_rule else None
    beta = np.abs(other_noise(*tokens, 4)) / 2 if "delta" in update_rule else None
    gate = (noise(4), other_noise(4, *per_key)) if "gate_activation" in attributes else (None, None)
    inputs = *qkv, offsets, decay, beta, noise(3, 4, 3, 4), *gate, counts
    return microsoft(
        "GatedDeltaNet", *inputs, outputs=2 if counts is None else 3, update_rule=update_rule, **attributes
    )


def ngrams(op_type, ids, *others, dtype=np.int64, outputs=2, **attributes):
    tables = np.array([3, np.iinfo(dtype).max // 3, -77], dtype), np.array([11, 13, 17, 19], dtype)
    settings = {"max_ngram_size": 3, "n_head_per_ngram": 2, "pad_id": 9} | attributes
    return microsoft(op_type, ids.astype(dtype), *tables, *others, outputs=outputs, **settings)


SEGMENTS = np.array([0, 1, 0, 0, 1, 1, 2], np.int32)
HEAD_OFFSETS = np.arange(4) * 20


@pytest.mark.parametrize(
    "case",
    [
        microsoft("ScaledSiLU", X, alpha=0.5),
        microsoft("ScaledSiLU", X, f32(2)),
        microsoft("GatedAdd", X, Y, noise(2, 3, 1)),
        microsoft("GatedRMSNorm", X, noise(4), Y),
        microsoft("GatedRMSNorm", X, noise(8), Y, activation="sigmoid", epsilon=0.1),
        microsoft("BranchwiseRMSNorm", STREAMS),
        microsoft("BranchwiseRMSNorm", STREAMS, noise(32)),
        microsoft("BranchwiseRMSNorm", X, noise(4), num_branches=2),
        microsoft("HyperConnectionPreMix", STREAMS, noise(2, 3, 4), reduction_scale=0.5),
        microsoft("HyperConnectionPreMix", X, Y, num_branches=2),
        microsoft("HyperConnectionPostMix", STREAMS, X, noise(2, 3, 4, 1), noise(2, 3, 4, 4)),
        microsoft("HyperConnectionPostMix", X, noise(2, 3, 4), noise(2, 3, 2, 4), num_branches=2),
        microsoft("EngramGate", STREAMS, other_noise(2, 3, 4, 8), X, noise(4, 8), other_noise(4, 8)),
        microsoft("EngramGate", STREAMS, other_noise(2, 3, 4, 8), X, *noise(3, 4, 8), outputs=2),
        microsoft("LinearAttentionGate", X, noise(8), other_noise(8)),
        microsoft("LinearAttentionGate", X, noise(8), other_noise(8), Y, outputs=2),
        *(linear_attention(2, 2, 2, rule) for rule in ("linear", "gated", "delta")),
        linear_attention(4, 2, 2, decay_width=4),
        linear_attention(2, 2, 4),
        linear_attention(2, 4, 4),
        linear_attention(4, 1, 2),
        *(delta_net(3, 2, update_rule=rule) for rule in ("linear", "gated", "delta", "gated_delta")),
        delta_net(6, packed=True, scale=0.3, qk_l2_norm=1, beta_activation="sigmoid", gate_activation="softplus"),
        delta_net(7, offsets=OFFSETS, per_key=[4], gate_activation="kda", gate_lower_bound=-2.0),
        delta_net(9, counts=np.full(3, 2, np.int32), state_update_capacity=2),
        microsoft("CausalConvWithState", X, noise(3, 1, 4), noise(3), noise(2, 3, 3), outputs=2, activation="silu"),
        microsoft("CausalConvWithState", STREAMS, noise(32, 1, 2), outputs=2, channels_last=1, dilation=2),
        microsoft("CausalConvWithState", X, noise(8, 1, 3), None, noise(2, 2, 8), outputs=2, channels_last=1),
        microsoft("VarlenCausalConvWithState", noise(7, 4), noise(4, 1, 3), OFFSETS, None, noise(3, 4, 2), outputs=2),
        microsoft(
            "VarlenCausalConvWithState",
            *(noise(7, 4), noise(4, 1, 2), OFFSETS, noise(4), noise(3, 4, 2), COUNTS),
            outputs=3,
            dilation=2,
            activation="swish",
            state_update_capacity=2,
        ),
        ngrams("NGramHashMapping", whole(0, 5, 2, 7), dtype=np.int32),
        ngrams("NGramHashMapping", whole(0, 3, 2, 7), whole(0, 3, 2, 2), HEAD_OFFSETS, 2, reset_on_eos=1),
        ngrams("NGramHashMapping", whole(0, 3, 1, 7), whole(0, 3, 1, 2), None, 2, SEGMENTS[None]),
        ngrams("VarlenNGramHashMapping", whole(0, 5, 7), OFFSETS),
        ngrams(
            "VarlenNGramHashMapping",
            *(
                whole(0, 3, 7),
                OFFSETS,
                whole(0, 3, 3, 2),
                HEAD_OFFSETS,
                2,
                SEGMENTS,
                SEGMENTS[:6].reshape(3, 2),
                COUNTS,
            ),
            outputs=4,
            reset_on_eos=1,
            state_update_capacity=2,
        ),
    ],
    ids=repr,
)
def test_matches_onnxruntime(case):
    case.assert_matches_onnxruntime(2e-5)


def test_sequences_must_cover_their_tokens():
    delta_net(9, offsets=OFFSETS).assert_refused("must rise from 0 to 9")


@pytest.mark.parametrize(
    ("case", "halved"),
    [
        (microsoft("GatedRMSNorm", X, noise(4), Y), (0, 1, 2)),
        (microsoft("LinearAttentionGate", X, noise(8), other_noise(8), Y, outputs=2), (0, 3)),
        (microsoft("MoEGroupRouter", noise(3, 16), noise(16), top_k=2, outputs=3, omitted=[0]), (0,)),
        (microsoft("MoE", X, noise(6, 2), noise(2, 4, 8), None, noise(2, 8, 4)), (0, 1, 2, 4)),
        (delta_net(3, 2), (0, 1, 2)),
        (linear_attention(2, 2, 4), range(6)),
    ],
)
def test_half_precision(case, halved):
    case.feeds |= {f"x{index}": case.feeds[f"x{index}"].astype(np.float16) for index in halved}
    case.assert_matches_onnxruntime(4e-3)
