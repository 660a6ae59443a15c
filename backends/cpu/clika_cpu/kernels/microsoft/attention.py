"""Multi-head attention as ONNX Runtime's transformer optimizer writes it."""

import attrs
import numpy as np

from clika_core.backend import Array, invalid
from clika_cpu.kernels import heads
from clika_cpu.kernels.arguments import integer, require_shape
from clika_cpu.kernels.linear_algebra import matmul
from clika_cpu.kernels.microsoft import microsoft_kernel
from clika_cpu.kernels.microsoft.fused import with_bias
from clika_cpu.kernels.microsoft.integer_products import matmul_integer_to_float
from clika_cpu.kernels.numerics import widened
from clika_cpu.kernels.refusals import lacking, require_within

MASKED_SCORE = -10000.0

Past = tuple[Array | None, Array | None]


@attrs.frozen
class Settings:
    """The attributes that the three operators share."""

    num_heads: int
    scale: float
    unidirectional: int
    mask_filter_value: float
    #: In a beam search, [batch, beams, tokens]: the beam whose cache holds each earlier token.
    cache_indirection: Array | None = None

    def attend(
        self, qkv: list[Array], mask: Array | None, bias: Array | None, past: Past, past_length: Array | None
    ) -> tuple[Array, Array, Array, Array]:
        """The output, the present keys and values, and the scores. With `past_length`, the past is a fixed buffer."""
        q, k, v = (heads.split_heads(x, self.num_heads) for x in qkv)
        if past_length is None or past[0] is None or past[1] is None:
            keys, values, first = heads.after_past(k, v, *past)
        else:
            first = integer("past_sequence_length", past_length)
            positions = np.tile(first + np.arange(k.shape[2]), (len(k), 1))
            keys, values = heads.write_tokens(past[0], k, positions), heads.write_tokens(past[1], v, positions)
        total = first + k.shape[2]
        seen_keys, seen_values = (self._through_beams(cache[:, :, :total], first) for cache in (keys, values))
        scores = heads.biased(heads.attention_scores(q, seen_keys, self.scale or None), bias)
        if mask is not None:
            scores = heads.biased(scores, np.where(_visible(mask, scores.shape, first), 0, self.mask_filter_value))
        # A single query sees every key, also when those came whole from a cache outside.
        if self.unidirectional and q.shape[2] > 1:
            scores = heads.windowed(scores, first, right=0)
        y = heads.grouped_product(heads.attention_weights(scores), seen_values)
        return heads.merge_heads(y), keys, values, scores

    def _through_beams(self, cache: Array, cached: int) -> Array:
        if self.cache_indirection is None or not cached:
            return cache
        beams, sources = self.cache_indirection.shape[1], self.cache_indirection[..., :cached]
        require_within("cache_indirection", sources, beams - 1)
        rows = (sources + beams * np.arange(len(sources))[:, None, None]).reshape(len(cache), 1, cached, 1)
        return np.concatenate([np.take_along_axis(cache[:, :, :cached], rows, 0), cache[:, :, cached:]], axis=2)

    def attend_to_self(
        self,
        projected: Array,
        widths: tuple[int, ...],
        mask: Array | None,
        bias: Array | None,
        past: Array | None,
        past_length: Array | None,
    ) -> tuple[Array, Array]:
        """For queries, keys and values that lie side by side, and a state that stacks keys on values."""
        widths = widths or (projected.shape[-1] // 3,) * 3
        if len(widths) != 3 or min(widths) < 1 or sum(widths) != projected.shape[-1]:
            raise invalid(f"{projected.shape[-1]} columns cannot be split into Q, K and V of sizes {list(widths)}")
        if past is not None and (past.ndim != 5 or len(past) != 2):
            raise invalid(f"past must have shape [2, batch, heads, tokens, size], found {list(past.shape)}")
        qkv = np.split(projected, np.cumsum(widths[:2]), axis=-1)
        y, keys, values, _ = self.attend(
            qkv, mask, bias, (None, None) if past is None else (past[0], past[1]), past_length
        )
        return y, np.stack([keys, values]) if keys.shape == values.shape else keys[:0]


def _visible(mask: Array, shape: tuple[int, ...], first_query: int) -> Array:
    """Which keys each query may see, from any of the forms that a mask takes."""
    batch, _, queries, keys = shape
    if mask.shape in ((batch,), (2 * batch,), (3 * batch + 2,)):
        starts = mask[batch:] if len(mask) == 2 * batch else np.zeros(batch, mask.dtype)
        require_within("the mask's positions", np.stack([starts, mask[:batch]]), keys)
        return ((starts[:, None] <= np.arange(keys)) & (np.arange(keys) < mask[:batch, None]))[:, None, None]
    if mask.ndim == 4:  # made once, for the longest sequence
        return mask[:, :, first_query : first_query + queries, :keys] > 0
    if mask.ndim in (2, 3):
        return np.expand_dims(mask > 0, (1, 2) if mask.ndim == 2 else 1)
    raise invalid(f"a mask of shape {list(mask.shape)} does not fit a batch of {batch} with {keys} keys")


@microsoft_kernel("Attention", declines=lacking("do_rotary"), half_weights=(1,))
def attention(
    x: Array,
    weights: Array,
    bias: Array | None = None,
    mask_index: Array | None = None,
    past: Array | None = None,
    attention_bias: Array | None = None,
    past_sequence_length: Array | None = None,
    *,
    num_heads: int,
    scale: float = 0.0,
    unidirectional: int = 0,
    mask_filter_value: float = MASKED_SCORE,
    qkv_hidden_sizes: tuple[int, ...] = (),
    past_present_share_buffer: int = 0,
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
) -> tuple[Array, ...]:
    if past_present_share_buffer and past_sequence_length is None:
        raise invalid("past_present_share_buffer needs the input past_sequence_length")
    projected = with_bias(matmul(widened(x), weights), bias)
    past_length = past_sequence_length if past_present_share_buffer else None
    settings = Settings(num_heads, scale, unidirectional, mask_filter_value)
    outputs = settings.attend_to_self(projected, qkv_hidden_sizes, mask_index, attention_bias, past, past_length)
    return tuple(output.astype(x.dtype, copy=False) for output in outputs)


@microsoft_kernel("QAttention", declines=lacking("do_rotary"))
def quantized_attention(
    x: Array,
    weights: Array,
    bias: Array,
    x_scale: Array,
    weight_scale: Array,
    mask_index: Array | None = None,
    x_zero: Array | None = None,
    weight_zero: Array | None = None,
    past: Array | None = None,
    *,
    num_heads: int,
    scale: float = 0.0,
    unidirectional: int = 0,
    mask_filter_value: float = MASKED_SCORE,
    past_present_share_buffer: int = 0,  # has no meaning without an input for the length of the past
    do_rotary: int = 0,
) -> tuple[Array, ...]:
    projected = matmul_integer_to_float(x, weights, x_scale, weight_scale, x_zero, weight_zero, bias)
    settings = Settings(num_heads, scale, unidirectional, mask_filter_value)
    outputs = settings.attend_to_self(projected, (), mask_index, None, past, None)
    return tuple(output.astype(bias.dtype, copy=False) for output in outputs)


@microsoft_kernel("MultiHeadAttention")
def multi_head_attention(
    query: Array,
    key: Array | None = None,
    value: Array | None = None,
    bias: Array | None = None,
    key_padding_mask: Array | None = None,
    attention_bias: Array | None = None,
    past_key: Array | None = None,
    past_value: Array | None = None,
    past_sequence_length: Array | None = None,
    cache_indirection: Array | None = None,
    *,
    num_heads: int,
    scale: float = 0.0,
    unidirectional: int = 0,
    mask_filter_value: float = MASKED_SCORE,
) -> tuple[Array, ...]:
    qkv = [part for x in (query, key, value) if x is not None for part in _unstacked(x)]
    if len(qkv) != 3:
        raise invalid("query, key and value must be given once each, apart or packed")
    if bias is not None:
        widths = [x.shape[-1] * (num_heads if x.ndim == 4 else 1) for x in qkv]
        require_shape("the bias", bias, [sum(widths)])
        # Keys and values that come split into heads are from a cache, and have their bias already.
        parts = np.split(bias, np.cumsum(widths[:2]))
        qkv = [x if x.ndim == 4 else with_bias(x, part) for x, part in zip(qkv, parts, strict=True)]
    settings = Settings(num_heads, scale, unidirectional, mask_filter_value, cache_indirection)
    outputs = settings.attend(qkv, key_padding_mask, attention_bias, (past_key, past_value), past_sequence_length)
    return tuple(output.astype(query.dtype, copy=False) for output in outputs)


@microsoft_kernel("DecoderMaskedMultiHeadAttention")
def one_token_attention(
    query: Array,
    key: Array | None = None,
    value: Array | None = None,
    mask: Array | None = None,
    attention_bias: Array | None = None,
    past_key: Array | None = None,
    past_value: Array | None = None,
    past_sequence_length: Array | None = None,
    beam_width: Array | None = None,  # the shape of cache_indirection tells it too
    cache_indirection: Array | None = None,
    bias: Array | None = None,
    *,
    num_heads: int,
    scale: float = 0.0,
    mask_filter_value: float = MASKED_SCORE,
    past_present_share_buffer: int = 0,  # these two repeat what the inputs and outputs show
    output_qk: int = 0,
) -> tuple[Array, ...]:
    if key is None and value is None:
        query, key, value = np.split(query, 3, axis=-1)
    inputs = (
        query,
        key,
        value,
        bias,
        mask,
        attention_bias,
        past_key,
        past_value,
        past_sequence_length,
        cache_indirection,
    )
    return multi_head_attention(*inputs, num_heads=num_heads, scale=scale, mask_filter_value=mask_filter_value)


def _unstacked(x: Array) -> list[Array]:
    """The tensors [batch, tokens, heads * size] of a packed [batch, tokens, heads, 2 or 3, size]."""
    return [heads.merge_heads(part) for part in x.transpose(3, 0, 2, 1, 4)] if x.ndim == 5 else [x]
