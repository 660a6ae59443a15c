"""Resize. Every filter is separable, so the axes are resampled one after another."""

import math
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any

import numpy as np

from clika_core._ir import dims
from clika_core._ir.assumptions import Undecided
from clika_core._ir.dims import Dim
from clika_core._ir.loops.builder import Builder
from clika_core._ir.loops.tensor import Tensor, apply, clamp, maximum, where
from clika_core._ir.nodes import Node
from clika_core._plugins.operators import Operator
from clika_core.ops._context import Context, Fact, Inferred, axes_of, check, result
from clika_core.ops._declining import unless_float
from clika_core.ops._indexing import require_elements
from clika_core.ops._upgrading import EVERY_VERSION, Rewrite, rename_interpolation

_POLICIES = ("stretch", "not_larger", "not_smaller")
#: Where in the input an output position lies, from that position, the scale, and the old and new sizes.
_MAPPINGS: dict[str, Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]] = {
    "half_pixel": lambda x, scale, old, new: (x + 0.5) / scale - 0.5,
    "half_pixel_symmetric": lambda x, scale, old, new: (x + 0.5) / scale - 0.5 + (old - new / scale) / 2,
    "pytorch_half_pixel": lambda x, scale, old, new: where(new > 1, (x + 0.5) / scale - 0.5, x),
    "align_corners": lambda x, scale, old, new: x * (old - 1) / maximum(new - 1, 1),
    "asymmetric": lambda x, scale, old, new: x / scale,
    "tf_half_pixel_for_nn": lambda x, scale, old, new: (x + 0.5) / scale,
}
TIE_TOLERANCE = 1e-6  # a position halfway between two elements seldom comes out exactly so
_ROUNDINGS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "round_prefer_floor": lambda x, scale: apply("ceil", x - 0.5 - TIE_TOLERANCE),
    "round_prefer_ceil": lambda x, scale: apply("floor", x + 0.5 + TIE_TOLERANCE),
    "floor": lambda x, scale: apply("floor", x),
    "ceil": lambda x, scale: apply("ceil", x),
    "ceil_if_shrinking": lambda x, scale: where(scale < 1, apply("ceil", x), apply("floor", x)),
}
# An antialiasing filter that reaches further than this is left to others.
MAX_RADIUS = 16


def upgrade_resize(rewrite: Rewrite) -> None:
    rewrite.move_to_input("scales", 1, np.float32)
    node, scales = rewrite.node, rewrite.input(1)
    grows = node.op_type == "Upsample" or (scales.constant is not None and np.all(scales.constant >= 1))
    node.op_type, node.inputs = "Resize", [rewrite.input(0), None, scales]
    rewrite.attributes["coordinate_transformation_mode"] = "asymmetric"
    if rewrite.attributes.get("mode", "nearest") == "nearest":
        rewrite.attributes["nearest_mode"] = "floor" if grows else "ceil_if_shrinking"


def _factors(c: Context, x: Fact, asked: list[Dim], axes: tuple[int, ...], policy: str) -> list[float]:
    """The scales behind sizes, where they must be numbers."""
    pairs = [(x.shape[axis], asked[axis]) for axis in axes]
    if not all(old == new or (isinstance(old, int) and old > 0) for old, new in pairs):
        raise Undecided
    factors = [1.0 if old == new else c.fix(new) / c.fix(old) for old, new in pairs]
    return factors if policy == "stretch" else [(min if policy == "not_larger" else max)(factors)] * len(factors)


def upgrade_empty_nearest_mode(rewrite: Rewrite) -> None:
    """ONNX Runtime takes an empty name for the rounding of opset 10."""
    if isinstance(name := rewrite.attributes.get("nearest_mode"), str) and not name:
        rewrite.attributes["nearest_mode"] = "ceil_if_shrinking"


def _scaled(size: Dim, factor: float) -> Dim:
    """Sizes scale in float32. Of an unknown size, only short binary fractions do so as they do in integers."""
    ratio = Fraction(factor)
    if ratio.denominator <= 64:
        return size * ratio.numerator // ratio.denominator
    if not isinstance(size, int):
        raise Undecided
    return int(np.float32(size) * np.float32(factor))


def infer_resize(
    c: Context,
    x: Fact,
    roi: Fact | None = None,
    scales: Fact | None = None,
    sizes: Fact | None = None,
    *,
    axes: tuple[int, ...] | None = None,
    keep_aspect_ratio_policy: str = "stretch",
    **sampling: Any,
) -> Inferred:
    resized = tuple(range(x.rank)) if axes is None else axes_of(axes, x.rank)
    cropped = sampling.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    shape = list(x.shape)
    factors: list[float | None] = [None] * x.rank
    given = [part for part in (scales, sizes) if part is not None and part.shape != (0,)]
    if keep_aspect_ratio_policy not in _POLICIES or cropped or len(given) != 1 or given[0].shape != (len(resized),):
        raise Undecided
    if given[0] is sizes:
        for axis, size in zip(resized, c.elements(given[0]), strict=True):
            shape[axis] = c.size(size, "a size")
        if keep_aspect_ratio_policy != "stretch" or sampling.get("antialias"):
            for axis, factor in zip(resized, _factors(c, x, shape, resized, keep_aspect_ratio_policy), strict=True):
                factors[axis] = factor
                shape[axis] = x.shape[axis] if factor == 1 else math.floor(factor * c.fix(x.shape[axis]) + 0.5)
    elif given[0].value.constant is not None:
        for axis, factor in zip(resized, given[0].value.constant.tolist(), strict=True):
            check(0 < factor < float("inf"), f"a scale must be positive, found {factor}")
            shape[axis], factors[axis] = _scaled(shape[axis], factor), factor
    else:
        raise Undecided
    changed = {
        axis: factors[axis] for axis in resized if shape[axis] != x.shape[axis] or factors[axis] not in (None, 1)
    }
    require_elements(c, x, list(changed))
    return result(x.dtype, shape, scales=changed, **sampling)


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


def _inside(position: Tensor, size: Dim) -> Tensor:
    return clamp(position.cast(np.int64), 0, size - 1)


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


def lower_resize(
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


def upgrade_upsample_image(rewrite: Rewrite) -> None:
    rename_interpolation(rewrite)
    rewrite.attributes["scales"] = (1, 1, rewrite.take("height_scale"), rewrite.take("width_scale"))


OPERATORS = [
    Operator(
        "Resize",
        upgrades={11: upgrade_resize, EVERY_VERSION: upgrade_empty_nearest_mode},
        shape=infer_resize,
        lower=lower_resize,
        declines=_unusual,
    ),
    Operator("Upsample", upgrades={7: upgrade_upsample_image, EVERY_VERSION: upgrade_resize}),
]
