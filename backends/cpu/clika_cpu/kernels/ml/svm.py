"""Support vector machines, in LIBSVM's layout."""

from collections.abc import Callable

import numpy as np

from clika_core.backend import Array, invalid
from clika_cpu.kernels.activations import sigmoid
from clika_cpu.kernels.arguments import require_choice
from clika_cpu.kernels.ml import ml_kernel
from clika_cpu.kernels.ml.scores import both_classes, class_labels, feature_rows, matrix, score_transform

Floats = tuple[float, ...]

# LIBSVM's settings for pairwise coupling. A model's probabilities are those at which its iteration stops.
SMALLEST_PROBABILITY = 1e-7
COUPLING_TOLERANCE = 0.005
COUPLING_ROUNDS = 100


def _similarity(vectors: Array, kernel_type: str, kernel_params: Floats) -> Callable[[Array], Array]:
    """The function from an input to the kernel's values [rows, vectors]."""
    require_choice("kernel_type", kernel_type, ("LINEAR", "POLY", "RBF", "SIGMOID"))
    if len(kernel_params) not in (0, 3):
        raise invalid(f"kernel_params must be gamma, coef0 and degree, found {list(kernel_params)}")
    gamma, coef0, degree = kernel_params or (0.0, 0.0, 0.0)
    # Distances come from differences of products, which cancel too much for float32.
    vectors = vectors.astype(np.float64)
    squared_lengths = np.vecdot(vectors, vectors)

    def similarity(x: Array) -> Array:
        rows = feature_rows(x, vectors.shape[1]).astype(np.float64)
        products = rows @ vectors.T
        if kernel_type == "POLY":
            return (gamma * products + coef0) ** degree
        if kernel_type == "SIGMOID":
            return np.tanh(gamma * products + coef0)
        if kernel_type == "RBF":
            return np.exp(-gamma * (np.vecdot(rows, rows)[:, None] - 2 * products + squared_lengths))
        return products

    return similarity


def _counted(values: Floats, count: int, name: str) -> Array:
    if len(values) != count:
        raise invalid(f"{name} must have {count} entries, found {len(values)}")
    return np.array(values)


@ml_kernel("SVMRegressor", factory=True)
def svm_regressor(
    *,
    coefficients: Floats,
    rho: Floats,
    support_vectors: Floats = (),
    n_supports: int = 0,
    kernel_type: str = "LINEAR",
    kernel_params: Floats = (),
    one_class: int = 0,
    post_transform: str = "NONE",
) -> Callable[[Array], Array]:
    transform, bias = score_transform(post_transform), _counted(rho, 1, "rho")
    if n_supports:
        similarity = _similarity(matrix(support_vectors, n_supports, "support_vectors"), kernel_type, kernel_params)
        weights = _counted(coefficients, n_supports, "coefficients")
    else:
        similarity, weights = _similarity(matrix(coefficients, 1, "coefficients"), "LINEAR", ()), np.ones(1)

    def regress(x: Array) -> Array:
        scores = similarity(x) @ weights[:, None] + bias
        return (np.where(scores > 0, 1, -1) if one_class else transform(scores)).astype(np.float32)

    return regress


@ml_kernel("SVMClassifier", factory=True)
def svm_classifier(
    *,
    coefficients: Floats,
    rho: Floats,
    classlabels_strings: tuple[str, ...] = (),
    classlabels_ints: tuple[int, ...] = (),
    support_vectors: Floats = (),
    vectors_per_class: tuple[int, ...] = (),
    kernel_type: str = "LINEAR",
    kernel_params: Floats = (),
    prob_a: Floats = (),
    prob_b: Floats = (),
    post_transform: str = "NONE",
) -> Callable[[Array], tuple[Array, Array]]:
    labels, transform = class_labels(classlabels_strings, classlabels_ints), score_transform(post_transform)
    if sum(vectors_per_class):
        vectors = matrix(support_vectors, sum(vectors_per_class), "support_vectors")
        similarity = _similarity(vectors, kernel_type, kernel_params)
        decide = _one_against_one(len(labels), coefficients, rho, vectors_per_class, prob_a, prob_b)
    else:
        similarity = _similarity(matrix(coefficients, len(labels), "coefficients"), "LINEAR", ())
        decide = _one_against_rest(rho)

    def classify(x: Array) -> tuple[Array, Array]:
        votes, scores = decide(similarity(x))
        return labels[votes.argmax(axis=1)], transform(scores).astype(np.float32)

    return classify


