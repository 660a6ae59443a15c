"""Attention in ONNX's and in Microsoft's spellings."""

import numpy as np
import onnxruntime
import pytest
from support.oracle import Case, assert_close, other_noise
from support.single_node import noise, whole

import clika_core as clika

COS, SIN = np.cos(noise(16, 8)), np.sin(noise(16, 8))
KEEP = np.array([[1, 1, 1, 1], [0, 1, 1, 0]], np.int32)


def int32(*values):
    return np.array(values, np.int32)


def attention(*inputs, width=36, **attributes):
    return Case(
        "com.microsoft.Attention", noise(2, 4, 6), noise(6, width), noise(width), *inputs, num_heads=3, **attributes
    )


def quantized_attention(*inputs, **attributes):
    factors = whole(0, 255, 2, 4, 6, dtype=np.uint8), whole(-64, 63, 6, 36, dtype=np.int8)
    return Case("com.microsoft.QAttention", *factors, noise(36), np.float32(0.01), *inputs, num_heads=3, **attributes)


def multi_head(*inputs, tokens=4, **attributes):
    qkv = noise(2, tokens, 12), other_noise(2, 4, 12), other_noise(2, 4, 12, seed=2)
    return Case("com.microsoft.MultiHeadAttention", *qkv, *inputs, num_heads=3, **attributes)


def grouped(tokens, lengths, *inputs, past=None, packed=False, total=None, dtype=np.float32, **attributes):
    """Four query heads and two key heads of size 16; `lengths` count the past and the new tokens."""
    batch = len(lengths)
    qkv = [other_noise(batch, tokens, width, seed=seed, dtype=dtype) for seed, width in enumerate((64, 32, 32))]
    qkv = [np.concatenate(qkv, axis=2), None, None] if packed else qkv
    cache = [None if past is None else other_noise(batch, 2, past, 16, seed=seed, dtype=dtype) for seed in range(2)]
    counts = int32(*lengths) - 1, np.int32(total or max(lengths))
    attributes = {"outputs": 3, "num_heads": 4, "kv_num_heads": 2} | attributes
    return Case("com.microsoft.GroupQueryAttention", *qkv, *cache, *counts, *inputs, **attributes)


def rotary(x, position_ids, pairs=8, **attributes):
    return Case(
        "com.microsoft.RotaryEmbedding", x, position_ids, COS[:, :pairs].copy(), SIN[:, :pairs].copy(), **attributes
    )


@pytest.mark.parametrize(
    "case",
    [
        attention(),
        attention(int32(4, 2), scale=0.3),
        attention(int32(4, 3, 1, 0)),
        attention(KEEP, mask_filter_value=-2.0),
        attention(whole(0, 1, 2, 4, 4, dtype=np.int32) | np.eye(4, dtype=np.int32)),
        attention(None, None, noise(1, 3, 4, 4), unidirectional=1),
        attention(width=30, qkv_hidden_sizes=[12, 12, 6]),
        attention(np.hstack([KEEP, KEEP]), noise(2, 2, 3, 4, 4), outputs=2, unidirectional=1),
        quantized_attention(np.float32(0.02), KEEP, np.uint8(120), np.int8(1)),
        quantized_attention(
            np.abs(noise(36)) / 99, None, np.uint8(99), None, noise(2, 2, 3, 2, 4), outputs=2, unidirectional=1
        ),
        multi_head(tokens=3),
        multi_head(noise(36), KEEP, noise(2, 1, 4, 4), scale=0.2),
        multi_head(None, int32(4, 2), unidirectional=1),
        multi_head(noise(36), None, None, noise(2, 3, 5, 4), other_noise(2, 3, 5, 4), outputs=3, unidirectional=1),
        multi_head(None, None, None, noise(2, 3, 5, 4), other_noise(2, 3, 5, 4), outputs=3),
        Case(
            "com.microsoft.MultiHeadAttention",
            noise(2, 1, 12),
            noise(2, 3, 5, 4),
            other_noise(2, 3, 5, 4),
            noise(36),
            num_heads=3,
        ),
        grouped(5, [5, 5]),
        grouped(5, [5], past=0, packed=True, scale=0.1, softcap=0.7),
        grouped(1, [7, 7], past=6),
        grouped(1, [7, 3], past=10),
        grouped(3, [7], past=4, local_window_size=2),
        grouped(5, [5], past=9, local_window_size=3),
        grouped(5, [5, 5], COS, SIN, do_rotary=1),
        grouped(1, [7, 4], COS, SIN, past=6, packed=True, do_rotary=1, rotary_interleaved=1),
        grouped(3, [7], COS, SIN, [[9, 2, 5]], past=4, do_rotary=1),
        grouped(3, [3], COS, SIN, [[4, 5, 6]], do_rotary=1),
        grouped(3, [7], None, None, None, noise(1, 4, 3, 7), past=4, softcap=0.7),
        grouped(3, [7], None, None, None, None, noise(4), past=4),
        grouped(3, [3], smooth_softmax=1),
        grouped(3, [3], causal=0),
        grouped(3, [7], past=4, outputs=4, qk_output=1),
        grouped(3, [7], past=4, outputs=4, qk_output=2),
        rotary(noise(2, 3, 32), [4]),
        rotary(noise(2, 3, 32), whole(0, 15, 2, 3), interleaved=1),
        rotary(noise(2, 2, 3, 16), whole(0, 15, 2, 3)),
        rotary(noise(2, 3, 32), whole(0, 15, 2, 3), pairs=3, num_heads=2, rotary_embedding_dim=6),
    ],
    ids=repr,
)
def test_matches_onnxruntime(case):
    case.assert_matches_onnxruntime(2e-5)


