"""Generates matrix products and convolutions for OpenCL on a CPU, where local memory and barriers only cost time.

Each work-item adds up a few rows of one panel of columns in vector registers. No vector is passed to a built-in
function: on some CPUs, PoCL's library and its compiler disagree about how that is done.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from clika_core.gpu._operands import Place, Product
from clika_core.gpu._scalars import c_type, cast
from clika_core.gpu._source import Source, each_point, least
from clika_core.gpu._steps import Launch
from clika_core.gpu._target import Target
from clika_core.loops import View, dims

# Twelve sums, two vectors of the right operand and a broadcast fit in the 16 registers of AVX2.
ROWS, VECTORS = 6, 2


def generate_vectorized(product: Product, target: Target) -> list[Launch]:
    lanes = max(target.vector_width * 4 // product.dtype.itemsize, 2)
    if (panels := product.panels(lanes * VECTORS, product.dtype)) is not None:
        return [_VectorProduct(product, panels, lanes, target).generate()]
    shape = (product.batch, dims.ceildiv(product.columns, lanes * VECTORS), product.depth, lanes * VECTORS)
    panels = View.new(product.dtype, shape)
    return [_pack(product, panels, target), _VectorProduct(product, panels, lanes, target).generate()]


def _pack(product: Product, panels: View, target: Target) -> Launch:
    """Copies a right operand that is no weight into panels. Its last column fills up the last panel."""
    s, width = Source(target, product.name), panels.shape[-1]
    with each_point(s, panels.shape[:-1]) as (batch, panel, k), s.loop(s.size(width)) as lane:
        column = s.let(least(f"{panel} * {width} + {lane}", s.size(product.columns - 1)))
        value = cast(s.element(product.right, [batch, k, column]), product.right.dtype, panels.dtype)
        s.line(f"{s.element(panels, [batch, panel, k, lane], written=True)} = {value};")
    return s.finish()


class _VectorProduct:
    def __init__(self, product: Product, panels: View, lanes: int, target: Target) -> None:
        self._product, self._panels, self._lanes = product, panels, lanes
        self._s = Source(target, product.name)
        self._vector = f"{ {'float32': 'float', 'float64': 'double', 'int32': 'int'}[product.dtype.name] }{lanes}"
        self._height = next((n for n in range(1, ROWS) if product.rows == n), ROWS)

    def generate(self) -> Launch:
        s, product = self._s, self._product
        # Successive work-items share a panel, which so stays in the cache.
        grid = (product.batch, self._panels.shape[1], dims.ceildiv(product.rows, self._height))
        s.groups = dims.product(grid)
        self._batch, self._panel, tile = s.digits("GROUP", grid)
        first, last = s.let(f"{tile} * {self._height}"), s.size(product.rows - 1)
        rows = [product.row(s, self._batch, s.let(least(f"{first} + {i}", last))) for i in range(self._height)]
        self._sums = [[s.let("0", self._vector) for _ in range(VECTORS)] for _ in rows]
        with s.loop(product.taps) as tap:
            place = product.tap(s, tap)
            conditions = [product.inside(s, row, place) for row in rows]
            if conditions[0] == "1":
                self._over_channels(rows, tap, place, conditions)
            else:
                conditions = [s.let(condition, "int") for condition in conditions]
                with s.block(f"if ({' & '.join(conditions)})"):
                    self._over_channels(rows, tap, place, ["1"] * len(rows))
                with s.block("else"):
                    self._over_channels(rows, tap, place, conditions)
        self._write(first)
        return s.finish()

    def _over_channels(self, rows: Sequence[Place], tap: str, place: Place, conditions: Sequence[str]) -> None:
        s, product, channels = self._s, self._product, self._s.size(self._product.channels)
        with s.loop(channels) as channel:
            start = s.element(self._panels, [self._batch, self._panel, f"({tap} * {channels} + {channel})", "0"])
            loads = (f"((GLOBAL const {self._vector}*)&{start})[{j}]" for j in range(VECTORS))
            rights = [s.let(load, self._vector) for load in loads]
            for row, condition, sums in zip(rows, conditions, self._sums, strict=True):
                left = s.let(product.element(s, row, place, channel, condition), c_type(product.dtype))
                for total, right in zip(sums, rights, strict=True):
                    s.line(f"{total} += {left} * {right};")

    def _write(self, first_row: str) -> None:
        s, product, width = self._s, self._product, self._lanes * VECTORS
        vectors, numbers = f"vectors[{self._height}][{VECTORS}]", f"at[{self._height}][{width}]"
        s.line(f"union {{ {self._vector} {vectors}; {c_type(product.dtype)} {numbers}; }} sums;")
        for i, j in itertools.product(range(self._height), range(VECTORS)):
            s.line(f"sums.vectors[{i}][{j}] = {self._sums[i][j]};")
        height = s.let(least(f"{s.size(product.rows)} - {first_row}", str(self._height)))
        is_whole = dims.exact_quotient(product.columns, width) is not None
        count = width if is_whole else s.let(least(f"{s.size(product.columns)} - {self._panel} * {width}", str(width)))
        with s.loop(height) as row:
            outer, first = product.coordinates(s, self._batch, s.let(f"{first_row} + {row}"))
            with s.loop(count) as column:
                product.finish(
                    s, [*outer, s.let(f"{first} + {self._panel} * {width} + {column}")], f"sums.at[{row}][{column}]"
                )
