"""Nearest and linear resizing."""

import itertools
import math
from collections.abc import Callable, Mapping

import numpy as np

from clika_core._nodes import Node
from clika_core._shapes import dims
from clika_core._shapes.dims import Dim
from clika_core.loops._builder import Builder
from clika_core.loops._operators.registry import lowering, unless_float
from clika_core.loops._tensor import Tensor, apply, clamp, maximum, where

MAX_LINEAR_AXES = 3
TIE_TOLERANCE = 1e-6  # a position halfway between two elements seldom comes out exactly so

#: Where in the input an output position lies, from that position, the scale, and the old and new sizes.
_MAPPINGS: dict[str, Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]] = {
    "half_pixel": lambda x, scale, old, new: (x + 0.5) / scale - 0.5,
    "half_pixel_symmetric": lambda x, scale, old, new: (x + 0.5) / scale - 0.5 + (old - new / scale) / 2,
    "pytorch_half_pixel": lambda x, scale, old, new: where(new > 1, (x + 0.5) / scale - 0.5, x),
    "align_corners": lambda x, scale, old, new: x * (old - 1) / maximum(new - 1, 1),
    "asymmetric": lambda x, scale, old, new: x / scale,
    "tf_half_pixel_for_nn": lambda x, scale, old, new: (x + 0.5) / scale,
}
_ROUNDINGS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "round_prefer_floor": lambda x, scale: apply("ceil", x - 0.5 - TIE_TOLERANCE),
    "round_prefer_ceil": lambda x, scale: apply("floor", x + 0.5 + TIE_TOLERANCE),
    "floor": lambda x, scale: apply("floor", x),
    "ceil": lambda x, scale: apply("ceil", x),
    "ceil_if_shrinking": lambda x, scale: where(scale < 1, apply("ceil", x), apply("floor", x)),
}


def _unusual(node: Node) -> str | None:
    mode = node.attributes.get("mode", "nearest")
    mapping = node.attributes.get("coordinate_transformation_mode", "half_pixel")
    if mode not in ("nearest", "linear") or mapping not in _MAPPINGS or node.attributes.get("antialias"):
        return f"no generated kernel for this kind of {mode} resizing"
    if node.attributes.get("nearest_mode", "floor") not in _ROUNDINGS:
        return "unknown nearest_mode"
    if mode == "linear" and len(node.attributes["scales"]) > MAX_LINEAR_AXES:
        return "too many resized axes"
    return unless_float(node) if mode == "linear" else None


@lowering("Resize", family="map", declines=_unusual)
def resize(
    b: Builder,
    x: Tensor,
    *_: Tensor | None,
    scales: Mapping[int, float | None],
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    antialias: int = 0,
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
) -> Tensor:
    mapping = coordinate_transformation_mode
    ratios = (dims.exact_quotient(new, old) for new, old in zip(b.shape, x.shape, strict=True))
    counts = [ratio if isinstance(ratio, int) else 0 for ratio in ratios]
    is_whole = all(counts[axis] and scale in (None, counts[axis]) for axis, scale in scales.items())
    floors = mapping == "asymmetric" and nearest_mode in ("floor", "ceil_if_shrinking")
    rounds = mapping in ("half_pixel", "pytorch_half_pixel") and nearest_mode.startswith("round")
    if not scales or (mode == "nearest" and is_whole and (floors or rounds)):
        return x.repeat([counts[axis] if axis in scales else 1 for axis in range(x.rank)], each=True)
    dtype = np.dtype(np.float32) if mode == "nearest" else x.dtype
    choices = []
    for axis, given in scales.items():
        old, new = b.number(x.shape[axis], dtype), b.number(b.shape[axis], dtype)
        scale = new / old if given is None else b.number(given, dtype)
        at = _MAPPINGS[mapping](b.positions(b.shape, axis).cast(dtype), scale, old, new)
        if mode == "nearest":
            choices.append([(_inside(_ROUNDINGS[nearest_mode](at, scale), x.shape[axis]), b.number(1, x.dtype))])
        else:
            below = apply("floor", at)
            choices.append(
                [(_inside(below, x.shape[axis]), 1 - (at - below)), (_inside(below + 1, x.shape[axis]), at - below)]
            )
    terms = [
        math.prod(
            (weight for _, weight in corner),
            start=b.take(x, dict(zip(scales, (at for at, _ in corner), strict=True)), b.shape),
        )
        for corner in itertools.product(*choices)
    ]
    return sum(terms[1:], terms[0])


def _inside(position: Tensor, size: Dim) -> Tensor:
    return clamp(position.cast(np.int64), 0, size - 1)
