"""What the models share: their input as a matrix, post-transforms and class labels."""

from collections.abc import Callable

import numpy as np

from clika_core.backend import Array, invalid
from clika_cpu.kernels.activations import sigmoid
from clika_cpu.kernels.softmax import softmax

Transform = Callable[[Array], Array]

CENTRE_NUMERATOR = (
    -39.696830286654,
    220.94609842452,
    -275.92851044697,
    138.35775186727,
    -30.664798066147,
    2.50662827746,
)
CENTRE_DENOMINATOR = (-54.4760987982241, 161.585836858041, -155.698979859887, 66.8013118877197, -13.2806815528857, 1)
TAIL_NUMERATOR = (-0.00778489400243, -0.322396458041, -2.40075827716, -2.54973253934, 4.37466414146, 2.9381639827)
TAIL_DENOMINATOR = (0.00778469570904, 0.32246712907, 2.44513413714, 3.75440866191, 1)


def feature_rows(x: Array, width: int | None = None) -> Array:
    """The input as [rows, features]; a vector is one row."""
    if x.ndim not in (1, 2):
        raise invalid(f"the input must have the shape [rows, features] or [features], found {list(x.shape)}")
    if width not in (None, x.shape[-1]):
        raise invalid(f"the model takes {width} features, but the input has {x.shape[-1]}")
    return np.atleast_2d(x)


def matrix(values: tuple[float, ...], rows: int, name: str) -> Array:
    """An attribute that lists a matrix row by row."""
    if rows < 1 or len(values) % rows:
        raise invalid(f"{name} must list {rows} rows of one length, but has {len(values)} entries")
    return np.array(values, np.float32).reshape(rows, -1)


def class_labels(strings: tuple[str, ...], integers: tuple[int, ...]) -> Array:
    """The one list of labels or categories that a node gives."""
    if bool(strings) == bool(integers):
        raise invalid("exactly one of the lists of strings and of integers must be given")
    return np.array(strings, object) if strings else np.array(integers, np.int64)


def _softmax_zero(scores: Array) -> Array:
    """A softmax over the scores that are not zero."""
    is_zero = np.abs(scores) <= 1e-7
    return np.where(is_zero, 0, softmax(np.where(is_zero, -np.inf, scores)))


def _probit(p: Array) -> Array:
    """The normal distribution's quantiles, by Acklam's rational approximations (relative error 1e-9)."""
    offset = p.astype(np.float64) - 0.5
    centre = offset * np.polyval(CENTRE_NUMERATOR, offset**2) / np.polyval(CENTRE_DENOMINATOR, offset**2)
    nearer_end = np.minimum(p, 1 - p, dtype=np.float64)
    reach = np.sqrt(-2 * np.log(nearer_end))
    tail = np.where(nearer_end == 0, np.inf, np.polyval(TAIL_NUMERATOR, reach) / np.polyval(TAIL_DENOMINATOR, reach))
    return np.where(nearer_end > 0.02425, centre, np.copysign(tail, offset)).astype(p.dtype)


# In the order of TreeEnsemble's codes.
TRANSFORMS: dict[str, Transform] = {
    "NONE": np.asarray,
    "SOFTMAX": softmax,
    "LOGISTIC": sigmoid,
    "SOFTMAX_ZERO": _softmax_zero,
    "PROBIT": _probit,
}


def score_transform(post_transform: str | int) -> Transform:
    """The function that a `post_transform` attribute names or numbers."""
    for code, (name, transform) in enumerate(TRANSFORMS.items()):
        if post_transform in (code, name):
            return transform
    raise invalid(f"post_transform must be one of {', '.join(TRANSFORMS)}, found {post_transform!r}")


def both_classes(score: Array, *, is_probability: bool) -> Array:
    """The scores [rows, 2] of a binary model that only scores the second class."""
    return np.stack([1 - score if is_probability else -score, score], axis=1)
