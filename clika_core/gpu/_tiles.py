"""Generates matrix products and implicit-GEMM convolutions for a GPU: tiles that are staged in local memory."""

from __future__ import annotations

import itertools

import attrs

from clika_core.gpu._operands import Product
from clika_core.gpu._scalars import c_type, cast, multiply_add, operation
from clika_core.gpu._source import Source, each_point, least
from clika_core.gpu._steps import Launch
from clika_core.gpu._target import Target
from clika_core.loops import Dim, View, dims

#: Each thread adds up a square of this many rows and columns in registers.
SIDE = 4
#: Rows of padding, which spread a column of the left tile over the banks of local memory.
SKEW = 4
#: A product with too few tiles to fill the device is also split along its depth, into shares no shorter than this.
SHORTEST_SHARE = 128
MOST_SHARES = 16


@attrs.frozen
class Tile:
    threads: int
    columns: int
    depth: int

    @property
    def rows(self) -> int:
        return self.threads * SIDE * SIDE // self.columns

    @classmethod
    def choose(cls, product: Product, target: Target) -> Tile:
        """The largest that the device's limits allow, and no wider than the product."""
        wanted = next((n for n in (16, 32) if dims.at_most(product.columns, n)), 64)
        threads = target.threads
        while True:
            tile = cls(threads, min(wanted, SIDE * threads), min(16, threads))
            needed = tile.depth * (tile.rows + SKEW + tile.columns) * product.dtype.itemsize
            if threads == 1 or needed <= target.local_memory:
                return tile
            threads //= 2


def generate_tiled(product: Product, target: Target) -> list[Launch]:
    return TiledProduct(product, target).generate()


