"""ONNX's attention and rotary embedding, and ONNX Runtime's forms of them for decoders."""

import attrs

from clika_core._ir import dims
from clika_core._ir.assumptions import Undecided
from clika_core._ir.dims import Shape
from clika_core.ops import _heads as heads
from clika_core.ops._context import (
    Context,
    Fact,
    Inferred,
    check,
    element_type,
    only_absent,
    only_floats,
    only_integers,
    result,
    rule,
)


@rule("Attention")
def attention(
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
    q = heads.split(c, query.shape, q_num_heads)
    k, v = (heads.split(c, x.shape, kv_num_heads) for x in (key, value))
    keys = heads.past_tokens(c, k, v, past_key, past_value) + k[2]
    y, scores = heads.attended(c, q, k, v, keys)
    check(lengths is None or past_key is None, "nonpad_kv_seqlen cannot be used with past keys")
    c.require_shape(lengths, q[:1])
    shapes = heads.merged(y) if query.rank == 3 else y, heads.with_tokens(k, keys), heads.with_tokens(v, keys), scores
    resolved = {
        "counts": (q[1], k[1]),
        "scale": scale,
        "softcap": softcap,
        "window": (left_window_size, 0 if is_causal else right_window_size),
        "mask_is_short": mask is not None and _is_short(c, mask, scores),
        "stage": qk_matmul_output_mode,
    }
    return Inferred([(query.dtype, shape) for shape in shapes], resolved)


def _is_short(c: Context, mask: Fact, scores: Shape) -> bool:
    """Whether the mask ends before the keys do."""
    c.broadcast_to(attrs.evolve(mask, shape=mask.shape[:-1]), scores[:-1])
    if c.sound or mask.rank == 0 or c.try_equal(mask.shape[-1], scores[-1]):
        return False
    if not (c.try_at_most(1, mask.shape[-1]) and c.try_at_most(mask.shape[-1], scores[-1])):
        raise Undecided
    return True


@rule("RotaryEmbedding")
def rotary_embedding(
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
    batch, count, tokens, depth = heads.split(c, x.shape, num_heads if x.rank == 3 else 0)
    pairs = heads.rotated_pairs(c, cos, sin, 3 if positions is None else 2)
    if (rotary_embedding_dim or depth) != 2 * pairs or not dims.at_most(2 * pairs, depth):
        raise Undecided
    c.broadcast_to(positions or attrs.evolve(cos, shape=cos.shape[:-1]), (batch, tokens))
    return result(x.dtype, x.shape, count=count, interleaved=bool(interleaved))


@rule("RotaryEmbedding", domain="com.microsoft")
def rotary_embedding_at(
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
    batch, count, tokens, depth = heads.split(c, x.shape, num_heads if x.rank == 3 else 0)
    pairs = rotary_embedding_dim // 2 if rotary_embedding_dim else available
    fits = 0 < pairs <= available and (rotary_embedding_dim or depth) == 2 * pairs and dims.at_most(2 * pairs, depth)
    if not fits or is_packed_batching or scale not in (0, 1):
        raise Undecided
    c.broadcast_to(positions, (batch, tokens) if positions.rank >= 2 else (1,))
    return result(x.dtype, x.shape, count=count, pairs=pairs, interleaved=bool(interleaved))


@rule("GroupQueryAttention", domain="com.microsoft")
def group_query_attention(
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
) -> Inferred:
    only_absent(*rare)
    only_floats(query, key, value, past_key, past_value, bias)
    only_integers(last, positions)
    if smooth_softmax == 1 or qk_output or not (local_window_size == -1 or local_window_size > 0):
        raise Undecided
    q, k, v = _projections(c, query, key, value, num_heads, kv_num_heads)
    total, past = c.scalar(total_length), heads.past_tokens(c, k, v, past_key, past_value)
    y, scores = heads.attended(c, q, k, v, total)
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
        "window": (max(-1, local_window_size - 1), 0),
        "interleaved": bool(rotary_interleaved) if do_rotary else None,
        "is_prompt": bool(do_rotary) and _check_rotation(c, q, total, cos, sin, positions),
    }
    shapes = heads.merged(y), heads.with_tokens(k, room), heads.with_tokens(v, room)
    return Inferred([(query.dtype, shape) for shape in shapes], resolved)


def _projections(
    c: Context, query: Fact, key: Fact | None, value: Fact | None, q_heads: int, kv_heads: int
) -> list[Shape]:
    if min(q_heads, kv_heads) < 1 or query.rank != 3 or (key is None) != (value is None):
        raise Undecided
    if key is not None and value is not None:
        return [heads.split(c, x.shape, n) for x, n in ((query, q_heads), (key, kv_heads), (value, kv_heads))]
    batch, _, tokens, depth = heads.split(c, query.shape, q_heads + 2 * kv_heads)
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
