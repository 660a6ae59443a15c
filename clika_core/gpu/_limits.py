"""Fits kernels to the limits that a driver tells only once it has compiled them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import attrs

from clika_core._errors import unsupported
from clika_core.gpu._steps import Launch, Step
from clika_core.gpu._target import Target


class KernelTooLarge(Exception):
    """Raised by `Accelerator.build` if some kernels compiled, but need more registers or local memory than there is.

    `most_threads` maps the name of each to the largest work-group that may fit. They are then generated again.
    """

    def __init__(self, most_threads: Mapping[str, int]) -> None:
        super().__init__(f"the device cannot launch {', '.join(most_threads)}")
        self.most_threads = most_threads


class Refused(Exception):
    """`KernelTooLarge` by the kernels' text, which stays the same from one build to the next, as names do not."""

    def __init__(self, error: KernelTooLarge, named: Mapping[str, Launch]) -> None:
        super().__init__(str(error))
        self.most_threads = {_text(named[name]): count for name, count in error.most_threads.items()}


def fitted(
    generate: Callable[[Target], Sequence[Step]], target: Target, most_threads: Mapping[str, int]
) -> Sequence[Step]:
    """The steps with the largest work-groups for which the driver has refused none of them."""
    steps = generate(target)
    if not most_threads:
        return steps
    refused = [step for step in steps if isinstance(step, Launch) and _text(step) in most_threads]
    if not refused:
        return steps
    allowed = min(target.threads // 2, *(most_threads[_text(step)] for step in refused))
    if allowed < 1:
        raise unsupported(f"the device cannot launch the {refused[0].name} kernel with any size of work-group")
    return fitted(generate, attrs.evolve(target, threads=1 << (allowed.bit_length() - 1)), most_threads)


def _text(step: Launch) -> str:
    return step.text(step.name)
