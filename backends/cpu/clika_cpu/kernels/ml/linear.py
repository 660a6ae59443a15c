"""Linear models."""

from collections.abc import Callable

import numpy as np

from clika_core.backend import Array, invalid
from clika_cpu.kernels.ml import ml_kernel
from clika_cpu.kernels.ml.scores import both_classes, class_labels, feature_rows, matrix, score_transform


def _affine(coefficients: tuple[float, ...], intercepts: tuple[float, ...], targets: int) -> Callable[[Array], Array]:
    weights = matrix(coefficients, targets, "coefficients")
    if len(intercepts) not in (0, targets):
        raise invalid(f"intercepts must have {targets} entries, found {len(intercepts)}")
    bias = np.array(intercepts or 0, np.float32)
    return lambda x: (feature_rows(x, weights.shape[1]) @ weights.T + bias).astype(np.float32, copy=False)


@ml_kernel("LinearRegressor", factory=True)
def linear_regressor(
    *,
    coefficients: tuple[float, ...],
    intercepts: tuple[float, ...] = (),
    targets: int = 1,
    post_transform: str = "NONE",
) -> Callable[[Array], Array]:
    affine, transform = _affine(coefficients, intercepts, targets), score_transform(post_transform)
    return lambda x: transform(affine(x))


@ml_kernel("LinearClassifier", factory=True)
def linear_classifier(
    *,
    coefficients: tuple[float, ...],
    intercepts: tuple[float, ...] = (),
    classlabels_strings: tuple[str, ...] = (),
    classlabels_ints: tuple[int, ...] = (),
    post_transform: str = "NONE",
    multi_class: int = 0,  # tells how the model was trained; post_transform carries the consequence
) -> Callable[[Array], tuple[Array, Array]]:
    labels, transform = class_labels(classlabels_strings, classlabels_ints), score_transform(post_transform)
    one_margin = _affine(coefficients, intercepts, 1) if len(labels) == 2 and len(intercepts) == 1 else None
    affine = one_margin or _affine(coefficients, intercepts, len(labels))

    def classify(x: Array) -> tuple[Array, Array]:
        scores = both_classes(affine(x)[:, 0], is_probability=False) if one_margin else affine(x)
        return labels[scores.argmax(axis=1)], transform(scores)

    return classify
