"""Hashes of features, for scikit-learn's FeatureHasher, and of runs of tokens, for n-gram embeddings."""

from typing import Any

import attrs
import numpy as np

from clika_core.backend import Array, invalid
from clika_cpu.kernels.arguments import integer, require_choice, require_shape
from clika_cpu.kernels.microsoft import microsoft_kernel
from clika_cpu.kernels.microsoft.ragged import captured_counts, spans
from clika_cpu.kernels.refusals import only_attributes


@microsoft_kernel("MurmurHash3")
def murmur_hash3(x: Array, *, seed: int = 0, positive: int = 1) -> Array:
    """The 32-bit hash of each number's bytes, or of each string's UTF-8."""
    if x.dtype.kind != "O":
        require_choice("the size of an element in bytes", x.itemsize, (4, 8))
        hashes = _murmur(np.ascontiguousarray(x).reshape(-1, 1).view(np.uint8), seed)
    else:
        keys = [text.encode(errors="surrogateescape") for text in x.flat]
        lengths, hashes = np.array(list(map(len, keys))), np.empty(x.size, np.uint32)
        for length in np.unique(lengths):
            members = np.flatnonzero(lengths == length)
            joined = np.frombuffer(b"".join(keys[member] for member in members), np.uint8)
            hashes[members] = _murmur(joined.reshape(len(members), length), seed)
    return hashes.reshape(x.shape).view(np.uint32 if positive == 1 else np.int32)


def _murmur(keys: Array, seed: int) -> Array:
    """`keys` has a row of bytes for each hash."""
    length = keys.shape[1]
    words = np.pad(keys, [(0, 0), (0, -length % 4)]).view("<u4")
    state = np.full(len(keys), seed % 2**32, np.uint32)
    for position, word in enumerate(words.T):
        state ^= _rotated(word * 0xCC9E2D51, 15) * 0x1B873593
        if position < length // 4:  # a partial last word is not stirred in
            state = _rotated(state, 13) * 5 + 0xE6546B64
    state ^= length
    for shift, factor in (16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1):
        state = (state ^ state >> shift) * factor
    return state


def _rotated(words: Array, bits: int) -> Array:
    return words << bits | words >> (32 - bits)


@attrs.frozen(kw_only=True)
class NGramHasher:
    """The attributes and the tables that both forms of the operator share."""

    max_ngram_size: int
    n_head_per_ngram: int
    pad_id: int
    reset_on_eos: int = 0
    multipliers: Array
    vocab_sizes: Array
    head_offsets: Array | None
    eos: Array | None

    @property
    def filler(self) -> int:
        """What stands for the tokens that an n-gram must not reach."""
        return self.pad_id if self.eos is None else integer("eos_token_id", self.eos)

    def history(self, past: Array | None, batch: int) -> Array:
        if self.max_ngram_size < 2 or self.multipliers.size < self.max_ngram_size:
            raise invalid(f"max_ngram_size must be from 2 to the count of multipliers, found {self.max_ngram_size}")
        shape = batch, self.max_ngram_size - 1
        past = np.full(shape, self.filler, self.multipliers.dtype) if past is None else past
        require_shape("past_ids", past, shape)
        return past

    def hashes(self, ids: Array, segments: Array | None) -> Array:
        """[..., tokens, heads] for the tokens that follow the history, with which both inputs begin."""
        reach = self.max_ngram_size - 1
        require_shape("vocab_sizes", self.vocab_sizes, [reach * self.n_head_per_ngram])
        if (self.vocab_sizes < 1).any():
            raise invalid(f"vocab_sizes must be positive, found {self.vocab_sizes.min()}")
        current = ids[..., reach:]
        mixes, is_cut = [current * self.multipliers[0]], np.zeros(current.shape, bool)
        for back in range(1, reach + 1):
            earlier = ids[..., reach - back : -back]
            if self.reset_on_eos and self.eos is not None:
                is_cut |= earlier == self.filler
            if segments is not None:
                is_cut |= segments[..., reach - back : -back] != segments[..., reach:]
            mixes.append(mixes[-1] ^ np.where(is_cut, self.filler, earlier) * self.multipliers[back])
        hashes = np.stack(mixes[1:], axis=-1).repeat(self.n_head_per_ngram, axis=-1) % self.vocab_sizes
        return hashes if self.head_offsets is None else hashes + self.head_offsets


_HASHER_ATTRIBUTES = "max_ngram_size", "n_head_per_ngram", "pad_id", "reset_on_eos"


@microsoft_kernel("NGramHashMapping", declines=only_attributes(*_HASHER_ATTRIBUTES))
def ngram_hashes(
    ids: Array,
    multipliers: Array,
    vocab_sizes: Array,
    past_ids: Array | None = None,
    head_offsets: Array | None = None,
    eos: Array | None = None,
    segments: Array | None = None,
    **shared: Any,
) -> tuple[Array, Array]:
    hasher = NGramHasher(multipliers=multipliers, vocab_sizes=vocab_sizes, head_offsets=head_offsets, eos=eos, **shared)
    past = hasher.history(past_ids, len(ids))
    whole = np.concatenate([past, ids], axis=1)
    if segments is not None:
        segments = np.concatenate([segments[:, :1].repeat(past.shape[1], axis=1), segments], axis=1)
    return hasher.hashes(whole, segments), whole[:, ids.shape[1] :]


@microsoft_kernel("VarlenNGramHashMapping", declines=only_attributes(*_HASHER_ATTRIBUTES, "state_update_capacity"))
def packed_ngram_hashes(
    ids: Array,
    multipliers: Array,
    vocab_sizes: Array,
    offsets: Array,
    past_ids: Array | None = None,
    head_offsets: Array | None = None,
    eos: Array | None = None,
    segments: Array | None = None,
    past_segments: Array | None = None,
    capture_count: Array | None = None,
    *,
    state_update_capacity: int = 0,
    **shared: Any,
) -> tuple[Array, ...]:
    hasher = NGramHasher(multipliers=multipliers, vocab_sizes=vocab_sizes, head_offsets=head_offsets, eos=eos, **shared)
    requests = spans(offsets, len(ids))
    past = hasher.history(past_ids, len(requests))
    reach, counts = past.shape[1], captured_counts(capture_count, state_update_capacity, requests)
    segments = np.zeros(len(ids), np.int32) if segments is None else segments
    hashes = np.empty((len(ids), vocab_sizes.size), ids.dtype)
    present, present_segments = np.empty_like(past), np.empty(past.shape, np.int32)
    updates = np.full((len(requests), state_update_capacity, reach), hasher.pad_id, ids.dtype)
    for index, span in enumerate(requests):
        whole = np.concatenate([past[index], ids[span]])
        before = segments[span][:1].repeat(reach) if past_segments is None else past_segments[index]
        all_segments = np.concatenate([before, segments[span]])
        hashes[span] = hasher.hashes(whole, all_segments)
        present[index], present_segments[index] = whole[-reach:], all_segments[-reach:]
        for token in range(counts[index]):
            updates[index, token] = whole[token + 1 : token + 1 + reach]
    return hashes, present, present_segments, updates