def test_half_precision():
    grouped(3, [7], past=4, dtype=np.float16).assert_matches_onnxruntime(2e-3)


@pytest.mark.parametrize(
    ("case", "valid_rows"),
    [
        (grouped(5, [5, 2]), [5, 2]),
        (grouped(3, [7, 3], COS, SIN, *[None] * 7, int32(3, 1), past=10, total=10, do_rotary=1), [3, 1]),
    ],
)
def test_rows_before_the_padding_match_onnxruntime(case, valid_rows):
    actual, expected = case.run()[0], case.run_onnxruntime()[0]
    for entry, count in enumerate(valid_rows):
        assert_close(actual[entry, :count], expected[entry, :count])


def test_packed_projections_mean_the_same_as_separate_ones():
    separate = multi_head()
    q, k, v = (x.reshape(2, 4, 3, 1, 4) for x in separate.feeds.values())
    for inputs in ([np.concatenate([q, k, v], 3)], [separate.feeds["x0"], np.concatenate([k, v], 3)]):
        assert_close(Case("com.microsoft.MultiHeadAttention", *inputs, num_heads=3).run(), separate.run())


def test_a_shared_buffer_means_the_same_as_a_growing_past():
    buffer = noise(2, 2, 3, 9, 4)
    y, present = attention(None, buffer, None, int32(2), outputs=2, past_present_share_buffer=1).run()
    assert_close([y, present[:, :, :, :6]], attention(None, buffer[:, :, :, :2], outputs=2).run())
    assert_close(present[:, :, :, 6:], buffer[:, :, :, 6:])


def test_norm_weights_normalize_each_head():
    weight, fused = noise(16), grouped(3, [3], *[None] * 7, noise(16), noise(16))
    plain = grouped(3, [3])
    for name in ("x0", "x1"):
        x = plain.feeds[name].reshape(1, 3, -1, 16)
        plain.feeds[name] = (x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * weight).reshape(1, 3, -1)
    assert_close(fused.run(), plain.run())


def test_what_a_cache_holds_past_its_length_does_not_matter():
    q, cache = noise(2, 2, 1, 4), noise(2, 1, 5, 4)
    dirty = cache.copy()
    dirty[1, :, 3:] = np.nan
    clean_run, dirty_run = (
        Case("Attention", q, kv, kv, None, None, None, [5, 3], opset=24).run() for kv in (cache, dirty)
    )
    assert_close(dirty_run, clean_run)


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 2, 3), (1, 0, 3), (1, 2, 0)])
def test_empty_tensors(batch, queries, keys):
    kv = noise(batch, keys, 4)
    case = Case("Attention", noise(batch, queries, 8), kv, kv, opset=23, q_num_heads=2, kv_num_heads=1, is_causal=1)
    assert_close(case.run(), [np.zeros((batch, queries, 8), np.float32)])


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (attention(int32(5, 2)), "mask"),
        (attention(width=30), "heads"),
        (grouped(1, [9], past=6, total=7), "seqlens_k"),
        (grouped(1, [9], past=6), "cached tokens"),
        (grouped(1, [18], COS, SIN, past=17, do_rotary=1), "cos and sin"),
        (rotary(noise(2, 3, 32), [-1]), "cos and sin"),
        (Case("TensorScatter", noise(1, 4, 2), noise(1, 2, 2), [3], opset=24), "positions in the cache"),
        (Case("Attention", noise(1, 3, 2, 4), noise(1, 2, 2, 4), noise(1, 2, 2, 4), opset=23), "heads"),
        (Case("Attention", *[noise(1, 1, 2, 4)] * 3, noise(2, 1, 2, 2), opset=23), "mask"),
    ],
)
def test_refuses(case, message):
    case.assert_refused(message)


def test_declines_what_onnxruntime_has_only_on_gpus():
    attention(do_rotary=1).assert_refused("do_rotary", clika.Status.UNIMPLEMENTED)


def multimodal(x, pairs=8, **attributes):
    tables = COS[:, :pairs].copy(), SIN[:, :pairs].copy()
    return Case("com.microsoft.MRotaryEmbedding", x, whole(0, 15, 3, 2, 3), *tables, **attributes)


