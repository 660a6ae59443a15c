"""The attention and rotary embedding that ONNX Runtime's model builder writes."""

import attrs
import numpy as np

from clika_core._ir import dims
from clika_core._ir.assumptions import Undecided
from clika_core._ir.dims import Dim, Shape
from clika_core._ir.loops.builder import Builder
from clika_core._ir.loops.tensor import Tensor, clamp, maximum, where
from clika_core._ir.nodes import Node
from clika_core._plugins.operators import Operator
from clika_core.ops import _heads as heads
from clika_core.ops._attention import lower_rotary_embedding
from clika_core.ops._context import Context, Fact, Inferred, only_absent, only_floats, only_integers, result
from clika_core.ops._indexing import rows_at
from clika_core.ops._microsoft import DOMAIN
from clika_core.ops._normalization import lower_rms_normalization


def infer_rotary_embedding_at(
    c: Context,
    x: Fact,
    positions: Fact,
    cos: Fact,
    sin: Fact,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1.0,
) -> Inferred:
    only_floats(x, cos, sin)
    only_integers(positions)
    available = heads.rotated_pairs(c, cos, sin, 2)
    if x.rank == 3:
        num_heads = num_heads or c.fix(x.shape[2]) // (2 * available)
    batch, count, tokens, depth = heads.split_shape(c, x.shape, num_heads if x.rank == 3 else 0)
    pairs = rotary_embedding_dim // 2 if rotary_embedding_dim else available
    fits = 0 < pairs <= available and (rotary_embedding_dim or depth) == 2 * pairs and dims.at_most(2 * pairs, depth)
    if not fits:
        raise Undecided
    c.broadcast_to(positions, (batch, tokens) if positions.rank >= 2 else (1,))
    return result(x.dtype, x.shape, count=count, pairs=pairs, interleaved=bool(interleaved))


def lower_rotary_embedding_at(
    b: Builder, x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, *, count: int, pairs: int, interleaved: bool
) -> Tensor:
    if positions.rank < 2:  # that of the first token
        positions = positions.cast(np.int64) + b.positions(x.shape[-2:-1], 0)
    cos, sin = cos.cut(1, 0, pairs), sin.cut(1, 0, pairs)
    return lower_rotary_embedding(b, x, cos, sin, positions, count=count, interleaved=interleaved)


def _projection_shapes(
    c: Context, query: Fact, key: Fact | None, value: Fact | None, q_heads: int, kv_heads: int
) -> list[Shape]:
    if min(q_heads, kv_heads) < 1 or query.rank != 3 or (key is None) != (value is None):
        raise Undecided
    if key is not None and value is not None:
        return [heads.split_shape(c, x.shape, n) for x, n in ((query, q_heads), (key, kv_heads), (value, kv_heads))]
    batch, _, tokens, depth = heads.split_shape(c, query.shape, q_heads + 2 * kv_heads)
    return [(batch, count, tokens, depth) for count in (q_heads, kv_heads, kv_heads)]


def _check_rotation(
    c: Context, q: Shape, total: dims.Dim, cos: Fact | None, sin: Fact | None, positions: Fact | None
) -> bool:
    """Returns whether the positions are those of a prompt, of which only the first counts."""
    if cos is None or sin is None or not dims.at_most(2 * heads.rotated_pairs(c, cos, sin, 2), q[3]):
        raise Undecided
    only_floats(cos, sin)
    if positions is None or c.sound:
        return False
    if positions.rank != 2 or not all(c.try_at_most(1, size) for size in positions.shape):
        raise Undecided
    if c.equal(q[2], total, usually=False):
        return True
    c.broadcast_to(positions, (q[0], q[2]))
    return False


def _infer_windowed_cache(
    c: Context, q: Shape, k: Shape, v: Shape, past_key: Fact | None, past_value: Fact | None
) -> Inferred:
    """Such a cache keeps its size. The optimizer must not rely on that, because a state may let the cache grow."""
    if c.sound or past_key is None:
        raise Undecided
    capacity = heads.past_tokens(c, k, v, past_key, past_value)
    y, _scores = heads.attended_shapes(c, q, k, v, capacity)
    shapes = heads.merged_shape(y), heads.with_tokens(k, capacity), heads.with_tokens(v, capacity)
    return Inferred([(past_key.dtype, shape) for shape in shapes], {"sliding_window_cache": True})


def _unless_growing(node: Node) -> str | None:
    return "no generated kernel for a windowed cache" if node.attributes.get("sliding_window_cache") else None


