"""Holds a run to its `memory_limit`."""

from __future__ import annotations

import contextlib
import contextvars
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from clika_core._errors import ClikaError, Status
from clika_core._ir.sequences import SharedSequence


class _Ledger:
    """The results that a run and its subgraphs have made, for as long as anything refers to them."""

    def __init__(self, limit: int) -> None:
        self._limit, self._held = limit, 0
        self._entries: dict[int, weakref.ref[Any]] = {}

    def require(self, more: int) -> None:
        if self._held + more > self._limit:
            message = f"this run needs at least {self._held + more} bytes, and memory_limit is {self._limit}"
            raise ClikaError(Status.RESOURCE_EXHAUSTED, message)

    def charge(self, results: Sequence[Any], arguments: Sequence[Any]) -> None:
        """A view costs nothing, unless it is all that keeps its base alive."""
        given = {id(owner) for owner, _ in _owners(arguments)}
        for owner, size in _owners(results):
            if id(owner) not in given and id(owner) not in self._entries:
                self._enter(owner, size)
        self.require(0)

    def _enter(self, owner: Any, size: int) -> None:
        key = id(owner)

        def release(_: object) -> None:
            self._held -= size
            self._entries.pop(key, None)

        self._entries[key] = weakref.ref(owner, release)
        self._held += size


def _owners(values: Iterable[Any]) -> Iterator[tuple[Any, int]]:
    for value in values:
        if isinstance(value, list):
            yield from _owners(value)
        elif type(value) is SharedSequence:  # Its other tensors were looked at when they came.
            yield from _owners(value[-1:])
        elif hasattr(value, "nbytes") and not isinstance(value, np.generic):
            owner = value
            while type(owner) is np.ndarray and type(owner.base) is np.ndarray:
                owner = owner.base
            yield owner, owner.nbytes


_ledger: contextvars.ContextVar[_Ledger] = contextvars.ContextVar("ledger")


@contextlib.contextmanager
def limited(limit: int) -> Iterator[None]:
    token = _ledger.set(_Ledger(limit))
    try:
        yield
    finally:
        _ledger.reset(token)


def require(more: int) -> None:
    """Refuse the run, if it has a limit and cannot have so many more bytes."""
    if (ledger := _ledger.get(None)) is not None:
        ledger.require(more)


def charge(results: Sequence[Any], given: Sequence[Any]) -> None:
    """Count a step's results, but for the memory that they share with what it was given."""
    _ledger.get().charge(results, given)
