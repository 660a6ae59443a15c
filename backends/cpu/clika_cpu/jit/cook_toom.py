"""The matrices of Winograd's convolution, which gives `outputs` results of a `taps`-long filter in fewer products."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import attrs
import numpy as np

from clika_core.backend import Array
from clika_cpu.jit.codegen.values import Value

#: By the number of products. Each point but 0 also stands negated; those near 1 keep the rounding error small.
_POINTS = {1: (), 4: (1.0,), 6: (0.625, 1.5), 8: (0.5, 1.0, 2.0), 10: (0.375, 0.75, 1.25, 2.5)}
LONGEST_WHOLE = 7


@attrs.frozen
class CookToom:
    """A longer filter is cut into `pieces` of that many taps, whose products add up like those of more channels."""

    outputs: int
    taps: int
    pieces: int = 1

    @classmethod
    def direct(cls, taps: int) -> CookToom:
        """No transform: each tap is a piece."""
        return cls(1, 1, taps)

    @classmethod
    def choices(cls, taps: int, most_products: int) -> list[CookToom]:
        cuts = [(-(-taps // pieces), pieces) for pieces in range(1, 2 if taps <= LONGEST_WHOLE else taps // 3 + 1)]
        return [cls(n - each + 1, each, pieces) for each, pieces in cuts for n in _POINTS if each < n <= most_products]

    @property
    def products(self) -> int:
        return self.outputs + self.taps - 1

    def filter_matrix(self) -> Array:
        points = _points(self.products)
        scales = [np.prod([a - b for b in points if b != a]) for a in points]
        return _powers(points, self.taps) / np.array([*scales, 1.0])[:, None]

    def transform_inputs(self, x: Sequence[Value]) -> list[Value]:
        """A point and its negation share the sums of their even and of their odd terms."""
        points = _points(self.products)
        if not points:
            return list(x)
        results = [_dot(_roots_polynomial(points[1:]), x)]
        for point in points[1::2]:
            row = _roots_polynomial([other for other in points if other != point])
            even, odd = _dot(row[::2], x[::2]), _dot(row[1::2], x[1::2])
            results += [even + odd, even - odd]
        return [*results, _dot(_roots_polynomial(points), x)]

    def transform_outputs(self, y: Sequence[Value]) -> list[Value]:
        points = _points(self.products)[1::2]
        if not points:
            return list(y)
        pairs = list(zip(y[1:-1:2], y[2:-1:2], strict=True))
        parities = [a + b for a, b in pairs], [a - b for a, b in pairs]
        return [
            _dot([i == 0, i == self.outputs - 1, *(p**i for p in points)], [y[0], y[-1], *parities[i % 2]])
            for i in range(self.outputs)
        ]


@functools.cache
def _points(products: int) -> list[float]:
    """All but the last point, which is infinity."""
    return [0.0, *(sign * point for point in _POINTS[products] for sign in (1, -1))] if products > 1 else []


def _powers(points: Sequence[float], count: int) -> Array:
    return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])


def _roots_polynomial(roots: Sequence[float]) -> list[float]:
    return np.poly(roots)[::-1].tolist()


def _dot(coefficients: Sequence[float], values: Sequence[Value]) -> Value:
    terms = sorted(((c, v) for c, v in zip(coefficients, values, strict=False) if c), key=lambda term: term[0] != 1)
    (scale, first), *others = terms
    total = first if scale == 1 else first * float(scale)
    for scale, value in others:
        total = total + value if scale == 1 else total - value if scale == -1 else total.f.fma(value, scale, total)
    return total