def infer_group_query_attention(
    c: Context,
    query: Fact,
    key: Fact | None,
    value: Fact | None,
    past_key: Fact | None,
    past_value: Fact | None,
    last: Fact,
    total_length: Fact,
    cos: Fact | None = None,
    sin: Fact | None = None,
    positions: Fact | None = None,
    bias: Fact | None = None,
    sink: Fact | None = None,
    k_scale: Fact | None = None,
    v_scale: Fact | None = None,
    q_norm: Fact | None = None,
    k_norm: Fact | None = None,
    *rare: Fact | None,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = -1,
    qk_output: int = 0,
    causal: int = 1,
    qk_norm_epsilon: float = 1e-6,
    q_norm_epsilon: float | None = None,
    k_norm_epsilon: float | None = None,
    sliding_window_cache: int = 0,
) -> Inferred:
    only_absent(k_scale, v_scale, *rare)
    only_floats(query, key, value, past_key, past_value, bias, sink, q_norm, k_norm)
    only_integers(last, positions)
    if not causal or qk_output or not (local_window_size == -1 or local_window_size > 0):
        raise Undecided
    q, k, v = _projection_shapes(c, query, key, value, num_heads, kv_num_heads)
    if sliding_window_cache:
        return _infer_windowed_cache(c, q, k, v, past_key, past_value)
    c.require_shape(sink, [num_heads])
    c.broadcast_to(q_norm, q[3:])
    c.broadcast_to(k_norm, k[3:])
    total, past = c.scalar(total_length), heads.past_tokens(c, k, v, past_key, past_value)
    y, scores = heads.attended_shapes(c, q, k, v, total)
    usual = c.try_equal(k[2], q[2]) and c.try_at_most(1, q[2]) and c.try_at_most(q[2], total)
    if not (c.sound or (usual and c.try_equal(dims.product(last.shape), q[0]))):
        raise Undecided
    if bias is not None:
        if bias.rank != 4 or not c.try_at_most(total, bias.shape[3]):
            raise Undecided
        c.broadcast_to(attrs.evolve(bias, shape=bias.shape[:3]), scores[:3])
    # A past with room for all the tokens keeps its size.
    room = dims.maximum(total, past) if c.sound else total if c.at_most(past, total) else past
    resolved = {
        "counts": (num_heads, kv_num_heads),
        "total": total,
        "room": room,
        "scale": scale or None,
        "softcap": softcap,
        "is_smooth": smooth_softmax == 1,
        "epsilons": (q_norm_epsilon or qk_norm_epsilon, k_norm_epsilon or qk_norm_epsilon),
        "window": (max(-1, local_window_size - 1), 0),
        "interleaved": bool(rotary_interleaved) if do_rotary else None,
        "is_prompt": bool(do_rotary) and _check_rotation(c, q, total, cos, sin, positions),
    }
    shapes = heads.merged_shape(y), heads.with_tokens(k, room), heads.with_tokens(v, room)
    return Inferred([(query.dtype, shape) for shape in shapes], resolved)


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


def lower_group_query_attention(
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
    sink: Tensor | None = None,
    k_scale: None = None,
    v_scale: None = None,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    *_: None,
    counts: tuple[int, int],
    total: Dim,
    room: Dim,
    scale: float | None,
    softcap: float,
    is_smooth: bool,
    epsilons: tuple[float, float],
    window: tuple[int, int],
    interleaved: bool | None,
    is_prompt: bool,
) -> tuple[Tensor, ...]:
    """`last` is the position of each entry's last token. `interleaved` is None if nothing is rotated."""
    q, k, v = _projections(b, query, key, value, *counts)
    q, k = (
        x if weight is None else b.store(lower_rms_normalization(b, b.store(x), weight, axes=[3], epsilon=epsilon))
        for x, weight, epsilon in zip((q, k), (q_norm, k_norm), epsilons, strict=True)
    )
    batch, _count, tokens, _depth = q.shape
    cached, in_place = 0 if past_key is None else past_key.shape[2], b.grows_in_place(past_key)
    if in_place:  # A padded entry would overwrite some of its past, so it is refused, and left to a plain run.
        last = b.store(
            b.checked(last.reshape((batch, 1)).cast(np.int64) - (total - 1), 1, from_end=False) + (total - 1)
        )
        first = b.number(cached).broadcast((1, 1))
    else:
        last = b.store(b.checked(last.reshape((batch, 1)), total, from_end=False))
        first = b.store(b.checked(maximum(last + (1 - tokens), 0), cached + 1, from_end=False))
    if interleaved is not None:
        assert cos is not None and sin is not None
        if positions is None or is_prompt:
            start = first if positions is None else positions.cut(0, 0, 1).cut(1, 0, 1).cast(np.int64)
            positions = start + b.positions([tokens], 0)
        cos, sin = rows_at(cos, positions), rows_at(sin, positions)
        q, k = (heads.rotated(x, cos, sin, interleaved=interleaved) for x in (q, k))
    first, last = first.along(0, 4), last.along(0, 4)
    if in_place:
        k, v = heads.after_past(past_key, k, output=1), heads.after_past(past_value, v, output=2)
    else:
        k, v = _present(b, past_key, k, first, room, output=1), _present(b, past_value, v, first, room, output=2)
    attended = heads.attend(
        q,
        k.cut(2, 0, total),
        v.cut(2, 0, total),
        scale=scale,
        softcap=softcap,
        bias=bias and bias.cut(3, 0, total),
        visible=heads.window(first, tokens, total, *window) & (b.positions([total], 0) <= last),
        sees_a_key=in_place or window[0] < 0,
        sink=b.store(sink) if sink else b.number(0, q.dtype) if is_smooth else None,
    )
    return heads.merged(attended.y), k, v


OPERATORS = [
    Operator(
        "RotaryEmbedding",
        domain=DOMAIN,
        shape=infer_rotary_embedding_at,
        lower=lower_rotary_embedding_at,
        fuses_as="kernel",
    ),
    Operator(
        "GroupQueryAttention",
        domain=DOMAIN,
        shape=infer_group_query_attention,
        lower=lower_group_query_attention,
        declines=_unless_growing,
        fuses_as="kernel",
    ),
]
