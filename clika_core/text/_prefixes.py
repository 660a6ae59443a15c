"""Keeps the states of texts that were read, so that a prompt which starts the same way is not computed again."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from clika_core import State

MOST_ENTRIES = 32
MOST_BYTES = 512 << 20
#: Fewer tokens are computed as fast as a state is copied.
SHORTEST_PREFIX = 16
#: Copying a cached position costs about this much of computing it.
_COPY_COST = 1 / 64


class _Entry(NamedTuple):
    tokens: np.ndarray[Any, Any]
    state: State


class PrefixCache:
    """The most recently used states, within a bound on their number and size. The newest stays, whatever its size.

    A prefix ends at a multiple of `grain`. States of texts on different sides of `switch_length` share nothing.
    """

    def __init__(self, grain: int, switch_length: int | None) -> None:
        self._grain, self._switch_length = grain, switch_length
        self._entries: list[_Entry] = []

    def find(self, prompt: Sequence[int]) -> tuple[State, int] | None:
        """A state of the caller's own for the longest known start of the prompt, and that start's length.

        The prompt's last token is never part of it, because a state holds no logits.
        """
        wanted = np.array(prompt[:-1], np.int64)
        lengths = [self._usable_length(entry, wanted) for entry in self._entries]
        if (length := max(lengths, default=0)) < SHORTEST_PREFIX:
            return None
        entry = self._entries.pop(lengths.index(length))
        self._entries.append(entry)
        state = entry.state.copy()
        if length < len(entry.tokens):
            state.truncate(length)
        return state, length

    def keep(self, tokens: Sequence[int], state: State) -> None:
        """Take over the state that has seen these tokens."""
        new = _Entry(np.array(tokens, np.int64), state)
        entries = [*(old for old in self._entries if not self._replaces(new, old)), new][-MOST_ENTRIES:]
        while len(entries) > 1 and sum(entry.state.nbytes for entry in entries) > MOST_BYTES:
            del entries[0]
        self._entries = entries

    def clear(self) -> None:
        self._entries = []

    def _usable_length(self, entry: _Entry, wanted: np.ndarray[Any, Any]) -> int:
        length = _common_length(entry.tokens, wanted) // self._grain * self._grain
        is_whole = length == len(entry.tokens)
        is_worth_cutting = entry.state.can_truncate and length >= len(entry.tokens) * _COPY_COST
        agrees = self._is_long(len(entry.tokens)) == self._is_long(length) == self._is_long(len(wanted) + 1)
        return length if agrees and (is_whole or is_worth_cutting) else 0

    def _replaces(self, new: _Entry, old: _Entry) -> bool:
        can_stand_in = new.state.can_truncate or len(new.tokens) == len(old.tokens)
        agrees = self._is_long(len(new.tokens)) == self._is_long(len(old.tokens))
        return can_stand_in and agrees and _common_length(new.tokens, old.tokens) == len(old.tokens)

    def _is_long(self, length: int) -> bool:
        return self._switch_length is not None and length > self._switch_length


def _common_length(a: np.ndarray[Any, Any], b: np.ndarray[Any, Any]) -> int:
    length = min(len(a), len(b))
    differences = np.flatnonzero(a[:length] != b[:length])
    return int(differences[0]) if len(differences) else length
