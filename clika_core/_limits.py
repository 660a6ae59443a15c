"""Bounds on what a model may ask for, each far above any real model."""

import math
from collections.abc import Sequence

MAX_RANK = 32
MAX_NESTING = 64  # of subgraphs, and of calls between local functions
MAX_NODES = 2_000_000  # after inlining
MAX_TENSOR_BYTES = 1 << 40
MAX_FOLDED_BYTES = 1 << 26  # by which a folded constant may outgrow its inputs
INT64 = range(-(1 << 63), 1 << 63)  # what generated code can count
_MAX_HOLLOW = 1 << 22


def is_hollow(shape: Sequence[int]) -> bool:
    """Whether a tensor is empty, yet its other sizes are so large that generated code would loop long in vain."""
    return 0 in shape and math.prod(filter(None, shape)) > _MAX_HOLLOW
