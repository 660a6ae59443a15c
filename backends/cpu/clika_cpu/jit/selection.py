"""Chooses the steps for each kernel of the loop IR, and brings its operands into the form that they need."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from clika_core.backend import Array, Partition
from clika_core.loops import (
    Attention,
    Convolution,
    Expr,
    Loop,
    LoopKernel,
    MatMul,
    Pool,
    Store,
    Strides,
    View,
    accumulator,
    const,
    dims,
    expr,
    load,
    rewrite,
)
from clika_cpu.jit.codegen.kernel import Step
from clika_cpu.jit.codegen.values import BF16, F32, I32
from clika_cpu.jit.cook_toom import CookToom
from clika_cpu.jit.runtime.program import Entry
from clika_cpu.jit.steps.attention import AttentionStep
from clika_cpu.jit.steps.gemm import GemmStep, Pixels, choose_vectors
from clika_cpu.jit.steps.loops import loop_step
from clika_cpu.jit.steps.microkernel import FLOATS, Arithmetic
from clika_cpu.jit.steps.windows import WindowStep
from clika_cpu.jit.steps.winograd import USUAL_EXTENT, WinogradStep, choose_tiles
from clika_cpu.jit.target import Target

# With this few channels, a tap is too short to pay for its own pointers, and the input is padded beforehand.
FEW_CHANNELS = 8


class Selector:
    def __init__(self, partition: Partition, target: Target, *, winograd: bool) -> None:
        self._allows_winograd = winograd
        self.entries: list[Entry] = []
        self.target, self.weights, self.threads = target, partition.weights, partition.options.threads or 1
        self._copies: dict[Any, View] = {}

    def add(self, kernel: LoopKernel) -> None:
        self._nodes = kernel.nodes
        choices: dict[type, Callable[[Any], Step]] = {
            Loop: lambda loop: loop_step(loop, self.threads),
            MatMul: self._matmul,
            Convolution: self._convolution,
            Pool: self._pool,
            Attention: self._attention,
        }
        step = choices[type(kernel)](kernel)
        self.entries.append(Entry(step, kernel.nodes, kernel.flops))

    def _matmul(self, kernel: MatMul) -> Step:
        batch, rows, columns = kernel.shape
        a, b, depth = kernel.a, kernel.b, kernel.a.shape[2]
        if not b.strides.varies(0):
            kernel = kernel.reshaped((1, batch * rows, columns))
            a = a.through(a.strides.reshape((batch * rows, depth))) if depth != 0 else a
            a = a.through(a.strides.broadcast((1, batch * rows, depth)))
            b = b.through(Strides(((), *b.strides.axes[1:]), b.strides.offset))
        return self._gemm(kernel, a, b, None if b.strides.varies(0) else b.array(), None)

    def _gemm(self, kernel: LoopKernel, a: View, b: View, weights: Array | None, pixels: Pixels | None) -> Step:
        groups, taps = (pixels.groups, pixels.taps) if pixels else (1, 1)
        depth = b.shape[-2]
        stored = b.dtype if weights is None else self.weights.pack("jit.narrowest", weights)
        arithmetic = Arithmetic(a.dtype, BF16 if a.dtype == BF16 else stored)
        vectors = choose_vectors(arithmetic, self.target, kernel.shape[2] // groups, kernel.shape[1], self.threads)
        if weights is not None:
            layout = groups, vectors, arithmetic.lanes(self.target), arithmetic.group, arithmetic.right
            b = View.of(self.weights.pack("jit.panels", weights, *layout))
        else:
            b = self._contiguous(b, dense=pixels is not None)
            b = b.through(b.strides.reshape((1, taps * depth, kernel.shape[2]))) if pixels else b
        return GemmStep(kernel.shape, kernel.stores, a, b, depth, weights is not None, vectors, self.threads, pixels)

    def _convolution(self, kernel: Convolution) -> Step:
        x, w, windows, (*grid, filters) = kernel.x, kernel.w, kernel.windows, kernel.shape
        depth = w.shape[-2]
        assert isinstance(depth, int)
        if depth == 1 and filters == kernel.group > 1:
            return self._depthwise(kernel)
        if self._allows_winograd and (array := w.array()) is not None and (tiles := choose_tiles(kernel, self.target)):
            return self._winograd(kernel, array, tiles)
        overhangs = any(not (dims.at_most(window.before, 0) and dims.at_most(window.after, 0)) for window in windows)
        if overhangs and depth <= FEW_CHANNELS:
            x = self._padded(kernel)
            windows, overhangs = tuple(attrs.evolve(window, before=0, after=0) for window in windows), False
        elif (depth > FEW_CHANNELS and math.prod(window.size for window in windows) > 1) or overhangs:
            x = self._contiguous(x) if overhangs or all(window.stride < window.size for window in windows) else x
        flat = kernel.reshaped((1, dims.product(grid), filters))
        if kernel.group == 1 and all(window == type(window)(1) for window in windows):
            a = x.through(x.strides.merge(len(grid)).broadcast((1, dims.product(grid), depth)))
            b = w.through(w.strides.reshape((1, depth, filters)))
            return self._gemm(flat, a, b, w.array(), None)
        outside = View.of(np.full(depth + 4, kernel.padding, x.dtype)) if overhangs else None
        return self._gemm(flat, x, w, w.array(), Pixels(windows, tuple(grid), kernel.group, outside))

    def _winograd(self, kernel: Convolution, weights: Array, tiles: tuple[CookToom, ...]) -> Step:
        count = dims.product(kernel.shape[:-1]) // math.prod(tile.outputs for tile in tiles)
        vectors = choose_vectors(FLOATS, self.target, kernel.shape[-1], dims.nominal(count, USUAL_EXTENT), self.threads)
        packed = View.of(self.weights.pack("jit.winograd", weights, tiles, vectors, self.target.lanes))
        x, zeros = self._contiguous(kernel.x), View.of(np.zeros(weights.shape[-2], F32))
        return WinogradStep(kernel.shape, kernel.stores, x, packed, zeros, kernel.windows, tiles, vectors, self.threads)

    def _depthwise(self, kernel: Convolution) -> Step:
        sums = I32 if kernel.x.dtype.kind in "iu" else kernel.x.dtype
        shape, stores = (dims.product(kernel.w.shape[:-1]), kernel.shape[-1]), kernel.stores
        if (array := kernel.w.array()) is not None:
            weights = View.of(self.weights.pack("jit.dense", array, sums))
        else:
            weights = self._contiguous(kernel.w, dense=True)
        weights = weights.through(weights.strides.reshape(shape))
        if kernel.padding and array is not None:
            restored = View.of(array.reshape(-1, array.shape[-1]).sum(0, I32) * np.int32(kernel.padding))
            whole = expr("add", I32, accumulator(I32), load(restored.through(restored.strides.broadcast(kernel.shape))))
            stores = tuple(
                Store(store.target, rewrite(store.value, lambda part: whole if part.op == "accumulator" else part))
                for store in stores
            )
        x = self._contiguous(kernel.x)
        return WindowStep(kernel.shape, stores, x, kernel.windows, "add", sums, self.threads, weights, kernel.padding)

    def _pool(self, kernel: Pool) -> Step:
        x, op = self._contiguous(kernel.x), "add" if kernel.op == "sum" else kernel.op
        return WindowStep(kernel.shape, kernel.stores, x, kernel.windows, op, x.dtype, self.threads)

    def _attention(self, kernel: Attention) -> Step:
        def turn(part: Expr) -> Expr:
            if part.op != "load" or not part.payload.strides.varies(1):
                return part
            return load(self._contiguous(part.payload, axis=1))

        q, k, v = map(self._contiguous, (kernel.q, kernel.k, kernel.v))
        turned = rewrite(kernel.score, turn)
        return AttentionStep(kernel.shape, kernel.stores, q, k, v, kernel.score, turned, kernel.nan_to_zero)

    def _contiguous(self, view: View, axis: int = -1, *, dense: bool = False) -> View:
        """The view, or a copy of it with stride 1 along `axis`. What it repeats is copied once, unless `dense`."""
        axes = list(view.strides.axes)
        fits = view.strides == Strides.dense(view.shape) if dense else not axes[axis] or view.strides.stride(axis) == 1
        if fits:
            return view
        key = view, axis, dense
        if key not in self._copies:
            order = list(range(len(axes)))
            order.append(order.pop(axis))
            factors = [(i, factor) for i in order for factor in axes[i]]
            keeps = [dense or i == order[-1] or factor.stride != 0 for i, factor in factors]
            shape = [factor.extent if keep else 1 for (_, factor), keep in zip(factors, keeps, strict=True)]
            source = Strides.of(shape, [factor.stride for _, factor in factors], view.strides.offset)
            copy = View.new(view.dtype, shape)
            self._fill(copy, load(view.through(source)))
            spread = copy.strides.broadcast([factor.extent for _, factor in factors])
            whole = spread.reshape([view.shape[i] for i in order])
            self._copies[key] = copy.through(whole and whole.transpose([order.index(i) for i in range(len(order))]))
        return self._copies[key]

    def _padded(self, kernel: Convolution) -> View:
        """The input with its padding written out, in the order that it already has."""
        x, windows = kernel.x, kernel.windows
        before = [0, *(dims.maximum(window.before, 0) for window in windows), 0]
        after = [0, *(dims.maximum(window.after, 0) for window in windows), 0]
        shape = [sum(parts) for parts in zip(before, x.shape, after, strict=True)]
        strides = x.strides.plain()
        order = sorted(range(len(shape)), key=lambda i: (i > 0, -abs(dims.nominal(strides[i]))))
        whole = View.new(x.dtype, shape, order)
        steps = whole.strides.plain()
        self._fill(whole, const(kernel.padding, x.dtype))
        inner = Strides.of(x.shape, steps, sum(start * step for start, step in zip(before, steps, strict=True)))
        self._fill(whole.through(inner), load(x))
        cropped = sum((start - w.before) * step for start, w, step in zip(before[1:], windows, steps[1:], strict=False))
        return whole.through(attrs.evolve(whole.strides, offset=cropped))

    def _fill(self, target: View, value: Expr) -> None:
        loop = Loop(shape=target.shape, stores=(Store(target, value),))
        self.entries.append(Entry(loop_step(loop, self.threads), self._nodes))
