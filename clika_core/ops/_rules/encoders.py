"""The attention, embeddings and norms that ONNX Runtime's transformer optimizer writes."""

from typing import Any

import attrs
import numpy as np

from clika_core._ir.assumptions import Undecided
from clika_core._ir.dims import Shape
from clika_core.ops import _heads as heads
from clika_core.ops._context import Context, Fact, Inferred, check, only_absent, only_floats, only_integers, rule
from clika_core.ops._rules.fused import matmul_integer_to_float
from clika_core.ops._rules.matrices import product_shape
from clika_core.ops._rules.qlinear import dequantized

MASKED_SCORE = -10000.0
FLOAT32, INT32 = np.dtype(np.float32), np.dtype(np.int32)


def _scoring(
    c: Context,
    scores: Shape,
    mask: Fact | None,
    bias: Fact | None,
    *,
    scale: float = 0.0,
    unidirectional: int = 0,
    mask_filter_value: float = MASKED_SCORE,
    **others: Any,
) -> dict[str, Any]:
    """The keywords that the three attention operators share. Any other attribute must be off."""
    if any(others.values()):
        raise Undecided
    only_integers(mask)
    c.broadcast_to(bias, scores)
    form = None if mask is None or c.sound else _mask_form(c, mask, scores)
    return {"scale": scale or None, "causal": bool(unidirectional), "mask_form": form, "masked": mask_filter_value}


def _mask_form(c: Context, mask: Fact, scores: Shape) -> str:
    batch, _, queries, keys = scores
    if mask.rank in (2, 3):
        c.broadcast_to(mask, (batch, keys) if mask.rank == 2 else (batch, queries, keys))
        return "flags"
    if mask.rank == 1 and c.try_equal(mask.shape[0], batch):
        return "ends"
    if mask.rank == 1 and c.try_equal(mask.shape[0], 2 * batch):
        return "ends and starts"
    raise Undecided


@rule("MultiHeadAttention", domain="com.microsoft")
def multi_head_attention(
    c: Context,
    query: Fact,
    key: Fact | None = None,
    value: Fact | None = None,
    bias: Fact | None = None,
    mask: Fact | None = None,
    score_bias: Fact | None = None,
    past_key: Fact | None = None,
    past_value: Fact | None = None,
    *shared_buffer: Fact | None,
    num_heads: int,
    **attributes: Any,
) -> Inferred:
    only_absent(*shared_buffer)
    only_floats(query, key, value, bias, score_bias, past_key, past_value)
    if key is None or value is None or query.rank != 3:
        raise Undecided
    q, k, v = (heads.split(c, x.shape, num_heads) for x in (query, key, value))
    c.require_shape(bias, [num_heads * (q[3] + k[3] + v[3])])
    keys = heads.past_tokens(c, k, v, past_key, past_value) + k[2]
    y, scores = heads.attended(c, q, k, v, keys)
    shapes = heads.merged(y), heads.with_tokens(k, keys), heads.with_tokens(v, keys)
    resolved = {"count": num_heads, **_scoring(c, scores, mask, score_bias, **attributes)}
    return Inferred([(query.dtype, shape) for shape in shapes], resolved)


