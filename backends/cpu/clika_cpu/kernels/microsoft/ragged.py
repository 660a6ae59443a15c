"""Batches whose sequences lie end to end along one axis of tokens."""

import itertools

from clika_core.backend import Array, invalid
from clika_cpu.kernels.arguments import integers, require_shape


def spans(offsets: Array, tokens: int) -> list[slice]:
    """The tokens of each sequence, from the running totals of their lengths."""
    bounds = integers("the cumulative sequence lengths", offsets)
    if bounds[:1] != [0] or bounds[-1] != tokens or bounds != sorted(bounds):
        raise invalid(f"the cumulative sequence lengths must rise from 0 to {tokens}, found {bounds}")
    return list(itertools.starmap(slice, itertools.pairwise(bounds)))


def captured_counts(wanted: Array | None, capacity: int, sequences: list[slice]) -> list[int]:
    """For how many first tokens of each sequence a speculative decoder gets the change of state."""
    if wanted is None:
        return [0] * len(sequences)
    require_shape("capture_count", wanted, [len(sequences)])
    pairs = zip(wanted.tolist(), sequences, strict=True)
    return [max(0, min(count, capacity, span.stop - span.start)) for count, span in pairs]
