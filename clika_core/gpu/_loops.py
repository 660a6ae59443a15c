"""Generates elementwise kernels and reductions: norms, softmax, gathers, resizing and copies are all of this kind."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from clika_core.gpu._scalars import c_type, identity, operation
from clika_core.gpu._source import Point, Source, each_point, least
from clika_core.gpu._steps import Launch
from clika_core.gpu._target import Target
from clika_core.loops import REDUCTIONS, Dim, Expr, Loop, canonical, dims, strides_in, walk

#: A thread adds this many terms at a time before its total sees them, which keeps long float sums accurate.
SUM_BLOCK = 512
#: Neighbouring rows that a work-group takes when those, and not a row's elements, are adjacent in memory.
ADJACENT_ROWS = 32
#: Each array in local memory starts at a multiple of this many bytes.
LOCAL_ALIGNMENT = 16


def generate_loop(loop: Loop, target: Target) -> Launch:
    has_reductions = bool(_passes(loop))
    if has_reductions or loop.collapsed:
        return _Rows(canonical(loop), target).generate()
    loop = canonical(Loop(shape=loop.shape, stores=loop.stores))
    s = Source(target, "map")
    with each_point(s, loop.shape) as at:
        Point(s, at).store(loop.stores)
    return s.finish()


def _passes(loop: Loop) -> list[list[Expr]]:
    """The reductions, in groups that need only the results of earlier groups."""
    levels: dict[Expr, int] = {}
    passes: dict[int, list[Expr]] = {}
    for node in walk(loop.expressions()):
        levels[node] = max((levels[arg] for arg in node.args), default=0) + (node.op in REDUCTIONS)
        if node.op in REDUCTIONS:
            passes.setdefault(levels[node], []).append(node)
    return [passes[level] for level in sorted(passes)]


def _threads_that_fit(loop: Loop, target: Target) -> int:
    """Each thread takes a word of local memory for each type that is reduced."""
    kinds = {node.dtype for node in walk(loop.expressions()) if node.op in REDUCTIONS}
    threads = 1 if target.vector_width else target.threads
    while threads > 1 and sum(max(threads * dtype.itemsize, LOCAL_ALIGNMENT) for dtype in kinds) > target.local_memory:
        threads //= 2
    return threads


class _Rows:
    """Several threads, the lanes, share each row, and join their results through local memory."""

    def __init__(self, loop: Loop, target: Target) -> None:
        kept = len(loop.shape) - len(loop.reduced)
        self._loop, self._outer, self._inner = loop, loop.shape[:kept], loop.shape[kept:]
        self._length = dims.product(self._inner)
        self._s = s = Source(target, "reduce", _threads_that_fit(loop, target))
        across = self._rows_are_adjacent()
        most = max(s.threads // ADJACENT_ROWS, 1) if across else s.threads
        self._lanes = min(most, 1 << (max(dims.nominal(self._length, 512) // 4, 1).bit_length() - 1))
        self._rows = s.threads // self._lanes
        #: From one lane of a row to the next, in threads.
        self._gap = self._rows if across else 1
        self._lane = s.let(f"THREAD / {self._rows}" if across else f"THREAD % {self._lanes}")
        self._row = s.let(f"GROUP * {self._rows} + THREAD {f'% {self._rows}' if across else f'/ {self._lanes}'}")
        self._known: dict[Expr, str] = {}
        self._scratch: dict[str, str] = {}

    def generate(self) -> Launch:
        s, loop, count = self._s, self._loop, dims.product(self._outer)
        s.groups = dims.ceildiv(count, self._rows)
        # A thread past the last row repeats that row, as it must still come to every barrier.
        self._at = s.digits(s.let(least(self._row, s.size(count - 1))), self._outer)
        for reductions in _passes(loop):
            self._reduce(reductions)
        with s.block(f"if ({self._row} < {s.size(count)}{f' && {self._lane} == 0' if loop.collapsed else ''})"):
            if loop.collapsed:
                Point(s, self._at + ["0"] * len(self._inner), self._known).store(loop.stores)
            else:
                with self._elements("0", s.size(self._length)) as point:
                    point.store(loop.stores)
        return s.finish()

    def _rows_are_adjacent(self) -> bool:
        last, views = len(self._outer) - 1, strides_in(self._loop.stores)
        lead = next((view for view in views if self._inner and view.varies(last) and view.varies(-1)), None)
        return lead is not None and _step(lead.axes[last][-1].stride) < _step(lead.axes[-1][-1].stride)

    @contextlib.contextmanager
    def _elements(self, start: str, stop: str) -> Iterator[Point]:
        with self._s.loop(stop, f"{start} + {self._lane}", self._lanes) as i:
            yield Point(self._s, self._at + self._s.digits(i, self._inner), self._known)

    def _reduce(self, reductions: Sequence[Expr]) -> None:
        s, block, length = self._s, SUM_BLOCK * self._lanes, self._s.size(self._length)
        if dims.at_most(self._length, block):
            totals = self._over(reductions, "0", length)
        else:
            totals = self._start(reductions)
            with s.loop(length, step=block) as start:
                parts = self._over(reductions, start, s.let(least(f"{start} + {block}", length)))
                self._add(reductions, totals, parts)
        if self._lanes > 1:
            for node, total in zip(reductions, totals, strict=True):
                self._join_lanes(node, total)
        self._known.update(zip(reductions, totals, strict=True))

    def _over(self, reductions: Sequence[Expr], start: str, stop: str) -> list[str]:
        totals = self._start(reductions)
        with self._elements(start, stop) as point:
            self._add(reductions, totals, [point.value(node.args[0]) for node in reductions])
        return totals

    def _start(self, reductions: Sequence[Expr]) -> list[str]:
        return [self._s.let(identity(REDUCTIONS[node.op], node.dtype), c_type(node.dtype)) for node in reductions]

    def _add(self, reductions: Sequence[Expr], totals: Sequence[str], terms: Sequence[str]) -> None:
        for node, total, term in zip(reductions, totals, terms, strict=True):
            self._s.line(f"{total} = {operation(REDUCTIONS[node.op], node.dtype, [total, term])};")

    def _join_lanes(self, node: Expr, total: str) -> None:
        s, kind = self._s, c_type(node.dtype)
        if kind not in self._scratch:
            self._scratch[kind] = s.new_name()
            s.line(f"LOCAL {kind} {self._scratch[kind]}[{s.threads}];")
        scratch = self._scratch[kind]
        s.line(f"{scratch}[THREAD] = {total};")
        s.line("BARRIER;")
        with s.block(f"for (int reach = {self._lanes // 2}; reach > 0; reach /= 2)"):
            with s.block(f"if ({self._lane} < reach)"):
                self._add([node], [f"{scratch}[THREAD]"], [f"{scratch}[THREAD + reach * {self._gap}]"])
            s.line("BARRIER;")
        s.line(f"{total} = {scratch}[THREAD - {self._lane} * {self._gap}];")
        s.line("BARRIER;")


def _step(stride: Dim) -> int:
    return abs(dims.nominal(stride))
