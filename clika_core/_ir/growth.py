"""How a state's growing values are appended to in place.

Values of one form share a *pool*: one array with a slot for each, and with spare capacity along the growing axis. All
pools have one length, which a run gets as the size of an input and hands on as the size of an output. A run writes
only past that length, so a failed run changes nothing.
"""

from typing import NamedTuple

import numpy as np

from clika_core._types import TensorSpec

#: The operators, in the domain "clika", that append to a pool and that read one.
APPENDING, CACHED_PAST = "Appending", "CachedPast"
LENGTH = TensorSpec("length of the state", np.uint8, [TensorSpec.DYNAMIC_DIM])


class Append(NamedTuple):
    """An output that starts with an input, and has more along `axis`."""

    input: str
    output: str
    axis: int
    #: Names the node that appends, if it can do so in place.
    site: str | None = None
    #: Whether that node keeps only a window of its tokens, in an input of a fixed size.
    is_windowed: bool = False
    #: The size of the last axis, where the node tells it.
    depth: int | None = None


class Pool(NamedTuple):
    spec: TensorSpec
    members: tuple[Append, ...]

    @property
    def axis(self) -> int:
        """The growing one, counted in the pool."""
        return 1 + self.members[0].axis


class Growth(NamedTuple):
    """How a graph is changed for a state. `LENGTH` and the pools follow its other inputs, and `LENGTH` its outputs."""

    pools: tuple[Pool, ...] = ()
    #: The outputs of windowed caches that keep all their tokens instead.
    unwindowed: tuple[str, ...] = ()


class NeedsRoom(Exception):
    """The run would append past the pools' capacity, up to `length`."""

    def __init__(self, length: int) -> None:
        self.length = length
