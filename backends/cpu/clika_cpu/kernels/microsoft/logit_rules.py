"""What a search does to the scores of the next token before it chooses."""

import attrs
import numpy as np

from clika_core.backend import Array, invalid
from clika_cpu.kernels.arguments import require_shape
from clika_cpu.kernels.microsoft.tokens import repeating_tokens

FORBIDDEN = np.finfo(np.float32).min
# Whisper's first timestamp is at most this many steps of 20 ms.
LATEST_FIRST_TIMESTAMP = 50


@attrs.frozen(kw_only=True)
class Timestamps:
    """Whisper's rules: timestamps come in pairs and never go back. The fields are token ids."""

    first: int
    eos: int
    never: list[int]
    only_before_the_first: list[int]

    def apply(self, scores: Array, sequence: Array) -> None:
        """Edits one sequence's scores."""
        is_time = sequence >= self.first
        has_just_begun = not is_time[:-1].any()
        banned = self.never if has_just_begun else self.never + self.only_before_the_first
        scores[[token for token in banned if 0 <= token < len(scores)]] = FORBIDDEN
        text, times = scores[: self.first], scores[self.first :]
        must_pair = is_time[-1] and not has_just_begun and not is_time[-2]
        if must_pair:
            text[: self.eos] = FORBIDDEN
        elif is_time[-1]:
            times[:] = FORBIDDEN
        if is_time.any():
            times[: sequence[is_time][-1] - self.first + (not must_pair)] = FORBIDDEN
        if has_just_begun:
            times[LATEST_FIRST_TIMESTAMP + 1 :] = FORBIDDEN
        if np.logaddexp.reduce(times) > text.max():
            text[:] = FORBIDDEN


@attrs.frozen(kw_only=True)
class LogitRules:
    eos: int
    #: The size of the vocabulary, which the logits may be padded beyond; -1 for all of them.
    vocab_size: int
    no_repeat_ngram_size: int
    min_length: int
    repetition_penalty: float
    vocab_mask: Array | None
    #: [batch, vocabulary], for the first new token only.
    prefix_mask: Array | None
    temperature: float = 1.0
    #: [batch, vocabulary], taken from the scores.
    presence_penalties: Array | None = None
    timestamps: Timestamps | None = None

    def trimmed(self, logits: Array) -> Array:
        if self.vocab_size > logits.shape[1]:
            raise invalid(f"vocab_size is {self.vocab_size}, but the decoder scores {logits.shape[1]} tokens")
        return logits[:, : self.vocab_size if self.vocab_size > 0 else None].astype(np.float32)

    def applied(self, scores: Array, sequences: Array, *, is_first: bool) -> Array:
        """Scores [batch * beams, vocabulary] for the token after each of `sequences`."""
        scores, rows = scores.copy(), np.arange(len(scores))[:, None]
        if self.repetition_penalty != 1:
            seen = scores[rows, sequences]
            scores[rows, sequences] = np.where(seen < 0, seen * self.repetition_penalty, seen / self.repetition_penalty)
        if self.no_repeat_ngram_size > 0:
            scores[repeating_tokens(sequences, self.no_repeat_ngram_size)] = FORBIDDEN
        if self.vocab_mask is not None:
            require_shape("vocab_mask", self.vocab_mask, scores.shape[1:])
            scores[:, self.vocab_mask == 0] = FORBIDDEN
        if self.prefix_mask is not None and is_first:
            scores[self.prefix_mask.repeat(len(scores) // len(self.prefix_mask), axis=0) == 0] = FORBIDDEN
        if sequences.shape[1] < self.min_length and 0 <= self.eos < scores.shape[1]:
            scores[:, self.eos] = FORBIDDEN
        if self.temperature > 0:
            scores /= self.temperature
        if self.presence_penalties is not None:
            scores -= self.presence_penalties
        if self.timestamps is not None:
            for row, sequence in zip(scores, sequences, strict=True):
                self.timestamps.apply(row, sequence)
        return scores
