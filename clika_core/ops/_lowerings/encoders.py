"""The attention, embeddings and norms that ONNX Runtime's transformer optimizer writes."""

import itertools
from typing import Any

import numpy as np

from clika_core._ir.dims import Dim
from clika_core._ir.loops.builder import Builder
from clika_core._ir.loops.products import product
from clika_core._ir.loops.tensor import Tensor, equal, sqrt, where
from clika_core.ops._lowerings import heads
from clika_core.ops._lowerings.fused import matmul_integer_to_float, unless_byte_weights, with_bias
from clika_core.ops._lowerings.indexing import rows_at
from clika_core.ops._lowerings.quantized import dequantize_linear
from clika_core.ops._lowerings.reductions import layer_normalization, mean
from clika_core.ops._lowerings.registry import lowering
from clika_core.ops._quantization import weights_of


def _attend(
    b: Builder,
    qkv: tuple[Tensor, Tensor, Tensor],
    past_tokens: Dim,
    mask: Tensor | None,
    bias: Tensor | None,
    *,
    scale: float | None,
    causal: bool,
    mask_form: str | None,
    masked: float,
) -> Tensor:
    q, k, v = qkv
    queries, keys = q.shape[2], k.shape[2]
    if mask is not None:
        penalty = where(_unmasked(b, mask, mask_form, q.shape[0], keys), 0, b.number(masked, q.dtype))
        bias = penalty if bias is None else bias + penalty
    # A single query sees every key, also when those came whole from a cache outside.
    first_query = where(b.number(queries) > 1, b.number(past_tokens), keys)
    visible = heads.window(first_query, queries, keys, -1, 0 if causal else -1)
    return heads.merged(heads.attend(q, k, v, scale=scale, bias=bias, visible=visible, sees_a_key=True).y)


def _unmasked(b: Builder, mask: Tensor, form: str | None, batch: Dim, keys: Dim) -> Tensor:
    if form == "flags":
        return (mask > 0).reshape((mask.shape[0], *[1] * (4 - mask.rank), *mask.shape[1:]))
    bounds, key = b.store(b.checked(mask, keys + 1, from_end=False)), b.positions([keys], 0)
    before_end = key < bounds.cut(0, 0, batch).along(0, 4)
    return before_end if form == "ends" else before_end & (key >= bounds.cut(0, batch, batch).along(0, 4))


@lowering("MultiHeadAttention", domain="com.microsoft", family="kernel")
def multi_head_attention(
    b: Builder,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    score_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    *_: None,
    count: int,
    **scoring: Any,
) -> tuple[Tensor, ...]:
    parts: list[Tensor] = []
    for x in (query, key, value):
        # Keys and values that come split into heads are from a cache, and have their bias already.
        if bias is not None and x.rank == 3:
            x = x + bias.cut(0, sum(count * part.shape[3] for part in parts), x.shape[2])
        parts.append(heads.split(x, count))
    k, v = heads.after_past(past_key, parts[1], output=1), heads.after_past(past_value, parts[2], output=2)
    past_tokens = 0 if past_key is None else past_key.shape[2]
    return _attend(b, (parts[0], k, v), past_tokens, mask, score_bias, **scoring), k, v


def _self_attention(
    b: Builder,
    projected: Tensor,
    mask: Tensor | None,
    past: Tensor | None,
    score_bias: Tensor | None,
    *,
    count: int,
    widths: tuple[int, ...],
    **scoring: Any,
) -> tuple[Tensor, ...]:
    projected, starts = b.store(projected), itertools.accumulate(widths, initial=0)
    q, k, v = (heads.split(projected.cut(2, *span), count) for span in zip(starts, widths, strict=False))
    if widths[1] != widths[2]:
        return (_attend(b, (q, k, v), 0, mask, score_bias, **scoring),)
    stacked = projected.cut(2, widths[0], 2 * widths[1]).reshape((*projected.shape[:2], 2, count, k.shape[3]))
    present = heads.after_past(past, stacked.transpose((2, 0, 3, 1, 4)), output=1)
    k, v = (present.cut(0, part, 1).reshape(present.shape[1:]) for part in (0, 1))
    return _attend(b, (q, k, v), 0 if past is None else past.shape[3], mask, score_bias, **scoring), present


@lowering("Attention", domain="com.microsoft", family="kernel")
def attention(
    b: Builder,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    score_bias: Tensor | None = None,
    past_length: None = None,
    **resolved: Any,
) -> tuple[Tensor, ...]:
    return _self_attention(b, with_bias(product(x, weights_of(weights)), bias), mask, past, score_bias, **resolved)


@lowering("QAttention", domain="com.microsoft", family="kernel", declines=unless_byte_weights(1))
def quantized_attention(
    b: Builder,
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    mask: Tensor | None = None,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    past: Tensor | None = None,
    **resolved: Any,
) -> tuple[Tensor, ...]:
    projected = matmul_integer_to_float(b, x, weights, x_scale, weight_scale, x_zero, weight_zero, bias)
    return _self_attention(b, projected, mask, past, None, **resolved)


@lowering("SkipLayerNormalization", domain="com.microsoft", family="kernel")
def skip_layer_normalization(
    b: Builder,
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float,
) -> tuple[Tensor, ...]:
    summed = b.store(with_bias(x + skip, bias))
    return *layer_normalization(b, summed, gamma, beta, axes=[x.rank - 1], epsilon=epsilon), summed


@lowering("SkipSimplifiedLayerNormalization", domain="com.microsoft", family="kernel")
def skip_rms_normalization(
    b: Builder, x: Tensor, skip: Tensor, gamma: Tensor, bias: Tensor | None = None, *, epsilon: float
) -> tuple[Tensor, ...]:
    summed = b.store(with_bias(x + skip, bias))
    inverse = 1 / sqrt(mean(summed * summed, [x.rank - 1]) + epsilon)
    return summed * inverse * gamma, b.number(0), inverse, summed


@lowering("EmbedLayerNormalization", domain="com.microsoft", family="kernel")
def embed_layer_normalization(
    b: Builder,
    ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    positions: Tensor,
    segments: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    epsilon: float,
) -> tuple[Tensor, ...]:
    summed = rows_at(words, ids)
    summed += positions.cut(0, 0, ids.shape[1]) if position_ids is None else rows_at(positions, position_ids)
    if segment_ids is not None and segments is not None:
        summed += rows_at(segments, segment_ids)
    summed = b.store(summed)
    lengths = b.number(0) if mask is None else equal(mask, 1).cast(np.int32).reduce("sum", [1]).reshape(ids.shape[:1])
    return layer_normalization(b, summed, gamma, beta, axes=[2], epsilon=epsilon)[0], lengths, summed


@lowering("QEmbedLayerNormalization", domain="com.microsoft", family="kernel")
def quantized_embed_layer_normalization(
    b: Builder, ids: Tensor, segment_ids: Tensor | None, *inputs: Any, epsilon: float
) -> tuple[Tensor, ...]:
    reals: list[Any] = [
        x and dequantize_linear(b, x, scale, zero, axis=None, block=0)
        for x, scale, zero in zip(inputs[:5], inputs[6:11], inputs[11:], strict=True)
    ]
    return embed_layer_normalization(b, ids, segment_ids, *reals, *inputs[5:6], epsilon=epsilon)