def one_token(*inputs, **attributes):
    return Case("com.microsoft.DecoderMaskedMultiHeadAttention", *inputs, num_heads=3, **attributes)


TOKEN, BUFFERS, BEAMS = noise(3, 4, 1, 12), noise(2, 4, 3, 6, 4), whole(0, 1, 2, 2, 6, dtype=np.int32)


@pytest.mark.parametrize(
    "case",
    [
        rotary(noise(2, 3, 32), whole(0, 15, 2, 3), scale=2.0, is_packed_batching=1),
        multimodal(noise(2, 3, 32), mrope_section=[2, 3, 3], num_heads=2, scale=0.5),
        multimodal(noise(2, 2, 3, 16), mrope_section=[4, 3, 1], mrope_layout=1, interleaved=1),
        multimodal(noise(2, 3, 32), 4, mrope_section=[2, 1, 1], mrope_layout=1, num_heads=2, rotary_embedding_dim=8),
        quantized_attention(np.float32(0.02), past_present_share_buffer=1),
        one_token(TOKEN[0], *BUFFERS),
        one_token(*TOKEN, None, noise(1, 3, 1, 4), *BUFFERS, int32(3), outputs=3, past_present_share_buffer=1),
        one_token(
            *(*TOKEN, np.tile(KEEP, (2, 1)), None, *BUFFERS, int32(3), int32(2), BEAMS, noise(36)),
            outputs=3,
            past_present_share_buffer=1,
        ),
        Case(
            "com.microsoft.MultiHeadAttention", *TOKEN, *[None] * 3, *BUFFERS, int32(3), BEAMS, num_heads=3, outputs=3
        ),
    ],
    ids=repr,
)
def test_rarer_forms_match_onnxruntime(case):
    assert_close(case.run()[:1], case.run_onnxruntime()[:1])


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("kind", ["PER_TENSOR", "PER_CHANNEL"])
@pytest.mark.parametrize(("tokens", "past"), [(5, 0), (1, 4)])
def test_quantized_caches(bits, kind, tokens, past):
    steps = (np.abs(noise(2, *([1] if kind == "PER_TENSOR" else [1, 2, 1, 16]))) + 1) / 2 ** (bits - 1)
    case = grouped(
        tokens, [5, 5], *[None] * 5, *steps, past=past, k_quant_type=kind, v_quant_type=kind, kv_cache_bit_width=bits
    )
    case.feeds["x3"], case.feeds["x4"] = whole(0, 255, 2, 2, 2, past, 2 * bits).astype(
        np.int8 if bits == 8 else np.uint8
    )
    case.assert_matches_onnxruntime(1e-4)


@pytest.mark.parametrize(("tokens", "lengths"), [(3, [3]), (9, [9]), (4, [11]), (1, [6, 7]), (1, [3, 13])])
def test_windowed_caches(tokens, lengths):
    inputs = COS, SIN, None, noise(1, 4, tokens, max(lengths))
    case = grouped(tokens, lengths, *inputs, past=6, local_window_size=4, sliding_window_cache=1, do_rotary=1)
    (y, *caches), (expected, *expected_caches) = case.run(), case.run_onnxruntime()
    assert_close(y, expected)
    for entry, length in enumerate(lengths):  # The other rows are unspecified.
        resident = length if length <= 6 else 4 + (length - 7) % 3
        assert_close([x[entry, :, :resident] for x in caches], [x[entry, :, :resident] for x in expected_caches])


@pytest.mark.parametrize(("tokens", "length"), [(40, 40), (1, 37)])
def test_block_sparse_attention(tokens, length):
    row_starts, columns = int32([0, 1, 3, 5], [0, 1, 2, 4]), int32([0, 0, 1, 1, 2], [0, 1, 0, 2, -1])
    qkv = [other_noise(1, tokens, width, seed=seed) for seed, width in enumerate((64, 32, 32))]
    inputs = (
        *qkv,
        *noise(2, 1, 2, 48, 16),
        row_starts,
        columns,
        np.int32(length),
        int32(length),
        *np.cos(noise(2, 48, 8)),
    )
    settings = {"num_heads": 4, "kv_num_heads": 2, "sparse_block_size": 16, "do_rotary": 1}
    case = Case("com.microsoft.SparseAttention", *inputs, outputs=3, **settings)
    # ONNX Runtime insists on updating the caches in place.
    session = onnxruntime.InferenceSession(case.model().SerializeToString())
    binding = session.io_binding()
    values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(x.copy()) for name, x in case.feeds.items()}
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    binding.bind_output("y0")
    binding.bind_ortvalue_output("y1", values["x3"])
    binding.bind_ortvalue_output("y2", values["x4"])
    session.run_with_iobinding(binding)
    (y, *caches), (expected, *expected_caches) = case.run(), binding.copy_outputs_to_cpu()
    assert_close([y, *(x[:, :, :length] for x in caches)], [expected, *(x[:, :, :length] for x in expected_caches)])
