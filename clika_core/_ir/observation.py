"""What a value was in some run, which the compiler takes as a hint."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

#: An integer tensor of up to this many elements may be a shape, so its elements are worth knowing.
MAX_ELEMENTS = 64


class Observation(NamedTuple):
    """All is None for what is no tensor. Only small integer tensors keep their elements."""

    dtype: np.dtype | None = None
    shape: tuple[int, ...] | None = None
    elements: tuple[int, ...] | None = None


def observe(value: Any) -> Observation:
    if not hasattr(value, "shape"):
        return Observation()
    is_small = isinstance(value, np.ndarray) and value.dtype.kind in "iub" and value.size <= MAX_ELEMENTS
    return Observation(value.dtype, tuple(value.shape), tuple(map(int, value.flat)) if is_small else None)
