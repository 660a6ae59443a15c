"""Operators on sequences of token or character ids."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from clika_core.backend import Array, invalid
from clika_cpu.kernels.arguments import integer, require_shape
from clika_cpu.kernels.microsoft import microsoft_kernel
from clika_cpu.kernels.numerics import widened
from clika_cpu.kernels.refusals import require_within


def repeating_tokens(ids: Array, ngram_size: int) -> tuple[Array, Array]:
    """The rows and the tokens that, if they came next, would repeat an n-gram of their row."""
    if ids.shape[1] < ngram_size:
        return np.empty(0, np.intp), np.empty(0, np.intp)
    ngrams = sliding_window_view(ids, ngram_size, axis=1)
    rows, starts = np.nonzero((ngrams[..., :-1] == ngrams[:, -1:, 1:]).all(axis=2))
    return rows, ngrams[rows, starts, -1]


@microsoft_kernel("NGramRepeatBlock")
def ngram_repeat_block(ids: Array, scores: Array, *, ngram_size: int) -> Array:
    if ngram_size < 1 or ids.ndim != 2 or scores.ndim != 2 or len(ids) != len(scores):
        raise invalid(f"cannot block {ngram_size}-grams of ids {list(ids.shape)} in scores {list(scores.shape)}")
    rows, tokens = repeating_tokens(ids, ngram_size)
    require_within("input_ids", tokens, scores.shape[1] - 1)
    blocked = scores.copy()
    blocked[rows, tokens] = -np.inf
    return blocked


@microsoft_kernel("BifurcationDetector")
def bifurcation_detector(
    source: Array,
    tokens: Array,
    previous_match: Array,
    predicted: Array | None = None,
    *,
    min_ngram_size: int = 1,
    max_ngram_size: int = 3,
) -> tuple[Array, Array]:
    """Accepts the predictions up to the first that leaves the source, and finds where in the source to go on."""
    if not 0 < min_ngram_size <= max_ngram_size:
        raise invalid(f"n-grams cannot have from {min_ngram_size} to {max_ngram_size} tokens")
    if predicted is not None:
        require_within("prev_suffix_match_idx", previous_match, len(source))
        copied = source[integer("prev_suffix_match_idx", previous_match) :]
        require_shape("pred_tokens", predicted, [len(copied) + 1])
        agreeing = np.logical_and.accumulate(predicted[:-1] == copied).sum()
        tokens = np.concatenate([tokens, predicted[: agreeing + 1]])
    match = -1
    for size in range(min_ngram_size, min(max_ngram_size, len(tokens), len(source)) + 1):
        ends = size + np.flatnonzero((sliding_window_view(source, size) == tokens[-size:]).all(axis=1))
        if not len(ends):
            break
        match = ends[0] if len(ends) == 1 else -1
        if match == len(source):
            break
    return tokens, np.full_like(previous_match, match)


@microsoft_kernel("WordConvEmbedding")
def word_conv_embedding(
    words: Array,
    w: Array,
    bias: Array,
    table: Array,
    *,
    char_embedding_size: int = -1,  # these three repeat sizes of the weights
    conv_window_size: int = -1,
    embedding_size: int = -1,
) -> Array:
    """Each word's greatest response to filters that slide over its characters. Zeros pad a word."""
    if words.ndim != 2 or w.ndim != 4 or w.shape[2] > words.shape[1]:
        raise invalid(f"filters of shape {list(w.shape)} do not fit words of shape {list(words.shape)}")
    require_within("the characters", words, len(table) - 1)
    windows = sliding_window_view(widened(table[words]), w.shape[2], axis=1)
    responses = np.tanh(np.tensordot(windows, widened(w)[:, 0], ((3, 2), (1, 2))) + widened(bias))
    last_start = np.maximum((words > 0).sum(axis=1) - w.shape[2], 0)
    is_inside = np.arange(windows.shape[1]) <= last_start[:, None]
    peaks = responses.max(axis=1, where=is_inside[..., None], initial=-1)
    return np.where(words[:, :1] > 0, peaks, 0).astype(w.dtype, copy=False)
