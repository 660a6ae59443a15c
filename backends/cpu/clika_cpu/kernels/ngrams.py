"""TfIdfVectorizer: counts of n-grams."""

from collections.abc import Callable

import numpy as np

from clika_core.backend import Array, invalid
from clika_cpu.kernels.arguments import require_choice
from clika_cpu.kernels.lookup import ABSENT, key_finder
from clika_cpu.kernels.registry import kernel


@kernel("TfIdfVectorizer", factory=True)
def tf_idf_vectorizer(
    *,
    mode: str,
    min_gram_length: int,
    max_gram_length: int,
    max_skip_count: int,
    ngram_counts: tuple[int, ...],
    ngram_indexes: tuple[int, ...],
    pool_strings: tuple[str, ...] = (),
    pool_int64s: tuple[int, ...] = (),
    weights: tuple[float, ...] = (),
) -> Callable[[Array], Array]:
    require_choice("mode", mode, ("TF", "IDF", "TFIDF"))
    if not 1 <= min_gram_length <= max_gram_length or max_skip_count < 0:
        raise invalid(f"no n-grams have {min_gram_length} to {max_gram_length} tokens and skip {max_skip_count}")
    pool = np.array(pool_strings, object) if pool_strings else np.array(pool_int64s, np.int64)
    # A token is known by one of its positions in the pool, so that n-grams of either type are rows of integers.
    find_tokens = key_finder(pool)
    groups = _grams_by_length(find_tokens(pool), ngram_counts)
    firsts = np.cumsum([0, *map(len, groups)])
    columns = np.array(ngram_indexes, np.int64)
    if len(columns) != firsts[-1] or len(weights) not in (0, len(columns)) or columns.min() < 0:
        raise invalid(f"each of the pool's {firsts[-1]} n-grams needs one weight and one index that is not negative")
    scale = np.ones(columns.max() + 1, np.float32)
    if weights and mode != "TF":
        scale[columns] = weights
    finders = {
        length: (key_finder(_as_keys(grams)), columns[first:])
        for length, (grams, first) in enumerate(zip(groups, firsts, strict=False), start=1)
        if min_gram_length <= length <= max_gram_length and len(grams)
    }

    def vectorize(x: Array) -> Array:
        if x.ndim not in (1, 2):
            raise invalid(f"the input must have the shape [C] or [N, C], found {list(x.shape)}")
        tokens = find_tokens(np.atleast_2d(x))
        counts = np.zeros((len(tokens), len(scale)), np.float32)
        for length, (find_grams, gram_columns) in finders.items():
            for grams in _windows(tokens, length, max_skip_count):
                found = find_grams(_as_keys(grams))
                np.add.at(counts, (np.nonzero(found != ABSENT)[0], gram_columns[found[found != ABSENT]]), 1)
        return ((counts > 0 if mode == "IDF" else counts) * scale).reshape(*x.shape[:-1], len(scale))

    return vectorize


def _grams_by_length(pool: Array, starts: tuple[int, ...]) -> list[Array]:
    sizes = np.diff([*starts, len(pool)])
    if not starts or starts[0] < 0 or (sizes < 0).any() or (sizes % np.arange(1, len(starts) + 1)).any():
        raise invalid(f"ngram_counts {list(starts)} does not cut a pool of {len(pool)} into whole n-grams")
    return [part.reshape(-1, length) for length, part in enumerate(np.split(pool, starts)[1:], start=1)]


def _windows(tokens: Array, length: int, max_skip: int) -> list[Array]:
    """For each distance between tokens, the n-grams [rows, starts, length] that fit."""
    widest = min(max_skip + 1, (tokens.shape[1] - 1) // (length - 1)) if length > 1 else min(1, tokens.shape[1])
    return [
        np.lib.stride_tricks.sliding_window_view(tokens, (length - 1) * stride + 1, axis=1)[..., ::stride]
        for stride in range(1, widest + 1)
    ]


def _as_keys(grams: Array) -> Array:
    """Each n-gram as one opaque element, which numpy can sort and search for."""
    return np.ascontiguousarray(grams).view(f"V{grams.shape[-1] * grams.itemsize}")[..., 0]
