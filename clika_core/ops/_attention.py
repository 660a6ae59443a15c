"""ONNX's attention, rotary embedding and cache update."""

import attrs
import numpy as np

from clika_core._element_types import element_type
from clika_core._ir import dims
from clika_core._ir.assumptions import Undecided
from clika_core._ir.dims import Dim, Shape
from clika_core._ir.loops.builder import Builder
from clika_core._ir.loops.tensor import Tensor, apply, clamp, where
from clika_core._plugins.operators import Operator
from clika_core.ops import _heads as heads
from clika_core.ops._context import (
    Context,
    Fact,
    Inferred,
    axis_of,
    check,
    common_type,
    only_floats,
    only_integers,
    result,
)
from clika_core.ops._indexing import rows_at
from clika_core.ops._padding import padded


def _is_short(c: Context, mask: Fact, scores: Shape) -> bool:
    """Whether the mask ends before the keys do."""
    c.broadcast_to(attrs.evolve(mask, shape=mask.shape[:-1]), scores[:-1])
    if c.sound or mask.rank == 0 or c.try_equal(mask.shape[-1], scores[-1]):
        return False
    if not (c.try_at_most(1, mask.shape[-1]) and c.try_at_most(mask.shape[-1], scores[-1])):
        raise Undecided
    return True


def infer_attention(
    c: Context,
    query: Fact,
    key: Fact,
    value: Fact,
    mask: Fact | None = None,
    past_key: Fact | None = None,
    past_value: Fact | None = None,
    lengths: Fact | None = None,
    *,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    is_causal: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
    softmax_precision: int = 1,
    qk_matmul_output_mode: int = 0,
) -> Inferred:
    only_floats(query, key, value, past_key, past_value)
    only_integers(lengths)
    is_wider = element_type(softmax_precision or 1).itemsize > max(4, query.dtype.itemsize)
    if is_wider or qk_matmul_output_mode not in range(4) or min(left_window_size, right_window_size) < -1:
        raise Undecided
    q = heads.split_shape(c, query.shape, q_num_heads)
    k, v = (heads.split_shape(c, x.shape, kv_num_heads) for x in (key, value))
    keys = heads.past_tokens(c, k, v, past_key, past_value) + k[2]
    y, scores = heads.attended_shapes(c, q, k, v, keys)
    check(lengths is None or past_key is None, "nonpad_kv_seqlen cannot be used with past keys")
    c.require_shape(lengths, q[:1])
    shapes = (
        heads.merged_shape(y) if query.rank == 3 else y,
        heads.with_tokens(k, keys),
        heads.with_tokens(v, keys),
        scores,
    )
    resolved = {
        "counts": (q[1], k[1]),
        "scale": scale,
        "softcap": softcap,
        "window": (left_window_size, 0 if is_causal else right_window_size),
        "mask_is_short": mask is not None and _is_short(c, mask, scores),
        "stage": qk_matmul_output_mode,
    }
    return Inferred([(query.dtype, shape) for shape in shapes], resolved)


def _as_bias(b: Builder, mask: Tensor, dtype: np.dtype, padded_to: Dim | None) -> Tensor:
    hidden = b.number(-np.inf, dtype)
    bias = where(mask, 0, hidden) if mask.dtype == bool else mask.cast(dtype)
    return bias if padded_to is None else padded(b, bias, [0] * bias.rank, (*bias.shape[:-1], padded_to), hidden)


def lower_attention(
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


def infer_rotary_embedding(
    c: Context,
    x: Fact,
    cos: Fact,
    sin: Fact,
    positions: Fact | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Inferred:
    only_floats(x, cos, sin)
    only_integers(positions)
    batch, count, tokens, depth = heads.split_shape(c, x.shape, num_heads if x.rank == 3 else 0)
    pairs = heads.rotated_pairs(c, cos, sin, 3 if positions is None else 2)
    if (rotary_embedding_dim or depth) != 2 * pairs or not dims.at_most(2 * pairs, depth):
        raise Undecided
    c.broadcast_to(positions or attrs.evolve(cos, shape=cos.shape[:-1]), (batch, tokens))
    return result(x.dtype, x.shape, count=count, interleaved=bool(interleaved))


def lower_rotary_embedding(
    b: Builder, x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None = None, *, count: int, interleaved: bool
) -> Tensor:
    if positions is not None:
        cos, sin = rows_at(cos, positions), rows_at(sin, positions)
    turned = heads.rotated(heads.split(x, count), cos, sin, interleaved=interleaved)
    return heads.merged(turned) if x.rank == 3 else turned


def infer_tensor_scatter(
    c: Context, cache: Fact, update: Fact, starts: Fact | None = None, *, axis: int = -2, mode: str = "linear"
) -> Inferred:
    if c.sound:
        return result(cache.dtype, cache.shape)
    only_integers(starts)
    axis = axis_of(axis, cache.rank)
    if axis == 0 or mode not in ("linear", "circular") or update.rank != cache.rank:
        raise Undecided
    tokens = update.shape[axis]
    if not (c.try_at_most(1, tokens) and c.try_at_most(tokens, cache.shape[axis])):
        raise Undecided
    c.require_shape(update, (*cache.shape[:axis], tokens, *cache.shape[axis + 1 :]))
    c.require_shape(starts, cache.shape[:1])
    return result(common_type(cache, update), cache.shape, axis=axis, circular=mode == "circular")


def lower_tensor_scatter(
    b: Builder, cache: Tensor, update: Tensor, starts: Tensor | None = None, *, axis: int, circular: bool
) -> Tensor:
    room, tokens = cache.shape[axis], update.shape[axis]
    first = b.number(0) if starts is None else starts.cast(np.int64).along(0, cache.rank)
    if circular:
        first = apply("rem", apply("rem", first, room) + room, room)
    else:
        first = b.checked(first, room - tokens + 1, from_end=False)
    token = b.positions(cache.shape, axis) - b.store(first)
    token = where(token < 0, token + room, token)
    return where(token < tokens, b.take(update, {axis: clamp(token, 0, tokens - 1)}, cache.shape), cache)


OPERATORS = [
    Operator("Attention", shape=infer_attention, lower=lower_attention, fuses_as="kernel"),
    Operator("RotaryEmbedding", shape=infer_rotary_embedding, lower=lower_rotary_embedding, fuses_as="kernel"),
    Operator("TensorScatter", shape=infer_tensor_scatter, lower=lower_tensor_scatter, fuses_as="kernel"),
]