def _self_attention(
    c: Context,
    projected: Fact,
    mask: Fact | None,
    past: Fact | None,
    score_bias: Fact | None,
    *,
    num_heads: int,
    qkv_hidden_sizes: tuple[int, ...] = (),
    **attributes: Any,
) -> Inferred:
    """Queries, keys and values lie side by side, and the state stacks the keys on the values."""
    only_floats(projected, past, score_bias)
    columns = c.fix(projected.shape[-1])
    widths = qkv_hidden_sizes or (columns // 3,) * 3
    if projected.rank != 3 or len(widths) != 3 or min(widths) < 1 or sum(widths) != columns:
        raise Undecided
    q, k, v = (heads.split(c, (*projected.shape[:2], width), num_heads) for width in widths)
    keys = k[2]
    if past is not None:
        if past.rank != 5 or k != v:
            raise Undecided
        c.require_shape(past, (2, *heads.with_tokens(k, past.shape[3])))
        keys = past.shape[3] + keys
    y, scores = heads.attended(c, q, k, v, keys)
    shapes = [heads.merged(y), (2, *heads.with_tokens(k, keys))][: 1 + (k == v)]
    resolved = {"count": num_heads, "widths": widths, **_scoring(c, scores, mask, score_bias, **attributes)}
    return Inferred([(projected.dtype, shape) for shape in shapes], resolved)


@rule("Attention", domain="com.microsoft")
def attention(
    c: Context,
    x: Fact,
    weights: Fact,
    bias: Fact | None = None,
    mask: Fact | None = None,
    past: Fact | None = None,
    score_bias: Fact | None = None,
    past_length: Fact | None = None,
    **attributes: Any,
) -> Inferred:
    only_absent(past_length)
    only_floats(x, weights, bias)
    check(weights.rank == 2, f"the weights must have rank 2, found rank {weights.rank}")
    c.require_shape(bias, weights.shape[1:])
    projected = attrs.evolve(x, shape=product_shape(c, x.shape, weights.shape))
    return _self_attention(c, projected, mask, past, score_bias, **attributes)


@rule("QAttention", domain="com.microsoft")
def quantized_attention(
    c: Context,
    x: Fact,
    weights: Fact,
    bias: Fact,
    x_scale: Fact,
    weight_scale: Fact,
    mask: Fact | None = None,
    x_zero: Fact | None = None,
    weight_zero: Fact | None = None,
    past: Fact | None = None,
    **attributes: Any,
) -> Inferred:
    ((dtype, shape),) = matmul_integer_to_float(c, x, weights, x_scale, weight_scale, x_zero, weight_zero, bias).outputs
    return _self_attention(c, Fact(dtype, shape, x.value), mask, past, None, **attributes)


@rule("SkipLayerNormalization", "SkipSimplifiedLayerNormalization", domain="com.microsoft")
def skip_layer_normalization(
    c: Context, x: Fact, skip: Fact, *vectors: Fact | None, epsilon: float = 1e-12
) -> Inferred:
    only_floats(x, skip, *vectors)
    if x.rank == 0 or x.dtype == np.float64 or not vectors or vectors[0] is None:
        raise Undecided
    c.broadcast_to(skip, x.shape)
    for vector in vectors:
        c.require_shape(vector, x.shape[-1:])
    statistic = (FLOAT32, (*x.shape[:-1], 1))
    return Inferred([(x.dtype, x.shape), statistic, statistic, (x.dtype, x.shape)], {"epsilon": epsilon})


@rule("EmbedLayerNormalization", domain="com.microsoft")
def embed_layer_normalization(
    c: Context,
    ids: Fact,
    segment_ids: Fact | None,
    words: Fact,
    positions: Fact,
    segments: Fact | None,
    gamma: Fact,
    beta: Fact,
    mask: Fact | None = None,
    position_ids: Fact | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> Inferred:
    only_floats(words, positions, segments, gamma, beta)
    only_integers(ids, segment_ids, mask, position_ids)
    tables = [table for table in (words, positions, segments) if table is not None]
    if ids.rank != 2 or any(table.rank != 2 for table in tables) or (segment_ids is not None and segments is None):
        raise Undecided
    if not c.sound and not all(c.try_at_most(1, table.shape[0]) for table in tables):
        raise Undecided
    for table in tables:
        c.require_shape(table, (table.shape[0], words.shape[1]))
    for vector in (gamma, beta):
        c.require_shape(vector, words.shape[1:])
    for others in (segment_ids, position_ids):
        c.broadcast_to(others, ids.shape)
    c.require_shape(mask, ids.shape)
    if position_ids is None:
        c.require_at_most(ids.shape[1], positions.shape[0], "there are more tokens than position embeddings")
    embedded = (words.dtype, (*ids.shape, words.shape[1]))
    return Inferred([embedded, (INT32, ids.shape[:1]), embedded], {"epsilon": epsilon})


@rule("QEmbedLayerNormalization", domain="com.microsoft")
def quantized_embed_layer_normalization(
    c: Context, ids: Fact, segment_ids: Fact | None, *inputs: Any, epsilon: float = 1e-12
) -> Inferred:
    """`inputs` has the three tables, gamma and beta; the mask; then the scales and the zero points of those five."""
    if len(inputs) != 16:
        raise Undecided
    reals: list[Any] = [
        x and dequantized(c, x, scale, zero)
        for x, scale, zero in zip(inputs[:5], inputs[6:11], inputs[11:], strict=True)
    ]
    inferred = embed_layer_normalization(c, ids, segment_ids, *reals, *inputs[5:6], epsilon=epsilon)
    return attrs.evolve(inferred, outputs=inferred.outputs[:2])