class TiledProduct:
    def __init__(self, product: Product, target: Target) -> None:
        self._product, self._target, self._kind = product, target, c_type(product.dtype)
        self._tile = tile = Tile.choose(product, target)
        self._s = Source(target, product.name, tile.threads)
        self._panels = product.panels(tile.columns, product.right.dtype)
        self._grid = (product.batch, dims.ceildiv(product.rows, tile.rows), dims.ceildiv(product.columns, tile.columns))
        to_fill = 2 * target.compute_units // dims.product(self._grid)
        possible = dims.minimum(product.depth // SHORTEST_SHARE, MOST_SHARES)
        self._shares = dims.maximum(dims.minimum(to_fill, possible), 1)
        self._is_split: Dim = dims.minimum(self._shares - 1, 1)
        self._partials = View.new(product.dtype, (self._shares * self._is_split, *product.kernel.shape))

    def generate(self) -> list[Launch]:
        s, tile, product = self._s, self._tile, self._product
        s.groups = self._shares * dims.product(self._grid)
        s.line(f"LOCAL {self._kind} left[{tile.depth}][{tile.rows + SKEW}];")
        s.line(f"LOCAL {self._kind} right[{tile.depth}][{tile.columns}];")
        s.line(f"{self._kind} sums[{SIDE}][{SIDE}] = {{{{0}}}};")
        self._share, self._batch, self._row_tile, self._panel = s.digits("GROUP", (self._shares, *self._grid))
        self._own_row = s.let(f"THREAD / {tile.columns // SIDE} * {SIDE}")
        self._own_column = s.let(f"THREAD % {tile.columns // SIDE} * {SIDE}")
        length = s.size(dims.ceildiv(dims.ceildiv(product.depth, tile.depth), self._shares) * tile.depth)
        start = s.let(f"{self._share} * {length}")
        self._stop = s.let(least(f"{start} + {length}", s.size(product.depth)))
        self._accumulate(start)
        self._write()
        return [s.finish()] if self._is_split == 0 else [s.finish(), self._join_shares()]

    def _accumulate(self, start: str) -> None:
        """The next tiles travel from global memory to registers while the present ones are multiplied."""
        s, tile, product = self._s, self._tile, self._product
        row_offsets = [f"THREAD / {tile.depth} + {n}" for n in range(0, tile.rows, tile.threads // tile.depth)]
        last = s.size(product.rows - 1)
        self._rows = [
            product.row(s, self._batch, s.let(least(f"{self._row_tile} * {tile.rows} + {offset}", last)))
            for offset in row_offsets
        ]
        self._cells = [
            (s.let(f"(THREAD + {n}) / {tile.columns}"), s.let(f"(THREAD + {n}) % {tile.columns}"))
            for n in range(0, tile.depth * tile.columns, tile.threads)
        ]
        homes = [f"left[THREAD % {tile.depth}][{offset}]" for offset in row_offsets]
        homes += [f"right[{k}][{column}]" for k, column in self._cells]
        waiting = [s.let(value, self._kind) for value in self._fetch(start)]
        with s.loop(self._stop, start, tile.depth) as k:
            for home, value in zip(homes, waiting, strict=True):
                s.line(f"{home} = {value};")
            s.line("BARRIER;")
            for name, value in zip(waiting, self._fetch(s.let(f"{k} + {tile.depth}")), strict=True):
                s.line(f"{name} = {value};")
            self._multiply()
            s.line("BARRIER;")

    def _fetch(self, first: str) -> list[str]:
        """This thread's part of the two tiles that start at the depth `first`; zeros past the end."""
        s, product = self._s, self._product
        k = s.let(f"{first} + THREAD % {self._tile.depth}")
        tap, channel = s.digits(k, (product.taps, dims.maximum(product.channels, 1)))
        tap_place = product.tap(s, tap)
        lefts = [product.element(s, row, tap_place, channel, product.inside(s, row, tap_place)) for row in self._rows]
        values = [f"{k} < {self._stop} ? {element} : 0" for element in lefts]
        for depth, column in self._cells:
            k = s.let(f"{first} + {depth}")
            values.append(f"{k} < {self._stop} ? {self._right(k, column)} : 0")
        return values

    def _right(self, k: str, column: str) -> str:
        s, product = self._s, self._product
        if self._panels is not None:
            element = s.element(self._panels, [self._batch, self._panel, k, column])
        else:
            column = s.let(least(f"{self._panel} * {self._tile.columns} + {column}", s.size(product.columns - 1)))
            element = s.element(product.right, [self._batch, k, column])
        return cast(element, product.right.dtype, product.dtype)

    def _multiply(self) -> None:
        s = self._s
        with s.loop(self._tile.depth, unroll=True) as k:
            lefts = [s.let(f"left[{k}][{self._own_row} + {i}]", self._kind) for i in range(SIDE)]
            rights = [s.let(f"right[{k}][{self._own_column} + {j}]", self._kind) for j in range(SIDE)]
            for i, j in itertools.product(range(SIDE), repeat=2):
                s.line(f"sums[{i}][{j}] = {multiply_add(self._product.dtype, lefts[i], rights[j], f'sums[{i}][{j}]')};")

    def _write(self) -> None:
        s, tile, product = self._s, self._tile, self._product
        with s.loop(SIDE, unroll=True) as i:
            row = s.let(f"{self._row_tile} * {tile.rows} + {self._own_row} + {i}")
            outer, first = product.coordinates(s, self._batch, row)
            with s.loop(SIDE, unroll=True) as j:
                column = s.let(f"{self._panel} * {tile.columns} + {self._own_column} + {j}")
                with s.block(f"if ({row} < {s.size(product.rows)} && {column} < {s.size(product.columns)})"):
                    self._write_one([*outer, s.let(f"{first} + {column}")], f"sums[{i}][{j}]")

    def _write_one(self, at: list[str], total: str) -> None:
        s = self._s
        if self._is_split != 0:
            with s.block(f"if ({s.size(self._is_split)})"):
                s.line(f"{s.element(self._partials, [self._share, *at], written=True)} = {total};")
        if self._is_split != 1:
            with s.block(f"if (!{s.size(self._is_split)})"):
                self._product.finish(s, at, total)

    def _join_shares(self) -> Launch:
        s, product = Source(self._target, self._product.name), self._product
        with each_point(s, product.kernel.shape) as at:
            total = s.let("0", self._kind)
            with s.loop(s.size(self._shares)) as share:
                s.line(
                    f"{total} = {operation('add', product.dtype, [total, s.element(self._partials, [share, *at])])};"
                )
            product.finish(s, at, total)
        s.groups = s.groups * self._is_split
        return s.finish()
