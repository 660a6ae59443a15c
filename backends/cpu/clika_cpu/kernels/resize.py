"""Resize. Every filter is separable, so the axes are resampled one after another."""

import functools
import math
from collections.abc import Callable, Sequence

import attrs
import numpy as np

from clika_core.backend import Array, invalid
from clika_cpu.kernels.arguments import along, checked_axes, checked_shape, integers, require_choice, require_shape
from clika_cpu.kernels.numerics import extremes, is_integer, widened
from clika_cpu.kernels.registry import kernel

CROP = "tf_crop_and_resize"
TIE_TOLERANCE = 1e-6  # a position halfway between two elements seldom comes out exactly so


@attrs.frozen
class Stretch:
    """One axis going from `size` elements to `length`; `start` and `end` are its region of interest."""

    axis: int
    size: int
    length: int
    scale: float
    start: float = 0.0
    end: float = 1.0


def _half_pixel(s: Stretch, x: Array) -> Array:
    return (x + 0.5) / s.scale - 0.5


def _in_region(s: Stretch, x: Array) -> Array:
    if s.length == 1:
        return x + 0.5 * (s.start + s.end) * (s.size - 1)
    return s.start * (s.size - 1) + x * (s.end - s.start) * (s.size - 1) / (s.length - 1)


# Where in the input each output position lies.
TRANSFORMS: dict[str, Callable[[Stretch, Array], Array]] = {
    "half_pixel": _half_pixel,
    "half_pixel_symmetric": lambda s, x: _half_pixel(s, x) + (s.size - s.length / s.scale) / 2,
    "pytorch_half_pixel": lambda s, x: _half_pixel(s, x) if s.length > 1 else x,
    "align_corners": lambda s, x: x * (s.size - 1) / max(s.length - 1, 1),
    "asymmetric": lambda s, x: x / s.scale,
    "tf_half_pixel_for_nn": lambda s, x: (x + 0.5) / s.scale,
    CROP: _in_region,
}
ROUNDINGS: dict[str, Callable[[Stretch, Array], Array]] = {
    "round_prefer_floor": lambda _, x: np.ceil(x - 0.5 - TIE_TOLERANCE),
    "round_prefer_ceil": lambda _, x: np.floor(x + 0.5 + TIE_TOLERANCE),
    "floor": lambda _, x: np.floor(x),
    "ceil": lambda _, x: np.ceil(x),
    # The rule of opset 10, which no later attribute value expresses.
    "ceil_if_shrinking": lambda s, x: np.ceil(x) if s.scale < 1 else np.floor(x),
}


@attrs.frozen
class Filter:
    """The weights that linear or cubic interpolation gives to the neighbours of a position."""

    cubic: bool
    a: float
    antialias: bool
    exclude_outside: bool

    def weight(self, distance: Array) -> Array:
        if not self.cubic:
            return np.maximum(1 - distance, 0)
        near = ((self.a + 2) * distance - (self.a + 3)) * distance * distance + 1
        far = self.a * (distance - 1) * (distance - 2) ** 2
        return np.where(distance < 1, near, np.where(distance < 2, far, 0))

    def resample(self, x: Array, stretch: Stretch, positions: Array) -> Array:
        squeeze = min(stretch.scale, 1) if self.antialias else 1
        radius = math.ceil((2 if self.cubic else 1) / squeeze)
        neighbours = np.floor(positions) + np.arange(1 - radius, radius + 1)[:, None]
        weights = self.weight(np.abs(neighbours - positions) * squeeze)
        sources = np.clip(neighbours, 0, stretch.size - 1)
        if self.exclude_outside:
            weights *= sources == neighbours
        weights /= weights.sum(0)
        terms = (
            x.take(source, stretch.axis) * along(weight, stretch.axis, x.ndim)
            for source, weight in zip(sources.astype(np.intp), weights.astype(x.dtype), strict=True)
        )
        return functools.reduce(np.add, terms)


