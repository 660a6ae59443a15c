"""Chooses the products that `precision="tf32"` takes in int16, and gives their steps."""

from __future__ import annotations

import math

import attrs
import numpy as np

from clika_core.backend import Array, Weights
from clika_core.loops import LoopKernel, View, dims
from clika_cpu.jit.arithmetic.integers import SHORTS
from clika_cpu.jit.codegen.values import F32, I16
from clika_cpu.jit.operands import Operands
from clika_cpu.jit.steps.attention import FEW_QUERIES, AttentionStep
from clika_cpu.jit.steps.gemm import GemmStep, choose_vectors
from clika_cpu.jit.steps.pixels import Pixels
from clika_cpu.jit.steps.short_attention import VALUE_NORM, ShortAttentionStep
from clika_cpu.jit.steps.short_rows import LONGEST_RUN, Runs
from clika_cpu.jit.subnormals import tells_subnormal_from_zero, without_dead_biases
from clika_cpu.jit.target import Target

#: With a shorter depth, scaling the sums costs what the quicker multiplications save.
LEAST_DEPTH = 32
#: Rounding an input pays only if it meets this many weights.
LEAST_USES = 48


@attrs.frozen
class ShortProducts:
    """Each method gives None where float32 is quicker, or needed."""

    target: Target
    weights: Weights
    operands: Operands
    threads: int

    def product(self, kernel: LoopKernel, a: View, weights: Array, pixels: Pixels | None) -> GemmStep | None:
        """`a` is [1, rows, depth], or a convolution's input. The weights are [*taps, depth, columns]."""
        *taps, depth, columns = weights.shape
        if a.dtype != F32 or a.shape[-1] != depth or depth < LEAST_DEPTH or math.prod(taps) * columns < LEAST_USES:
            return None
        runs, vectors = Runs.of(depth), choose_vectors(SHORTS, self.target, columns, kernel.shape[1], self.threads)
        layout = self.threads, vectors * self.target.lanes, runs.count, runs.length
        packed, gains = self.weights.pack("jit.short_panels", weights, *layout)
        if packed is None:
            return None
        rows = a.strides.merge(len(a.shape) - 1)
        records = self.operands.in_shorts(a.through(rows.broadcast((1, *rows.shape))), runs, gains)
        width = runs.count * runs.record_width
        records = records.through(records.strides.reshape((*a.shape[:-1], width)))
        if pixels is not None and pixels.outside is not None:
            pixels = attrs.evolve(pixels, outside=View.of(np.zeros(width, I16)))
        stores = kernel.stores if tells_subnormal_from_zero(kernel.stores) else without_dead_biases(kernel.stores)
        return GemmStep(kernel.shape, stores, records, View.of(packed), width, SHORTS, vectors, pixels, True, runs=runs)

    def attention(self, step: AttentionStep) -> AttentionStep | None:
        depths = [dims.static(view.shape[2]) for view in (step.k, step.v)]
        fits = all(LEAST_DEPTH <= depth <= LONGEST_RUN and depth % 2 == 0 for depth in depths)
        if not fits or dims.at_most(step.shape[1], FEW_QUERIES):
            return None
        key_runs, value_runs = (Runs(1, depth) for depth in depths)
        return ShortAttentionStep(
            **attrs.asdict(attrs.evolve(step, products=I16), recurse=False),
            q_records=self.operands.in_shorts(step.q, key_runs),
            k_records=self.operands.in_shorts(step.k, key_runs),
            v_records=self.operands.in_shorts(step.v, value_runs, norm=VALUE_NORM),
        )
