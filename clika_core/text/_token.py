"""One token of a reply."""

import math
from typing import Any

import numpy as np

#: Within this distance from zero, float32 holds the exponential of the greatest logit and of all that matter beside it.
_SAFE_EXPONENT = 40.0


class Token:
    """Has an `id`, and as its `text` the characters that it completes. A special token has no text."""

    __slots__ = ("__weakref__", "_logits_or_logprob", "id", "text")

    def __init__(self, id: int, text: str, logits_or_logprob: np.ndarray[Any, Any] | float) -> None:
        self.id, self.text, self._logits_or_logprob = id, text, logits_or_logprob

    @property
    def logprob(self) -> float:
        """The natural logarithm of its probability, before temperature, penalty and cuts."""
        return self._settle()

    def _settle(self) -> float:
        """Trade the logits for the number. That takes a pass over the vocabulary, which most readers never need."""
        known = self._logits_or_logprob
        if isinstance(known, np.ndarray):
            greatest = float(known.max())
            shift = 0.0 if abs(greatest) < _SAFE_EXPONENT else greatest
            with np.errstate(over="ignore", under="ignore"):
                total = np.exp(known - shift if shift else known).sum()
            known = self._logits_or_logprob = min(float(known[self.id]) - shift - math.log(total), 0.0)
        return known

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Token) and self.__reduce__() == other.__reduce__()

    def __hash__(self) -> int:
        return hash((self.id, self.text))

    def __reduce__(self) -> tuple[Any, ...]:
        return Token, (self.id, self.text, self.logprob)

    def __repr__(self) -> str:
        return f"Token(id={self.id}, text={self.text!r}, logprob={self.logprob:.4g})"
