"""The steps that attention operators share, on tensors laid out as [batch, heads, tokens, size]."""

import numpy as np

from clika_core.backend import Array, invalid
from clika_cpu.kernels.arguments import require_broadcast
from clika_cpu.kernels.numerics import widened
from clika_cpu.kernels.refusals import require_within


def split_heads(x: Array, heads: int) -> Array:
    """From [batch, tokens, heads * size]. A tensor that has its heads apart already is only checked."""
    if x.ndim == 4 and heads in (0, x.shape[1]):
        return x
    if x.ndim != 3 or heads < 1 or x.shape[2] % heads:
        raise invalid(f"a tensor of shape {list(x.shape)} cannot be split into {heads} heads")
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).swapaxes(1, 2)


def merge_heads(x: Array) -> Array:
    """To [batch, tokens, heads * size]."""
    batch, heads, tokens, size = x.shape
    return x.swapaxes(1, 2).reshape(batch, tokens, heads * size)


def grouped_product(x: Array, shared: Array) -> Array:
    """`x @ shared`, where each head of `shared` serves a run of neighbouring heads of `x`."""
    batch, heads, tokens, size = x.shape
    if shared.shape[0] != batch or not shared.shape[1] or heads % shared.shape[1] or shared.shape[2] != size:
        raise invalid(f"the batch, heads or sizes of {list(x.shape)} and {list(shared.shape)} do not go together")
    stacked = widened(x).reshape(batch, shared.shape[1], heads // shared.shape[1] * tokens, size)
    return (stacked @ widened(shared)).reshape(batch, heads, tokens, shared.shape[3])


def attention_scores(q: Array, k: Array, scale: float | None) -> Array:
    """Scaled products [batch, heads, queries, keys], at float32 or wider."""
    return grouped_product(widened(q) * (max(1, q.shape[3]) ** -0.5 if scale is None else scale), k.swapaxes(2, 3))


def soft_capped(scores: Array, cap: float) -> Array:
    return cap * np.tanh(scores / cap) if cap > 0 else scores


def biased(scores: Array, bias: Array | None) -> Array:
    if bias is None:
        return scores
    require_broadcast("the mask or bias", bias, scores.shape)
    return scores + bias.astype(scores.dtype, copy=False)


def windowed(scores: Array, first_query: Array | int, *, left: int = -1, right: int = -1) -> Array:
    """Hides keys more than `left` before or `right` after a query; -1 is no limit.

    `first_query` is the first query's position among the keys, for the whole batch or for each entry.
    """
    if left < 0 and right < 0:
        return scores
    queries, keys = scores.shape[2:]
    ahead = np.arange(keys) - np.arange(queries)[:, None] - np.reshape(first_query, (-1, 1, 1, 1))
    return np.where((left >= 0) & (ahead < -left) | (right >= 0) & (ahead > right), -np.inf, scores)


def without_padding(scores: Array, v: Array, lengths: Array) -> tuple[Array, Array]:
    """Hides what a cache holds past each entry's length. That may be anything, and even 0 * NaN is NaN."""
    filled = np.arange(v.shape[2]) < lengths[:, None, None, None]
    if filled.all():
        return scores, v
    return np.where(filled, scores, -np.inf), np.where(filled.swapaxes(2, 3), v, v.dtype.type(0))


def attention_weights(scores: Array, sink: Array | float = -np.inf) -> Array:
    """A softmax that gives zeros to a row whose keys are all hidden. `sink` is the score of a key without a value."""
    peak = np.maximum(scores.max(axis=-1, keepdims=True, initial=-np.inf), sink)
    peak[peak == -np.inf] = 0
    powers = np.exp(scores - peak)
    total = powers.sum(axis=-1, keepdims=True) + np.exp(sink - peak)
    powers /= np.where(total == 0, 1, total)
    return powers


def write_tokens(cache: Array, update: Array, positions: Array, axis: int = 2) -> Array:
    """A copy of `cache` with `update` at `positions` [batch, tokens] along `axis`."""
    require_within("positions in the cache", positions, cache.shape[axis] - 1)
    expected = (*cache.shape[:axis], positions.shape[1], *cache.shape[axis + 1 :])
    if update.shape != expected or len(positions) != len(cache):
        raise invalid(f"the update must have the shape {list(expected)} and a position for each entry of the batch")
    written = cache.copy()
    np.moveaxis(written, axis, 1)[np.arange(len(cache))[:, None], positions] = np.moveaxis(update, axis, 1)
    return written


def rotate(x: Array, cos: Array, sin: Array, positions: Array | None, *, interleaved: int) -> Array:
    """Turns pairs of each head's leading elements, one pair for each column of `cos` and `sin`.

    Their rows are picked by `positions` [batch, tokens]; without those they are [batch, tokens, pairs] already.
    """
    if cos.shape != sin.shape or cos.ndim != (3 if positions is None else 2) or 2 * cos.shape[-1] > x.shape[3]:
        raise invalid(f"cos {list(cos.shape)} and sin {list(sin.shape)} do not fit heads of size {x.shape[3]}")
    if positions is not None:
        require_within("positions in the cos and sin caches", positions, len(cos) - 1)
        cos, sin = cos[positions], sin[positions]
    pairs = cos.shape[-1]
    cos, sin = (np.broadcast_to(widened(table), (len(x), x.shape[2], pairs))[:, None] for table in (cos, sin))
    first, second = np.s_[0 : 2 * pairs : 2, 1 : 2 * pairs : 2] if interleaved else np.s_[:pairs, pairs : 2 * pairs]
    a, b = widened(x[..., first]), widened(x[..., second])
    turned = x.copy()
    turned[..., first], turned[..., second] = a * cos - b * sin, a * sin + b * cos
    return turned


def after_past(k: Array, v: Array, past_key: Array | None, past_value: Array | None) -> tuple[Array, Array, int]:
    """All keys and values, and how many of them are from the past."""
    if past_key is None and past_value is None:
        return k, v, 0
    if past_key is None or past_value is None:
        raise invalid("past keys and past values must be given together")
    return np.concatenate([past_key, k], axis=2), np.concatenate([past_value, v], axis=2), past_key.shape[2]
