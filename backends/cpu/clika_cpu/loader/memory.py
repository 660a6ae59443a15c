"""Memory for arenas, outputs and packed weights. Fresh pages are slow, so blocks are reused."""

from __future__ import annotations

import contextlib
import math
import mmap
import weakref
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from clika_core.backend import Array
from clika_cpu.loader.code import anonymous_pages

HUGE_PAGE = 2 << 20
SLAB_BYTES = 32 << 20
#: Smaller outputs come straight from numpy, whose allocator keeps them warm.
REUSED_BYTES = 64 << 10
#: The runs after which memory that none of them needed is given back.
PATIENCE = 16


def _block(size: int, *, huge_from: int = 0) -> Array:
    """Zeroed bytes that start on a huge page's boundary."""
    pages = anonymous_pages(size + 2 * HUGE_PAGE)
    whole = np.frombuffer(pages, np.uint8)
    skip = -whole.ctypes.data % HUGE_PAGE
    if size - huge_from >= HUGE_PAGE // 2:
        with contextlib.suppress(AttributeError, OSError):
            pages.madvise(mmap.MADV_HUGEPAGE, skip)
    return whole[skip : skip + size]


class _Slabs:
    """Weights lie side by side in large blocks, each of which is freed with the last weight in it."""

    def __init__(self) -> None:
        self._rest: list[tuple[weakref.ref[Array], int, int]] = []

    def zeros(self, shape: Sequence[int], dtype: np.dtype) -> Array:
        size = math.prod(shape) * dtype.itemsize
        if size < REUSED_BYTES:
            small = np.zeros(size + 64, np.uint8)
            return small[-small.ctypes.data % 64 :][:size].view(dtype).reshape(shape)
        whole, start, end = None, 0, 0
        with contextlib.suppress(IndexError):
            reference, start, end = self._rest.pop()
            whole = reference()
        if whole is None or start + size > end:
            block = _block(max(size, SLAB_BYTES))
            whole = block.base
            assert isinstance(whole, np.ndarray)
            start = block.ctypes.data - whole.ctypes.data
            end = start + len(block)
        self._rest.append((weakref.ref(whole), start + -(-size // 64) * 64, end))
        return whole[start : start + size].view(dtype).reshape(shape)


weight_zeros = _Slabs().zeros


class _Lease(np.ndarray):
    """The base of a large output. It hands its pages back when the last view of them dies."""

    home: tuple[weakref.ref[Memory], Any]

    def __del__(self) -> None:
        # A caller's own view of this base is a `_Lease` too, but has no home.
        if hasattr(self, "home") and (memory := self.home[0]()) is not None:
            memory.take_back(self.home[1])


class Memory:
    """The arenas and spare output blocks of one graph. Each run in progress holds an arena of its own."""

    def __init__(self) -> None:
        self.arenas: list[Array] = []
        self.spare: dict[int, list[Any]] = {}
        self.programs = 0
        #: The most arena bytes asked for since the last review, and the calls left until the next.
        self.peak = self.countdown = 0
        self._earlier_peak = 0
        #: How often each size of block was asked for, since the last review and in the period before it.
        self._wanted: dict[int, int] = defaultdict(int)
        self._earlier_wanted: dict[int, int] = {}

    def take_arena(self, size: int, scratch: int) -> Array:
        try:
            if len(arena := self.arenas.pop()) >= size:
                return arena
            del arena  # Before a larger one is made.
        except IndexError:
            pass
        return self.new_arena(size, scratch)

    def give_back(self, arena: Array, needed: int) -> None:
        self.arenas.append(arena)
        if needed > self.peak:
            self.raise_peak(needed)
        self.countdown -= 1
        if self.countdown < 0:
            self.review()

    def new_arena(self, size: int, scratch: int) -> Array:
        """With room to spare, since sizes often grow a little from run to run."""
        return _block(size + (size - scratch) // 4, huge_from=scratch)

    def output(self, shape: Sequence[int], dtype: np.dtype, size: int) -> Array:
        if size < REUSED_BYTES:
            return np.empty(shape, dtype)
        step = 1 << (size.bit_length() - 3)
        capacity = -(-size // step) * step
        self._wanted[capacity] += 1
        try:
            pages = self.spare[capacity].pop()
        except LookupError:
            pages = anonymous_pages(capacity)
        lease = _Lease(capacity, np.uint8, pages)
        lease.home = weakref.ref(self), pages
        return np.ndarray(shape, dtype, lease)

    def take_back(self, pages: Any) -> None:
        """Beyond a modest amount, blocks are kept only in step with the demand for them."""
        capacity = len(pages)
        spare = self.spare.setdefault(capacity, [])
        demand = self._wanted.get(capacity, 0) + self._earlier_wanted.get(capacity, 0)
        if len(spare) < max(SLAB_BYTES // capacity, demand // 4):
            spare.append(pages)

    def raise_peak(self, size: int) -> None:
        """An arena far above the usual goes at once, and is kept only if the need comes again."""
        self._drop_arenas(max(self.peak, self._earlier_peak) + SLAB_BYTES)
        self.peak = size

    def review(self) -> None:
        """Give back what recent runs have had no use for."""
        self.countdown = PATIENCE * self.programs
        self._drop_arenas(self.peak)
        self._earlier_peak, self.peak = self.peak, 0
        self._earlier_wanted, self._wanted = self._wanted, defaultdict(int)
        for capacity in [*self.spare]:
            if capacity not in self._earlier_wanted:
                self.spare.pop(capacity, None)

    def _drop_arenas(self, usual: int) -> None:
        with contextlib.suppress(IndexError):
            for _ in range(len(self.arenas)):
                if len(arena := self.arenas.pop(0)) <= 2 * usual + SLAB_BYTES:
                    self.arenas.append(arena)
