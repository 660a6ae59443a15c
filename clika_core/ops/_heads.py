"""The shapes and steps that attention operators share. Heads lie apart as [batch, heads, tokens, depth]."""

from typing import NamedTuple

import numpy as np

from clika_core._ir.assumptions import Undecided
from clika_core._ir.dims import Dim, Shape
from clika_core._ir.loops.products import product
from clika_core._ir.loops.tensor import Tensor, equal, exp, maximum, tanh, where
from clika_core.ops._context import Context, Fact, check
from clika_core.ops._softmax import lower_softmax


class Attended(NamedTuple):
    """The result, then the scores at each stage. A stage that nobody stores costs nothing."""

    y: Tensor
    products: Tensor
    capped: Tensor
    masked: Tensor
    weights: Tensor


def split(x: Tensor, count: int) -> Tensor:
    return x if x.rank == 4 else x.reshape((*x.shape[:2], count, x.shape[2] // count)).transpose((0, 2, 1, 3))


def merged(x: Tensor) -> Tensor:
    batch, count, tokens, depth = x.shape
    return x.transpose((0, 2, 1, 3)).reshape((batch, tokens, count * depth))


def after_past(past: Tensor | None, new: Tensor, output: int) -> Tensor:
    """The past and the new tokens together, in the place of the node's output at that position."""
    return new if past is None else new.builder.concatenate([past, new], new.rank - 2, output)


def window(first_query: Tensor, queries: Dim, keys: Dim, left: int, right: int) -> Tensor:
    """Which keys are at most `left` before and `right` after a query; -1 is no limit."""
    b = first_query.builder
    key, query = b.positions([keys], 0), b.positions((queries, 1), 0) + first_query
    limits = [*([key >= query - left] if left >= 0 else []), *([key <= query + right] if right >= 0 else [])]
    return limits[0] & limits[1] if len(limits) == 2 else limits[0] if limits else b.number(True, bool)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None,
    softcap: float = 0.0,
    bias: Tensor | None,
    visible: Tensor,
    sees_a_key: bool,
    sink: Tensor | None = None,
) -> Attended:
    """A query with all its keys hidden gives zeros. `sees_a_key` promises that `visible` leaves each query one.

    A `sink` has, for each head, the score of one more key, whose value is zero.
    """
    b = q.builder
    bias = bias and b.store(bias)
    blind = b.number(False, bool)
    if bias is not None or not sees_a_key:
        # Telling those queries by the mask, not by the NaN in their softmax, lets NaN in the data through.
        added = where(visible, bias or b.number(0, q.dtype), -np.inf)
        added = added.broadcast((*(1, 1, 1, 1, *added.shape)[-4:-1], k.shape[2]))
        blind = b.store(equal(added.reduce("max", [3]), -np.inf))
    k, v = (b.store(x).repeat((1, q.shape[1] // x.shape[1], 1, 1), each=True) for x in (k, v))
    if scale is None:
        assert isinstance(q.shape[3], int)
        scale = q.shape[3] ** -0.5
    products = product(q, k.transpose((0, 1, 3, 2))) * scale
    capped = tanh(products / softcap) * softcap if softcap > 0 else products
    masked = where(visible, capped if bias is None else capped + bias, -np.inf)
    weights = b.store(lower_softmax(b, masked, axes=[3]) if sink is None else _softmax_with_sink(masked, sink))
    return Attended(where(blind, 0, product(weights, v)), products, capped, masked, where(blind, 0, weights))


def _softmax_with_sink(x: Tensor, sink: Tensor) -> Tensor:
    x, sink = x.builder.for_reduction(x, [3]), sink.along(1, 4)
    peak = maximum(x.reduce("max", [3]), sink)
    powers = exp(x - peak)
    return powers / (powers.reduce("sum", [3]) + exp(sink - peak))


def rotated(x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool) -> Tensor:
    """Turns pairs of each head's leading elements. `cos` and `sin` broadcast to [batch, tokens, pairs]."""
    b, pairs, x = x.builder, cos.shape[-1], x.builder.store(x)
    partner = 4 if interleaved else 3
    paired = x.cut(3, 0, 2 * pairs).reshape((*x.shape[:3], *((pairs, 2) if interleaved else (2, pairs))))
    batch, tokens = (1, 1, *cos.shape)[-3:-1]
    spread = (batch, 1, tokens, *((pairs, 1) if interleaved else (1, pairs)))
    cos, sin = (b.store(table).cast(x.dtype).reshape(spread) for table in (cos, sin))
    signed = where(equal(b.positions(paired.shape, partner), 0), -sin, sin)
    turned = (paired * cos + paired.cut(partner, 1, 2, -1) * signed).reshape((*x.shape[:3], 2 * pairs))
    rest = x.shape[3] - 2 * pairs
    return turned if rest == 0 else b.concatenate([turned, x.cut(3, 2 * pairs, rest)], 3)


def split_shape(c: Context, shape: Shape, heads: int) -> Shape:
    """From [batch, tokens, heads * depth]. A shape that has its heads apart already is only checked."""
    problem = f"a tensor of shape [{c.show(*shape)}] cannot be split into {heads} heads"
    if len(shape) == 4:
        check(heads in (0, count := c.fix(shape[1])), problem)
        return shape[0], count, shape[2], c.fix(shape[3])
    check(len(shape) == 3 and heads > 0 and c.fix(shape[2]) % heads == 0, problem)
    return shape[0], heads, shape[1], c.fix(shape[2]) // heads


def merged_shape(shape: Shape) -> Shape:
    return shape[0], shape[2], shape[1] * shape[3]


def with_tokens(shape: Shape, tokens: Dim) -> Shape:
    return *shape[:2], tokens, shape[3]


def past_tokens(c: Context, k: Shape, v: Shape, past_key: Fact | None, past_value: Fact | None) -> Dim:
    if past_key is None or past_value is None:
        check(past_key is past_value, "past keys and past values must be given together")
        return 0
    check(past_key.rank == 4, f"the past keys must have rank 4, found rank {past_key.rank}")
    tokens = past_key.shape[2]
    c.require_shape(past_key, with_tokens(k, tokens))
    c.require_shape(past_value, with_tokens(v, tokens))
    return tokens


def attended_shapes(c: Context, q: Shape, k: Shape, v: Shape, keys: Dim) -> tuple[Shape, Shape]:
    """The shapes of the result and of the scores, with `keys` keys in all."""
    for axis, what in enumerate(("batch sizes", "heads", "tokens")):
        c.require_equal(k[axis], v[axis], f"the {what} of the keys and the values")
    c.require_equal(q[0], k[0], "the batch sizes of the queries and the keys")
    c.require_equal(q[3], k[3], "the head sizes of the queries and the keys")
    if 0 in (q[1], k[1], q[3]) or not (c.sound or c.try_at_most(1, keys)):
        raise Undecided
    check(q[1] % k[1] == 0, f"{q[1]} query heads cannot share {k[1]} key heads")
    return (*q[:3], v[3]), (*q[:3], keys)


def rotated_pairs(c: Context, cos: Fact, sin: Fact, rank: int) -> int:
    """How many pairs of a head's elements the tables have angles for."""
    check(cos.rank == rank, f"the cos cache must have rank {rank}, found rank {cos.rank}")
    c.require_shape(sin, cos.shape)
    if (pairs := c.fix(cos.shape[-1])) == 0 or not (c.sound or c.try_at_most(1, cos.shape[0])):
        raise Undecided
    return pairs
