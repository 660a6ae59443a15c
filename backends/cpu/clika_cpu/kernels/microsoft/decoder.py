"""The attention and rotary embedding of exported language models."""

import numpy as np

from clika_core.backend import Array, invalid
from clika_cpu.kernels import heads
from clika_cpu.kernels.arguments import integer, require_choice, require_shape
from clika_cpu.kernels.attention import rotary_embedding
from clika_cpu.kernels.microsoft import caches, microsoft_kernel
from clika_cpu.kernels.normalization import rms_norm
from clika_cpu.kernels.numerics import widened
from clika_cpu.kernels.refusals import require_within


@microsoft_kernel("RotaryEmbedding")
def rotary_embedding_at(
    x: Array,
    position_ids: Array,
    cos: Array,
    sin: Array,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,  # these two change nothing in ONNX Runtime
    scale: float = 1.0,
) -> Array:
    if position_ids.ndim < 2:  # that of the first token
        position_ids = integer("position_ids", position_ids) + np.arange(x.shape[-2])[None]
    num_heads = num_heads or x.shape[-1] // max(1, 2 * cos.shape[-1])
    if rotary_embedding_dim:
        cos, sin = cos[..., : rotary_embedding_dim // 2], sin[..., : rotary_embedding_dim // 2]
    return rotary_embedding(
        x,
        cos,
        sin,
        position_ids,
        interleaved=interleaved,
        num_heads=num_heads,
        rotary_embedding_dim=rotary_embedding_dim,
    )


@microsoft_kernel("GroupQueryAttention")
def group_query_attention(
    query: Array,
    key: Array | None,
    value: Array | None,
    past_key: Array | None,
    past_value: Array | None,
    seqlens_k: Array,
    total_sequence_length: Array,
    cos: Array | None = None,
    sin: Array | None = None,
    position_ids: Array | None = None,
    attention_bias: Array | None = None,
    head_sink: Array | None = None,
    k_scale: Array | None = None,
    v_scale: Array | None = None,
    q_norm_weight: Array | None = None,
    k_norm_weight: Array | None = None,
    query_seqlens: Array | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    causal: int = 1,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = -1,
    qk_output: int = 0,
    qk_norm_epsilon: float = 1e-6,
    q_norm_epsilon: float | None = None,
    k_norm_epsilon: float | None = None,
    sliding_window_cache: int = 0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
) -> tuple[Array, ...]:
    require_choice("qk_output", qk_output, (0, 1, 2))
    if local_window_size != -1 and (local_window_size < 1 or not causal):
        raise invalid(f"local_window_size must be -1, or positive with causal attention, found {local_window_size}")
    q, k, v = _projections(query, key, value, num_heads, kv_num_heads)
    tokens, total = q.shape[2], integer("total_sequence_length", total_sequence_length)
    lengths, first = _extents(seqlens_k, query_seqlens, len(q), tokens, total)
    if q_norm_weight is not None:
        q = rms_norm(q, q_norm_weight, epsilon=q_norm_epsilon or qk_norm_epsilon)
    if k_norm_weight is not None:
        k = rms_norm(k, k_norm_weight, epsilon=k_norm_epsilon or qk_norm_epsilon)
    if do_rotary:
        if cos is None or sin is None:
            raise invalid("do_rotary needs the inputs cos_cache and sin_cache")
        positions = _positions(position_ids, first, tokens, is_prompt=tokens == total and query_seqlens is None)
        q = heads.rotate(q, cos, sin, positions, interleaved=rotary_interleaved)
        k = heads.rotate(k, cos, sin, positions[:, : k.shape[2]], interleaved=rotary_interleaved)
    capacity = 0 if past_key is None else past_key.shape[2]
    if sliding_window_cache:  # From here on, positions count from the oldest token in the cache.
        dropped, to_drop = (caches.evicted(count, capacity, local_window_size) for count in (first, lengths))
        first, lengths, total = first - dropped, lengths - dropped, capacity + tokens
        attention_bias = None if attention_bias is None else caches.cut(attention_bias, dropped, total, axis=3)
    k_storage = caches.Storage.of(k_quant_type, k_scale, kv_cache_bit_width)
    v_storage = caches.Storage.of(v_quant_type, v_scale, kv_cache_bit_width)
    # A layer that borrows another's cache brings no keys, and finds all in the past.
    kept = first if k.shape[2] else lengths
    keys = caches.extended(past_key, k_storage.encode(k), kept, total)
    values = caches.extended(past_value, v_storage.encode(v), kept, total)

    scores = heads.soft_capped(heads.attention_scores(q, k_storage.decode(keys[:, :, :total]), scale or None), softcap)
    scores = heads.biased(scores, None if attention_bias is None else attention_bias[..., :total])
    scores, visible_values = heads.without_padding(scores, v_storage.decode(values[:, :, :total]), lengths)
    scores = heads.windowed(scores, first, left=max(-1, local_window_size - 1), right=0 if causal else -1)
    weights = heads.attention_weights(scores, _sink(head_sink, smooth_softmax, num_heads))
    y = heads.merge_heads(heads.grouped_product(weights, visible_values)).astype(query.dtype, copy=False)
    if sliding_window_cache:
        keys, values = (caches.cut(cache, to_drop - dropped, capacity, axis=2) for cache in (keys, values))
    if not qk_output:
        return y, keys, values
    return y, keys, values, (np.where(scores == -np.inf, 0, scores) if qk_output == 1 else weights).astype(query.dtype)


@microsoft_kernel("SparseAttention")
def sparse_attention(
    query: Array,
    key: Array | None,
    value: Array | None,
    past_key: Array,
    past_value: Array,
    row_starts: Array,
    columns: Array,
    total_sequence_length: Array,
    lengths: Array,
    cos: Array | None = None,
    sin: Array | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    sparse_block_size: int,
    scale: float = 0.0,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
) -> tuple[Array, ...]:
    """Causal attention within the blocks that sparse matrices list. The heads take those layouts in turn."""
    tokens, total = query.shape[1], integer("total_sequence_length", total_sequence_length)
    layouts, blocks = len(row_starts), row_starts.shape[1] - 1
    if not layouts or total > blocks * sparse_block_size:
        raise invalid(f"{layouts} layouts of {blocks} blocks of {sparse_block_size} do not cover {total} tokens")
    block_biases = np.full((layouts, blocks, blocks), -np.inf, np.float32)
    for biases, starts, listed in zip(block_biases, row_starts, columns, strict=True):
        require_within("block_col_indices", listed[: starts[-1]], blocks - 1)
        biases[np.arange(blocks).repeat(np.diff(starts)), listed[: starts[-1]]] = 0
    _, first = _extents(lengths - 1, None, len(query), tokens, total)
    rows = np.minimum(first[:, None] + np.arange(tokens), total - 1)[:, None, :, None] // sparse_block_size
    bias = block_biases[np.arange(num_heads)[:, None, None] % layouts, rows, np.arange(total) // sparse_block_size]
    return group_query_attention(
        *(query, key, value, past_key, past_value, lengths - 1, total_sequence_length, cos, sin, None, bias),
        num_heads=num_heads,
        kv_num_heads=kv_num_heads,
        scale=scale,
        do_rotary=do_rotary,
        rotary_interleaved=rotary_interleaved,
    )


def _projections(query: Array, key: Array | None, value: Array | None, q_heads: int, kv_heads: int) -> list[Array]:
    if key is None and value is None:
        return np.split(heads.split_heads(query, q_heads + 2 * kv_heads), [q_heads, q_heads + kv_heads], axis=1)
    if key is None or value is None:
        raise invalid("key and value must be given together, or both be packed into query")
    return [heads.split_heads(query, q_heads), heads.split_heads(key, kv_heads), heads.split_heads(value, kv_heads)]


def _extents(seqlens_k: Array, query_seqlens: Array | None, batch: int, tokens: int, total: int) -> tuple[Array, Array]:
    """For each entry of the batch, its count of tokens after this step and before it."""
    last = seqlens_k.ravel().astype(np.int64)
    require_shape("seqlens_k", last, [batch])
    require_within("seqlens_k", last, total - 1)
    new = np.minimum(tokens, last + 1)
    if query_seqlens is None:
        return last + 1, last + 1 - new
    require_shape("query_seqlens", query_seqlens, [batch])
    if ((query_seqlens < 0) | (query_seqlens > new)).any():
        raise invalid(f"query_seqlens must be between 0 and {new}, found {query_seqlens}")
    return last + 1, last + 1 - query_seqlens


def _positions(position_ids: Array | None, first: Array, tokens: int, *, is_prompt: bool) -> Array:
    if position_ids is None:
        return first[:, None] + np.arange(tokens)
    # Of a prompt's positions only the first counts.
    return position_ids.ravel()[:1, None] + np.arange(tokens) if is_prompt else position_ids


def _sink(head_sink: Array | None, smooth_softmax: int, num_heads: int) -> Array | float:
    if head_sink is None:
        return 0.0 if smooth_softmax == 1 else -np.inf
    require_shape("head_sink", head_sink, [num_heads])
    return widened(head_sink)[:, None, None]
