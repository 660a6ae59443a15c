"""Print the coefficients in clika_cpu/jit/codegen/functions.py, each set fitted for the least worst relative error."""

import math

import numpy as np


def fit(t, y, above, below=0, care=1.0):
    """y as P(t) / Q(t) with Q(0) = 1: linearised least squares, reweighted towards the worst points."""
    weights, denominator, unit = np.ones_like(t), np.ones_like(t), np.abs(t).max()
    powers = np.vander(t / unit, max(above, below) + 1, increasing=True)
    system = np.hstack([powers[:, : above + 1], -y[:, None] * powers[:, 1 : below + 1]])
    for _ in range(300):
        rows = care * np.sqrt(weights) / (y * denominator)
        solution = np.linalg.lstsq(system * rows[:, None], y * rows, rcond=None)[0]
        p, q = solution[: above + 1], np.r_[1, solution[above + 1 :]]
        denominator = powers[:, : below + 1] @ q
        errors = care * np.abs(powers[:, : above + 1] @ p / denominator / y - 1)
        weights *= np.sqrt(errors) + 1e-12
        weights /= weights.max()
    return [[float(f"{c / unit**i:.9e}") for i, c in enumerate(part)] for part in (p, q)], errors.max()


def points(low, high):
    return (low + high) / 2 + (high - low) / 2 * np.cos(np.pi * (np.arange(4000) + 0.5) / 4000)


if __name__ == "__main__":
    r = points(-0.3466, 0.3466)
    print("(exp(r) - 1) / r", *fit(r, np.expm1(r) / r, 4))
    x = points(0, 3.9)
    print("erf(x) / x", *fit(x * x, np.vectorize(math.erf)(x) / x, 5, 5))
    x = points(0, 5)
    tail = np.vectorize(math.erfc)(x)
    print("-log(erfc(x)) / x", *fit(x, -np.log(tail) / x, 7, care=-np.log(tail) * np.maximum(tail, 3e-4)))
    x = points(0, 9)
    print("tanh(x) / x", *fit(x * x, np.tanh(x) / x, 4, 4))
    x = points(0, np.pi / 2)
    print("sin(x) / x", *fit(x * x, np.sin(x) / x, 4))
