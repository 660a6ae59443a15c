"""ONNX's attention and rotary embedding, and ONNX Runtime's forms of them for decoders."""

import numpy as np

from clika_core._ir.dims import Dim
from clika_core._ir.loops.builder import Builder
from clika_core._ir.loops.tensor import Tensor, clamp, maximum, where
from clika_core.ops._lowerings import heads
from clika_core.ops._lowerings.indexing import rows_at
from clika_core.ops._lowerings.padding import padded
from clika_core.ops._lowerings.registry import lowering


@lowering("Attention", family="kernel")
def attention(
    b: Builder,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    lengths: Tensor | None = None,
    *,
    counts: tuple[int, int],
    scale: float | None,
    softcap: float,
    window: tuple[int, int],
    mask_is_short: bool,
    stage: int,
) -> tuple[Tensor, ...]:
    q = heads.split(query, counts[0])
    k = heads.after_past(past_key, heads.split(key, counts[1]), output=1)
    v = values = heads.after_past(past_value, heads.split(value, counts[1]), output=2)
    queries, keys = q.shape[2], k.shape[2]
    if lengths is None:
        visible = heads.window(b.number(0 if past_key is None else past_key.shape[2]), queries, keys, *window)
    else:
        lengths = b.store(b.checked(lengths, keys + 1, from_end=False)).along(0, 4)
        visible = heads.window(lengths - queries, queries, keys, *window) & (b.positions([keys], 0) < lengths)
        # A cache may hold anything past its length, and even 0 * NaN is NaN.
        values = where(b.positions(v.shape, 2) < lengths, v, 0)
    bias = mask and _as_bias(b, mask, q.dtype, keys if mask_is_short else None)
    sees_a_key = lengths is None and window[0] < 0
    y, *stages = heads.attend(
        q, k, values, scale=scale, softcap=softcap, bias=bias, visible=visible, sees_a_key=sees_a_key
    )
    return heads.merged(y) if query.rank == 3 else y, k, v, stages[stage]


def _as_bias(b: Builder, mask: Tensor, dtype: np.dtype, padded_to: Dim | None) -> Tensor:
    hidden = b.number(-np.inf, dtype)
    bias = where(mask, 0, hidden) if mask.dtype == bool else mask.cast(dtype)
    return bias if padded_to is None else padded(b, bias, [0] * bias.rank, (*bias.shape[:-1], padded_to), hidden)


@lowering("RotaryEmbedding", family="kernel")
def rotary_embedding(
    b: Builder, x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None = None, *, count: int, interleaved: bool
) -> Tensor:
    if positions is not None:
        cos, sin = rows_at(cos, positions), rows_at(sin, positions)
    turned = heads.rotated(heads.split(x, count), cos, sin, interleaved=interleaved)
    return heads.merged(turned) if x.rank == 3 else turned


@lowering("RotaryEmbedding", domain="com.microsoft", family="kernel")
def rotary_embedding_at(
    b: Builder, x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, *, count: int, pairs: int, interleaved: bool
) -> Tensor:
    if positions.rank < 2:  # that of the first token
        positions = positions.cast(np.int64) + b.positions(x.shape[-2:-1], 0)
    cos, sin = cos.cut(1, 0, pairs), sin.cut(1, 0, pairs)
    return rotary_embedding(b, x, cos, sin, positions, count=count, interleaved=interleaved)


@lowering("GroupQueryAttention", domain="com.microsoft", family="kernel")
def group_query_attention(
    b: Builder,
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    last: Tensor,
    total_length: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    positions: Tensor | None = None,
    bias: Tensor | None = None,
    *_: None,
    counts: tuple[int, int],
    total: Dim,
    room: Dim,
    scale: float | None,
    softcap: float,
    window: tuple[int, int],
    interleaved: bool | None,
    is_prompt: bool,
) -> tuple[Tensor, ...]:
    """`last` is the position of each entry's last token. `interleaved` is None if nothing is rotated."""
    q, k, v = _projections(b, query, key, value, *counts)
    batch, _count, tokens, _depth = q.shape
    last = b.store(b.checked(last.reshape((batch, 1)), total, from_end=False))
    cached = 0 if past_key is None else past_key.shape[2]
    first = b.store(b.checked(maximum(last + (1 - tokens), 0), cached + 1, from_end=False))
    if interleaved is not None:
        assert cos is not None and sin is not None
        if positions is None or is_prompt:
            start = first if positions is None else positions.cut(0, 0, 1).cut(1, 0, 1).cast(np.int64)
            positions = start + b.positions([tokens], 0)
        cos, sin = rows_at(cos, positions), rows_at(sin, positions)
        q, k = (heads.rotated(x, cos, sin, interleaved=interleaved) for x in (q, k))
    first, last = first.along(0, 4), last.along(0, 4)
    k, v = _present(b, past_key, k, first, room, output=1), _present(b, past_value, v, first, room, output=2)
    attended = heads.attend(
        q,
        k.cut(2, 0, total),
        v.cut(2, 0, total),
        scale=scale,
        softcap=softcap,
        bias=bias and bias.cut(3, 0, total),
        visible=heads.window(first, tokens, total, *window) & (b.positions([total], 0) <= last),
        sees_a_key=window[0] < 0,
    )
    return heads.merged(attended.y), k, v


def _projections(
    b: Builder, query: Tensor, key: Tensor | None, value: Tensor | None, q_heads: int, kv_heads: int
) -> tuple[Tensor, Tensor, Tensor]:
    if key is not None and value is not None:
        return heads.split(query, q_heads), heads.split(key, kv_heads), heads.split(value, kv_heads)
    packed = heads.split(b.store(query), q_heads + 2 * kv_heads)
    return packed.cut(1, 0, q_heads), packed.cut(1, q_heads, kv_heads), packed.cut(1, q_heads + kv_heads, kv_heads)


def _present(b: Builder, past: Tensor | None, new: Tensor, kept: Tensor, room: Dim, output: int) -> Tensor:
    """The first `kept` tokens of each entry's past, then the new ones, then zeros up to `room` tokens."""
    batch, count, tokens, depth = new.shape
    new = b.store(new)

    def written(start: Dim, length: Dim) -> Tensor:
        shape = (batch, count, length, depth)
        token = b.positions(shape, 2, start) - kept
        return where(token < tokens, b.take(new, {2: clamp(token, 0, tokens - 1)}, shape), 0)

    if past is None:
        return b.concatenate([written(0, room)], 2, output)
    cached = past.shape[2]
    overlap = where(b.positions(past.shape, 2) < kept, past, written(0, cached))
    return b.concatenate([overlap, written(cached, room - cached)], 2, output)
