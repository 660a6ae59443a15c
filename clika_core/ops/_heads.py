"""The shapes that attention operators share. Tensors with their heads apart are [batch, heads, tokens, depth]."""

from clika_core._ir.assumptions import Undecided
from clika_core._ir.dims import Dim, Shape
from clika_core.ops._context import Context, Fact, check


def split(c: Context, shape: Shape, heads: int) -> Shape:
    """From [batch, tokens, heads * depth]. A shape that has its heads apart already is only checked."""
    problem = f"a tensor of shape [{c.show(*shape)}] cannot be split into {heads} heads"
    if len(shape) == 4:
        check(heads in (0, count := c.fix(shape[1])), problem)
        return shape[0], count, shape[2], c.fix(shape[3])
    check(len(shape) == 3 and heads > 0 and c.fix(shape[2]) % heads == 0, problem)
    return shape[0], heads, shape[1], c.fix(shape[2]) // heads


def merged(shape: Shape) -> Shape:
    return shape[0], shape[2], shape[1] * shape[3]


def past_tokens(c: Context, k: Shape, v: Shape, past_key: Fact | None, past_value: Fact | None) -> Dim:
    if past_key is None or past_value is None:
        check(past_key is past_value, "past keys and past values must be given together")
        return 0
    check(past_key.rank == 4, f"the past keys must have rank 4, found rank {past_key.rank}")
    tokens = past_key.shape[2]
    c.require_shape(past_key, with_tokens(k, tokens))
    c.require_shape(past_value, with_tokens(v, tokens))
    return tokens


def with_tokens(shape: Shape, tokens: Dim) -> Shape:
    return *shape[:2], tokens, shape[3]


def attended(c: Context, q: Shape, k: Shape, v: Shape, keys: Dim) -> tuple[Shape, Shape]:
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
