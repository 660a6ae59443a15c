"""Seeded convolutions around the sizes at which the JIT changes its kernel."""

import random

import numpy as np
import pytest
from support.jit.cases import Case, anything, byte_weights, normal, weights
from support.jit.guards import TARGETS, compiling_for

QUICK, SEEDS = 6, 120


def convolution(seed):
    draw = random.Random(seed)
    rank, group = draw.choice([1, 2, 2, 3]), draw.choice([1, 1, 1, 2, 5])
    members = draw.choice([1, 2, 3, 4, 8, 9, 16, 48])
    filters = group * draw.choice([members, members, 1, 2, 3, 7, 33])
    window, strides, dilations = (
        [draw.choice(sizes) for _ in range(rank)] for sizes in ([1, 2, 3, 5], [1, 1, 2, 3], [1, 1, 2])
    )
    pads = [draw.choice([0, 1, 3]) for _ in range(2 * rank)] if draw.random() < 0.7 else [0] * 2 * rank
    sizes = [f"{letter}+{(n - 1) * gap}" for letter, n, gap in zip("BHW"[-rank:], window, dilations, strict=True)]
    is_last, is_bytes = draw.random() < 0.5, draw.random() < 0.25
    shape = ("B", *sizes, group * members) if is_last else ("B", group * members, *sizes)
    order = [0, rank + 1, *range(1, rank + 1)] if is_last else [*range(rank + 2)]
    attributes = f"<group={group}, strides={strides}, dilations={dilations}, pads={pads}>"
    text = f"t = Transpose<perm={order}>(x) y = "
    if is_bytes:
        operands = {"x": anything(*shape, dtype=np.uint8), "w": byte_weights(filters, members, *window)}
        return Case(f"{text}ConvInteger{attributes}(t, w, z)", z=np.uint8(9), **operands)
    return Case(f"{text}Conv{attributes}(t, w)", x=normal(*shape), w=weights(filters, members, *window), tolerance=10)


@pytest.mark.parametrize("seed", [pytest.param(n, marks=pytest.mark.slow if n >= QUICK else ()) for n in range(SEEDS)])
def test_matches_the_numpy_kernels_inside_its_buffers(seed):
    with compiling_for(TARGETS["avx2" if seed % 3 == 2 else "host"]):
        convolution(seed).check(dynamic=seed % 2 == 0, threads=(1, 3))
