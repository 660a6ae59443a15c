"""Resize. Every filter is separable, so the axes are resampled one after another."""

import math
from collections.abc import Callable, Mapping

import numpy as np

from clika_core._ir import dims
from clika_core._ir.dims import Dim
from clika_core._ir.loops.builder import Builder
from clika_core._ir.loops.tensor import Tensor, apply, clamp, maximum, where
from clika_core._ir.nodes import Node
from clika_core.ops._lowerings.registry import lowering, unless_float

# An antialiasing filter that reaches further than this is left to others.
MAX_RADIUS = 16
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
    if mode not in ("nearest", "linear", "cubic") or mapping not in _MAPPINGS:
        return f"no generated kernel for this kind of {mode} resizing"
    if node.attributes.get("nearest_mode", "floor") not in _ROUNDINGS:
        return "unknown nearest_mode"
    if node.attributes.get("antialias") and any(scale < 2 / MAX_RADIUS for scale in node.attributes["scales"].values()):
        return "the filter is too wide"
    return None if mode == "nearest" else unless_float(node)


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
    sizes, dtype = x.shape, np.dtype(np.float32) if mode == "nearest" else x.dtype

    def source(axis: int) -> tuple[Tensor, Tensor]:
        """Where each output position lies in the input, and the scale."""
        old, new = b.number(sizes[axis], dtype), b.number(b.shape[axis], dtype)
        scale = new / old if (given := scales[axis]) is None else b.number(given, dtype)
        return _MAPPINGS[mapping](b.positions(b.shape, axis).cast(dtype), scale, old, new), scale

    if mode == "nearest":
        chosen = {axis: b.store(_inside(_ROUNDINGS[nearest_mode](*source(axis)), sizes[axis])) for axis in scales}
        return b.take(x, chosen, b.shape)
    # Shrinking axes go first, and the last axis, whose gathers are slow, is resampled while the tensor is smallest.
    growing = [axis for axis in sorted(scales) if dims.nominal(b.shape[axis]) > dims.nominal(sizes[axis])]
    for axis in (*sorted(scales.keys() - growing), *reversed(growing)):
        squeeze = min(scales[axis] or 1, 1) if antialias else 1
        taps = filter_taps(source(axis)[0], cubic_coeff_a if mode == "cubic" else None, squeeze)
        if exclude_outside:
            taps = [(at, where((at >= 0) & (at < sizes[axis]), weight, 0)) for at, weight in taps]
        x = _resampled(b, x, axis, taps, normalized=bool(exclude_outside or squeeze < 1))
    return x


def filter_taps(at: Tensor, sharpness: float | None, squeeze: float = 1) -> list[tuple[Tensor, Tensor]]:
    """The whole positions around `at` with their weights: linear, or cubic with a `sharpness`."""
    radius, below = math.ceil((1 if sharpness is None else 2) / squeeze), apply("floor", at)
    taps = []
    for step in range(1 - radius, radius + 1):
        distance = abs(at - below - step) * squeeze
        if sharpness is None:
            weight = maximum(1 - distance, 0)
        else:
            near = (distance * (sharpness + 2) - (sharpness + 3)) * distance * distance + 1
            far = (distance - 1) * (distance - 2) * (distance - 2) * sharpness
            weight = where(distance >= 2, 0, where(distance < 1, near, far))
        taps.append((below + step, weight))
    return taps


def _resampled(b: Builder, x: Tensor, axis: int, taps: list[tuple[Tensor, Tensor]], *, normalized: bool) -> Tensor:
    x, shape = b.store(x), (*x.shape[:axis], b.shape[axis], *x.shape[axis + 1 :])
    stored = b.store_together(*(part for at, weight in taps for part in (_inside(at, x.shape[axis]), weight)))
    sources, weights = stored[::2], stored[1::2]
    terms = [b.take(x, {axis: at}, shape) * weight for at, weight in zip(sources, weights, strict=True)]
    total = sum(terms[1:], terms[0])
    return total / b.store(sum(weights[1:], weights[0])) if normalized else total


def _inside(position: Tensor, size: Dim) -> Tensor:
    return clamp(position.cast(np.int64), 0, size - 1)
