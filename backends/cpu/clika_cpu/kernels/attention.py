"""ONNX's attention, its rotary embedding and its cache update."""

from collections.abc import Callable

import numpy as np

from clika_core.backend import Array, element_type, invalid
from clika_cpu.kernels import heads
from clika_cpu.kernels.arguments import checked_axis, require_choice, require_shape
from clika_cpu.kernels.refusals import require_within
from clika_cpu.kernels.registry import kernel
from clika_cpu.kernels.softmax import softmax

Modifier = Callable[[Array], list[Array]]


@kernel("Attention")
def attention(
    q: Array,
    k: Array,
    v: Array,
    attn_mask: Array | None = None,
    past_key: Array | None = None,
    past_value: Array | None = None,
    nonpad_kv_seqlen: Array | None = None,
    *,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    is_causal: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
    softmax_precision: int | None = None,
    qk_matmul_output_mode: int = 0,
    num_outputs: int = 1,
) -> tuple[Array, ...]:
    require_choice("qk_matmul_output_mode", qk_matmul_output_mode, range(4))
    if min(left_window_size, right_window_size) < -1:
        raise invalid(f"a window size must be at least -1, found {min(left_window_size, right_window_size)}")
    queries = heads.split_heads(q, q_num_heads)
    k, v, past = heads.after_past(
        heads.split_heads(k, kv_num_heads), heads.split_heads(v, kv_num_heads), past_key, past_value
    )

    products = heads.attention_scores(queries, k, scale)
    capped = heads.soft_capped(products, softcap)
    scores, values = _masked(capped, attn_mask), v
    first_query: Array | int = past
    if nonpad_kv_seqlen is not None:
        require_shape("nonpad_kv_seqlen", nonpad_kv_seqlen, [len(k)])
        require_within("nonpad_kv_seqlen", nonpad_kv_seqlen, k.shape[2])
        if past_key is not None:
            raise invalid("nonpad_kv_seqlen cannot be used with past keys")
        scores, values = heads.without_padding(scores, v, nonpad_kv_seqlen)
        first_query = nonpad_kv_seqlen - queries.shape[2]
    scores = heads.windowed(scores, first_query, left=left_window_size, right=0 if is_causal else right_window_size)

    # softmax_precision can raise the precision, but never lowers it.
    precision = np.float64 if softmax_precision and element_type(softmax_precision) == np.float64 else scores.dtype
    weights = heads.attention_weights(scores.astype(precision, copy=False)).astype(scores.dtype, copy=False)
    y = heads.grouped_product(weights, values).astype(q.dtype, copy=False)
    y = heads.merge_heads(y) if q.ndim == 3 else y
    if num_outputs < 4:
        return y, k, v
    return y, k, v, (products, capped, scores, weights)[qk_matmul_output_mode].astype(q.dtype)


def _masked(scores: Array, mask: Array | None) -> Array:
    """A mask that is shorter than the keys hides the rest."""
    if mask is None:
        return scores
    bias = np.where(mask, 0, -np.inf) if mask.dtype == bool else mask
    bias = bias.astype(scores.dtype, copy=False)
    if bias.ndim and (missing := scores.shape[3] - bias.shape[-1]) > 0:
        bias = np.pad(bias, [(0, 0)] * (bias.ndim - 1) + [(0, missing)], constant_values=-np.inf)
    return heads.biased(scores, bias)


@kernel("FlexAttention", domain="ai.onnx.preview")
def flex_attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    scale: float | None = None,
    score_mod: Modifier | None = None,
    prob_mod: Modifier | None = None,
    softmax_precision: int | None = None,
) -> Array:
    if (q.ndim, k.ndim, v.ndim) != (4, 4, 4):
        raise invalid(f"Q, K and V must have 4 axes, found {q.ndim}, {k.ndim} and {v.ndim}")
    scores = heads.attention_scores(q, k, scale)
    if softmax_precision is not None:
        scores = scores.astype(element_type(softmax_precision), copy=False)
    weights = _modified(softmax(_modified(scores, score_mod), axis=-1), prob_mod)
    return heads.grouped_product(weights, v).astype(q.dtype, copy=False)


def _modified(x: Array, modifier: Modifier | None) -> Array:
    if modifier is None:
        return x
    (modified,) = modifier(x)
    require_shape("a modifier's output", modified, x.shape)
    return modified


@kernel("RotaryEmbedding")
def rotary_embedding(
    x: Array,
    cos: Array,
    sin: Array,
    position_ids: Array | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Array:
    split = heads.split_heads(x, num_heads if x.ndim == 3 else 0)
    if (width := rotary_embedding_dim or split.shape[3]) != 2 * cos.shape[-1]:
        raise invalid(f"turning {width} elements takes caches {width / 2:g} wide, found {cos.shape[-1]}")
    turned = heads.rotate(split, cos, sin, position_ids, interleaved=interleaved)
    return heads.merge_heads(turned) if x.ndim == 3 else turned


@kernel("TensorScatter")
def tensor_scatter(
    cache: Array, update: Array, write_indices: Array | None = None, *, axis: int = -2, mode: str = "linear"
) -> Array:
    require_choice("mode", mode, ("linear", "circular"))
    if not (axis := checked_axis(axis, cache.ndim)):
        raise invalid("axis must not be the batch axis")
    if update.shape[axis] > cache.shape[axis]:
        raise invalid(f"an update of {update.shape[axis]} tokens does not fit in a cache of {cache.shape[axis]}")
    starts = np.zeros(len(cache), np.int64) if write_indices is None else write_indices
    require_shape("write_indices", starts, [len(cache)])
    positions = starts[:, None] + np.arange(update.shape[axis])
    return heads.write_tokens(cache, update, positions % cache.shape[axis] if mode == "circular" else positions, axis)
