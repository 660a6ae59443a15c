"""Operators on the boxes of object detectors."""

import math

import numpy as np

from clika_core.backend import Array, invalid
from clika_cpu.kernels.arguments import integer, require_choice, require_shape, single
from clika_cpu.kernels.numerics import widened
from clika_cpu.kernels.refusals import require_within
from clika_cpu.kernels.registry import kernel


@kernel("NonMaxSuppression")
def non_max_suppression(
    boxes: Array,
    scores: Array,
    max_output_boxes_per_class: Array | None = None,
    iou_threshold: Array | None = None,
    score_threshold: Array | None = None,
    *,
    center_point_box: int = 0,
) -> Array:
    require_choice("center_point_box", center_point_box, (0, 1))
    options = max_output_boxes_per_class, iou_threshold, score_threshold
    limit, most_overlap, least_score = suppression_settings(boxes, scores, *options)
    eligible = ~np.isnan(scores) if least_score is None else scores > least_score

    a, b = boxes[..., :2], boxes[..., 2:]
    low, high = (a - b / 2, a + b / 2) if center_point_box else (np.minimum(a, b), np.maximum(a, b))
    selected = []
    for entry, label in np.argwhere(eligible.any(axis=2)):
        candidates = np.flatnonzero(eligible[entry, label])
        candidates = candidates[np.argsort(-scores[entry, label, candidates], kind="stable")]
        selected += [(entry, label, box) for box in _greedy(low[entry], high[entry], candidates, limit, most_overlap)]
    return np.array(selected, np.int64).reshape(-1, 3)


def suppression_settings(
    boxes: Array, scores: Array, limit: Array | None = None, overlap: Array | None = None, score: Array | None = None
) -> tuple[int, float, float | None]:
    """Checks all the inputs, and gives the last three as numbers."""
    if scores.ndim != 3:
        raise invalid(f"scores must have shape [batch, classes, boxes], found {list(scores.shape)}")
    require_shape("boxes", boxes, [len(scores), scores.shape[2], 4])
    most_boxes = 0 if limit is None else integer("the limit of boxes", limit)
    most_overlap = 0.0 if overlap is None else single("iou_threshold", overlap).item()
    if not 0 <= most_overlap <= 1:
        raise invalid(f"iou_threshold must be in [0, 1], found {most_overlap}")
    return most_boxes, most_overlap, None if score is None else single("score_threshold", score).item()


def _greedy(low: Array, high: Array, candidates: Array, limit: int, most_overlap: float) -> list[int]:
    """Takes the first candidate and drops those that overlap it, again and again."""
    areas = (high - low).prod(axis=1)
    kept: list[int] = []
    while candidates.size and len(kept) < limit:
        best, rest = candidates[0], candidates[1:]
        kept.append(best)
        shared = (np.minimum(high[best], high[rest]) - np.maximum(low[best], low[rest])).clip(0).prod(axis=1)
        candidates = rest[~(shared / (areas[best] + areas[rest] - shared) > most_overlap)]
    return kept


def _check_regions(x: Array, corners: Array, entries: Array, pooled: tuple[int, ...]) -> None:
    if x.ndim != 4 or 0 in x.shape[2:] or len(pooled) != 2 or min(pooled) < 1:
        raise invalid(f"images of shape {list(x.shape)} cannot be pooled to {list(pooled)}")
    if entries.ndim != 1 or corners.shape != (len(entries), 4) or not np.isfinite(corners).all():
        raise invalid("each region needs one batch index and four finite coordinates")
    require_within("batch indices", entries, len(x) - 1)


@kernel("RoiAlign")
def roi_align(
    x: Array,
    rois: Array,
    batch_indices: Array,
    *,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    coordinate_transformation_mode: str = "half_pixel",
) -> Array:
    require_choice("mode", mode, ("avg", "max"))
    require_choice(
        "coordinate_transformation_mode", coordinate_transformation_mode, ("half_pixel", "output_half_pixel")
    )
    if sampling_ratio < 0:
        raise invalid(f"sampling_ratio must not be negative, found {sampling_ratio}")
    centred = coordinate_transformation_mode == "half_pixel"
    corners = widened(rois) * spatial_scale - 0.5 * centred
    _check_regions(x, corners, batch_indices, (output_height, output_width))
    extents = corners[:, 2:] - corners[:, :2]
    extents = extents if centred else np.maximum(extents, 1)

    images = widened(x)
    y = np.zeros((len(rois), x.shape[1], output_height, output_width), x.dtype)
    for pooled, entry, (left, top, _, _), (width, height) in zip(y, batch_indices, corners, extents, strict=True):
        rows, row_weights = _bin_taps(top, height, output_height, sampling_ratio, x.shape[2])
        columns, column_weights = _bin_taps(left, width, output_width, sampling_ratio, x.shape[3])
        if samples := rows.shape[1] * columns.shape[1] // 4:
            terms = images[entry][:, rows[..., None, None], columns] * (row_weights[..., None, None] * column_weights)
            # ONNX's "max" is over the weighted corners of the samples, not over the interpolated samples.
            pooled[...] = terms.max(axis=(2, 4)) if mode == "max" else terms.sum(axis=(2, 4)) / samples
    return y


def _bin_taps(start: np.floating, extent: np.floating, bins: int, samples: int, size: int) -> tuple[Array, Array]:
    """Along one axis, the pixels [bins, 2 * samples] that each bin interpolates between, and their weights."""
    step = extent / bins
    samples = samples or max(0, math.ceil(step))
    within = (np.arange(samples, dtype=step.dtype) + 0.5) * step / max(1, samples)
    positions = start + np.arange(bins, dtype=step.dtype)[:, None] * step + within
    inside = (positions >= -1) & (positions <= size)
    fraction, low = np.modf(positions.clip(0, size - 1))
    pixels = np.hstack([low, np.minimum(low + 1, size - 1)]).astype(np.intp)
    return pixels, np.hstack([(1 - fraction) * inside, fraction * inside])


@kernel("MaxRoiPool")
def max_roi_pool(x: Array, rois: Array, *, pooled_shape: tuple[int, ...], spatial_scale: float = 1.0) -> Array:
    require_shape("rois", rois, [len(rois), 5])
    entries, corners = widened(rois[:, 0]), widened(rois[:, 1:]) * spatial_scale
    _check_regions(x, corners, entries, pooled_shape)
    corners = np.trunc(corners + np.copysign(0.5, corners))

    images = widened(x)
    y = np.empty((len(rois), x.shape[1], *pooled_shape), x.dtype)
    for pooled, entry, (left, top, right, bottom) in zip(y, entries.astype(np.intp), corners, strict=True):
        rows, has_rows = _bin_pixels(top, bottom, pooled_shape[0], x.shape[2])
        columns, has_columns = _bin_pixels(left, right, pooled_shape[1], x.shape[3])
        largest = images[entry][:, rows[..., None, None], columns].max(axis=(2, 4))
        pooled[...] = np.where(has_rows[:, None] & has_columns, largest, 0)
    return y


def _bin_pixels(first: np.floating, last: np.floating, bins: int, size: int) -> tuple[Array, Array]:
    """Along one axis, each bin's pixels, filled up by repeating its last, and whether it has any."""
    edges = np.arange(bins + 1, dtype=first.dtype) * (np.maximum(last - first + 1, 1) / bins)
    starts, ends = ((first + edge).clip(0, size).astype(np.intp) for edge in (np.floor(edges[:-1]), np.ceil(edges[1:])))
    pixels = starts[:, None] + np.arange(max(1, (ends - starts).max()))
    return np.minimum(pixels, ends[:, None] - 1), ends > starts
