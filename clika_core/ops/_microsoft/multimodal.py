"""The rotary embedding of models that give each token three positions: in time, in height and in width."""

import numpy as np

from clika_core._ir.assumptions import Undecided
from clika_core._ir.loops.builder import Builder
from clika_core._ir.loops.tensor import Tensor, equal, where
from clika_core._plugins.operators import Operator
from clika_core.ops import _heads as heads
from clika_core.ops._attention import lower_rotary_embedding
from clika_core.ops._context import Context, Fact, Inferred, only_floats, only_integers, result
from clika_core.ops._indexing import rows_at
from clika_core.ops._microsoft import DOMAIN


def infer_multimodal_rotary_embedding(
    c: Context,
    x: Fact,
    positions: Fact,
    cos: Fact,
    sin: Fact,
    *,
    mrope_section: tuple[int, ...],
    mrope_layout: int = 0,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1.0,
) -> Inferred:
    only_floats(x, cos, sin)
    only_integers(positions)
    available = heads.rotated_pairs(c, cos, sin, 2)
    pairs = rotary_embedding_dim // 2 or available
    sections_fit = len(mrope_section) == 3 and min(mrope_section) >= 0 and sum(mrope_section) == pairs
    if not sections_fit or pairs > available or mrope_layout not in (0, 1):
        raise Undecided
    if x.rank == 3:
        num_heads = num_heads or c.fix(x.shape[2]) // (2 * pairs)
    batch, count, tokens, depth = heads.split_shape(c, x.shape, num_heads if x.rank == 3 else 0)
    if c.fix(depth) < 2 * pairs:
        raise Undecided
    c.require_shape(positions, (3, batch, tokens))
    streams = _streams(mrope_section, in_turns=bool(mrope_layout))
    return result(x.dtype, x.shape, count=count, streams=streams, scale=scale, interleaved=bool(interleaved))


def _streams(sections: tuple[int, ...], *, in_turns: bool) -> tuple[int, ...]:
    """For each pair of a head, which of the three positions turns it."""
    if in_turns:
        return tuple(pair % 3 if pair // 3 < sections[pair % 3] else 0 for pair in range(sum(sections)))
    return tuple(stream for stream, size in enumerate(sections) for _ in range(size))


def lower_multimodal_rotary_embedding(
    b: Builder,
    x: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    count: int,
    streams: tuple[int, ...],
    scale: float,
    interleaved: bool,
) -> Tensor:
    stream = b.constant(np.array(streams, np.int32))

    def angles(table: Tensor) -> Tensor:
        # The rows of all three positions are stored, so that each is checked even if no pair uses it.
        rows = b.store(rows_at(table.cut(1, 0, len(streams)), positions))
        time, height, width = (rows.cut(0, axis, 1).reshape(rows.shape[1:]) for axis in range(3))
        return where(equal(stream, 0), time, where(equal(stream, 1), height, width)) * scale

    return lower_rotary_embedding(b, x, angles(cos), angles(sin), count=count, interleaved=interleaved)


OPERATORS = [
    Operator(
        "MRotaryEmbedding",
        domain=DOMAIN,
        shape=infer_multimodal_rotary_embedding,
        lower=lower_multimodal_rotary_embedding,
        fuses_as="kernel",
    )
]
