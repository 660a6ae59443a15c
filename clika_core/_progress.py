"""Tells whoever listens, such as a command, which stage a slow load has reached."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator

_listener: contextvars.ContextVar[Callable[[str], None] | None] = contextvars.ContextVar("listener", default=None)


@contextlib.contextmanager
def reported_to(listener: Callable[[str], None]) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def reached(stage: str) -> None:
    if (listener := _listener.get()) is not None:
        listener(stage)