@kernel("Resize")
def resize(
    x: Array,
    roi: Array | None = None,
    scales: Array | None = None,
    sizes: Array | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Array:
    require_choice("mode", mode, ("nearest", "linear", "cubic"))
    require_choice("nearest_mode", nearest_mode, ROUNDINGS)
    require_choice("coordinate_transformation_mode", coordinate_transformation_mode, TRANSFORMS)
    crops = coordinate_transformation_mode == CROP
    stretches = _stretches(x, checked_axes(axes or range(x.ndim), x.ndim), scales, sizes, keep_aspect_ratio_policy)
    stretches = _with_regions(stretches, roi) if crops else stretches
    lengths = {s.axis: s.length for s in stretches}
    shape = checked_shape([lengths.get(axis, size) for axis, size in enumerate(x.shape)], x.dtype)
    if 0 in shape:
        return np.empty(shape, x.dtype)

    interpolation = Filter(mode == "cubic", cubic_coeff_a, bool(antialias), bool(exclude_outside))
    y = x if mode == "nearest" else x.astype(np.float64) if is_integer(x.dtype) else widened(x)
    outside = np.zeros((), bool)
    # Shrinking axes go first, so that no intermediate is larger than both the input and the output.
    for s in sorted(stretches, key=lambda s: s.scale):
        if (s.length, s.scale, s.start, s.end) == (s.size, 1, 0, 1):
            continue
        # Scales are float32, and only in that type does 1 / 0.33333334 reach the 3 that was meant.
        steps = np.arange(s.length, dtype=np.float32 if mode == "nearest" else np.float64)
        positions = TRANSFORMS[coordinate_transformation_mode](s, steps)
        if crops:
            outside = outside | along((positions < 0) | (positions > s.size - 1), s.axis, x.ndim)
        if mode == "nearest":
            y = y.take(ROUNDINGS[nearest_mode](s, positions).astype(np.intp), s.axis, mode="clip")
        else:
            y = interpolation.resample(y, s, positions)
    if outside.any():
        y = np.where(outside, np.array(extrapolation_value).astype(y.dtype), y)
    if y.dtype != x.dtype and is_integer(x.dtype):
        y = np.clip(np.rint(y), *extremes(x.dtype))
    return y.astype(x.dtype, copy=False)


def _stretches(x: Array, axes: Sequence[int], scales: Array | None, sizes: Array | None, policy: str) -> list[Stretch]:
    require_choice("keep_aspect_ratio_policy", policy, ("stretch", "not_larger", "not_smaller"))
    # Opset 11 cannot omit an input, and passes an empty one.
    scales, sizes = (None if given is None or given.size == 0 else given for given in (scales, sizes))
    old = [x.shape[axis] for axis in axes]
    if scales is not None and sizes is None:
        require_shape("scales", scales, [len(axes)])
        products = np.array(old, np.float32) * scales
        if not (np.all(scales > 0) and np.isfinite(products).all()):
            raise invalid(f"scales must be positive and finite, found {scales.tolist()}")
        factors = scales.tolist()
        new = [n if factor == 1 else int(product) for n, factor, product in zip(old, factors, products, strict=True)]
    elif sizes is not None and scales is None:
        require_shape("sizes", sizes, [len(axes)])
        new, factors = _fitted(old, integers("sizes", sizes), policy)
    else:
        raise invalid("exactly one of scales and sizes must be given")
    return list(map(Stretch, axes, old, new, factors))


def _fitted(old: list[int], asked: list[int], policy: str) -> tuple[list[int], list[float]]:
    """The new sizes, and the scales that lead to them."""
    pairs = list(zip(old, asked, strict=True))
    if any(length < 0 or (length and not size) for size, length in pairs):
        raise invalid(f"cannot resize axes of sizes {old} to {asked}")
    factors = [length / size if size else 1.0 for size, length in pairs]
    if policy == "stretch":
        return asked, factors
    common = min(factors) if policy == "not_larger" else max(factors)
    return [math.floor(common * size + 0.5) for size in old], [common] * len(old)


def _with_regions(stretches: list[Stretch], roi: Array | None) -> list[Stretch]:
    if roi is None:
        raise invalid(f"{CROP} needs the roi input")
    require_shape("roi", roi, [2 * len(stretches)])
    regions = roi.reshape(2, -1).T.tolist()
    return [attrs.evolve(s, start=start, end=end) for s, (start, end) in zip(stretches, regions, strict=True)]