def _one_against_rest(rho: Floats) -> Callable[[Array], tuple[Array, Array]]:
    if not rho:
        raise invalid("rho must have at least one entry")
    return lambda products: (products, products + rho[0])


def _one_against_one(
    classes: int, coefficients: Floats, rho: Floats, vectors_per_class: tuple[int, ...], prob_a: Floats, prob_b: Floats
) -> Callable[[Array], tuple[Array, Array]]:
    """The function from the kernel's values to the votes and scores of one classifier for each pair of classes."""
    ends = np.cumsum(_counted(vectors_per_class, classes, "vectors_per_class"))
    if min(vectors_per_class) < 0:
        raise invalid(f"vectors_per_class must not be negative, but is {list(vectors_per_class)}")
    bias = _counted(rho, classes * (classes - 1) // 2, "rho")
    duals = _counted(coefficients, (classes - 1) * int(ends[-1]), "coefficients").reshape(classes - 1, ends[-1])
    slope, shift = (_counted(p, len(bias) if prob_a else 0, "prob_a and prob_b") for p in (prob_a, prob_b))
    first, second = np.triu_indices(classes, 1)

    def decide(similarities: Array) -> tuple[Array, Array]:
        # against[:, i, j] is what the vectors of class i say about its j-th rival.
        blocks = zip(np.split(similarities, ends[:-1], axis=1), np.split(duals, ends[:-1], axis=1), strict=True)
        against = np.stack([block @ weights.T for block, weights in blocks], axis=1)
        margins = against[:, first, second - 1] + against[:, second, first] + bias
        wins = np.zeros((len(margins), classes, classes))
        wins[:, first, second], wins[:, second, first] = margins > 0, margins <= 0
        votes = wins.sum(axis=2)
        if prob_a:
            chance = sigmoid(-(margins * slope + shift)).clip(SMALLEST_PROBABILITY, 1 - SMALLEST_PROBABILITY)
            wins[:, first, second], wins[:, second, first] = chance, 1 - chance
            return votes, _couple(wins)
        return votes, both_classes(margins[:, 0], is_probability=False) if classes == 2 else margins

    return decide


def _couple(wins: Array) -> Array:
    """Class probabilities from the chances [rows, i, j] that class i beats class j.

    This is the second method of Wu, Lin and Weng (2004): coordinate descent on p'Qp over the simplex.
    """
    count, classes, _ = wins.shape
    losses = wins.transpose(0, 2, 1)
    q = -wins * losses
    q[:, range(classes), range(classes)] = np.square(losses).sum(axis=2)
    probabilities = np.full((count, classes), 1 / classes)

    def imbalance(p: Array, q: Array) -> Array:
        gradient = np.vecdot(q, p[:, None])
        return np.vecdot(p, gradient)[:, None] - gradient

    for _ in range(COUPLING_ROUNDS):
        unsettled = np.abs(imbalance(probabilities, q)).max(axis=1) >= COUPLING_TOLERANCE / classes
        if not unsettled.any():
            break
        p, active = probabilities[unsettled], q[unsettled]
        for i in range(classes):
            p[:, i] += imbalance(p, active)[:, i] / active[:, i, i]
            p /= p.sum(axis=1, keepdims=True)
        probabilities[unsettled] = p
    return probabilities
