"""The part of a run through If, Loop and Scan that is left to Python: growing stacks, and reading the profile's log."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from clika_core import ClikaError, Status
from clika_core.backend import Array


def resize_stacks(outputs: list[Array], positions: Sequence[int], rows: int, held: int, limit: int) -> None:
    """Give some of the outputs this many rows. The run already holds `held` bytes besides its outputs."""
    added = sum((rows - len(outputs[i])) * outputs[i][:1].nbytes for i in positions)
    if added > 0 and (needed := held + added + sum(x.nbytes for x in outputs)) > limit:
        message = f"a loop's outputs have grown so that this run needs {needed} bytes, and the limit is {limit}"
        raise ClikaError(Status.RESOURCE_EXHAUSTED, message)
    for position in positions:
        stack = outputs[position]
        if rows <= len(stack):
            outputs[position] = stack[:rows]
        else:
            outputs[position] = np.empty((rows, *stack.shape[1:]), stack.dtype)
            outputs[position][: len(stack)] = stack


def with_whole_regions(log: Iterable[Sequence[int]], ends: Mapping[int, int]) -> Iterator[tuple[int, int, int]]:
    """Each logged step with its start and end. The first step of a region comes after the others, and spans them.

    `ends` has, for such a step, the number of the step that follows its region.
    """
    entered: list[tuple[int, int]] = []
    last_end = 0
    for step, start, end in log:
        while entered and not entered[-1][0] < step < ends[entered[-1][0]]:
            yield *entered.pop(), last_end
        if step in ends:
            entered.append((step, start))
        else:
            yield step, start, end
        last_end = end
    for first, start in reversed(entered):
        yield first, start, last_end
