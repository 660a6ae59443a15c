"""After a fork only one thread lives on, so the locks and counts that the others held must start over."""

import os
import weakref
from typing import Protocol


class ForkAware(Protocol):
    def after_fork(self) -> None: ...


_watched: weakref.WeakSet[ForkAware] = weakref.WeakSet()


def watch(target: ForkAware) -> None:
    _watched.add(target)


def _reset() -> None:
    for target in list(_watched):
        target.after_fork()


os.register_at_fork(after_in_child=_reset)
