"""A sequence that shares its tensors with the one it grew from, so that appending takes constant time."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any


class SharedSequence(Sequence[Any]):
    """An immutable sequence of host arrays: the first items of a list that only ever grows.

    It belongs to one run, and passes only between the built-in kernels. Callers and the kernels of other plugins get
    a plain list in its place.
    """

    __slots__ = ("_items", "_length")

    def __init__(self, items: list[Any]) -> None:
        self._items, self._length = items, len(items)

    @classmethod
    def extended(cls, sequence: Sequence[Any], more: Iterable[Any]) -> SharedSequence:
        """`sequence` and then `more`. It is copied first if it is a plain list, or has been extended before."""
        if isinstance(sequence, SharedSequence) and sequence._length == len(sequence._items):
            items = sequence._items
        else:
            items = list(sequence)
        items.extend(more)
        return cls(items)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self._items, self._length)

    def __getitem__(self, position: Any) -> Any:
        """A slice is a plain list."""
        chosen = range(self._length)[position]
        if isinstance(chosen, int):
            return self._items[chosen]
        return self._items[chosen.start : chosen.stop] if chosen.step == 1 else list(self)[position]


def unshared(value: Any) -> Any:
    """A list for a shared sequence, and any other value as it is."""
    return list(value) if type(value) is SharedSequence else value
