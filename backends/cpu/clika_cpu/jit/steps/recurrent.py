"""LSTM and GRU. The inputs of all time steps are one matrix product; this step adds the recurrence."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

import attrs
import numpy as np

from clika_core.backend import Array, KernelSet, Node, Weights
from clika_core.loops import Builder, Dim, LoopKernel, Tensor, View, dims, product, where
from clika_cpu.jit.codegen import functions
from clika_cpu.jit.codegen.kernel import Kernel, Step, ceildiv
from clika_cpu.jit.codegen.values import F32, Index, Value
from clika_cpu.jit.steps.microkernel import FLOATS, Tile, row_tiles, streamed
from clika_cpu.jit.target import Target

_ACTIVATIONS = {"LSTM": ("Sigmoid", "Tanh", "Tanh"), "GRU": ("Sigmoid", "Tanh")}

lowering = KernelSet(family="kernel")


def _unusual(node: Node) -> str | None:
    settings, usual = node.attributes, _ACTIVATIONS[node.op_type]
    activations = settings.get("activations", usual)
    is_plain = activations in (usual, 2 * usual) and node.input(7) is None and not settings.get("input_forget")
    if not is_plain or (node.op_type == "GRU" and not settings.get("linear_before_reset")):
        return "no generated kernel for these gates"
    x, *parameters = map(node.input, range(4))
    if (
        x is None
        or x.dtype == np.float64
        or any(p is not None and (p.constant is None or not p.constant.size) for p in parameters)
    ):
        return "its weights are not float32 constants"
    return None


@lowering("LSTM", "GRU", declines=_unusual)
def recurrent(
    b: Builder,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    *initial: Tensor | None,
    direction: str = "forward",
    layout: int = 0,
    hidden_size: int = 0,
    activations: Any = None,
    input_forget: int = 0,
    linear_before_reset: int = 0,
) -> list[Tensor]:
    def time_first(tensor: Tensor) -> Tensor:
        return tensor.move_axis(1, 0) if layout else tensor

    x, (sides, width, hidden), count = time_first(x), map(dims.static, r.shape), len(_ACTIVATIONS[b.node.op_type]) - 1
    steps, batch = x.shape[:2]
    biases = np.zeros((sides, 2, width), F32) if bias is None else _array(bias).astype(F32).reshape(sides, 2, width)
    # A GRU's reset gate also scales the last of the recurrent biases, which therefore stays apart.
    late = np.where(np.arange(width) >= 2 * hidden, biases[:, 1], 0) * (count == 1)
    gates = product(x, w.reshape((sides * width, x.shape[2])).transpose((1, 0)))
    gates = (gates + b.constant((biases.sum(1) - late).reshape(-1))).reshape((steps, batch, sides, width))
    zero = b.number(0, F32).broadcast((sides, batch, hidden))
    states = [zero if state is None else time_first(state) for state in (*initial, None, None)[:count]]
    ends = b.number(steps).broadcast([batch])
    if lengths is not None:
        ends = b.checked(where(lengths < 0, -(2**31), lengths), steps + 1)
    fields = {
        "gates": b.operand(gates, plain=[3], contiguous=3),
        "initial": tuple(b.operand(state, plain=[2], contiguous=2) for state in states),
        "ends": b.operand(ends, plain=[0]),
        "weights": _array(r),
        "late_bias": View.of(late[:, -hidden:].astype(F32)),
        "reverse": direction == "reverse",
    }
    results = b.accumulate(Recurrence, (steps + 2 * count, sides, batch, hidden), F32, **fields)
    every = results.cut(0, 0, steps)
    last = [time_first(results.cut(0, steps + i, 1).reshape(zero.shape)) for i in range(count)]
    return [every.move_axis(2, 0) if layout else every, *last]


def _array(tensor: Tensor) -> Array:
    array = tensor.constant()
    assert array is not None
    return array


@attrs.define(eq=False, kw_only=True)
class Recurrence(LoopKernel):
    """Its one store is [steps + 2 * states, directions, batch, hidden]: each step's output, then the states twice."""

    takes_epilogue: ClassVar[bool] = False
    gates: View
    initial: tuple[View, ...]
    ends: View
    weights: Array
    late_bias: View
    reverse: bool

    @property
    def flops(self) -> Dim:
        return 2 * dims.product(self.gates.shape) * self.shape[3]

    def operands(self) -> list[View]:
        return [self.gates, *self.initial, self.ends]

    def step(self, weights: Weights, target: Target, threads: int) -> Step:
        packed = View.of(weights.pack("jit.gates", self.weights, target.lanes))
        views = self.stores[0].target, self.gates, self.initial, self.ends, packed, self.late_bias
        return RecurrentStep(*views, self.reverse, threads)


@attrs.frozen
class RecurrentStep(Step):
    """A panel of `weights` holds all the gates of one vector of hidden units, so a tile can finish those units."""

    results: View
    gates: View
    initial: tuple[View, ...]
    ends: View
    weights: View
    late_bias: View
    reverse: bool
    threads: int

    @property
    def name(self) -> str:
        return "lstm" if len(self.initial) == 2 else "gru"

    def emit(self, k: Kernel) -> None:
        (steps, batch, sides, width), hidden = k.dims(self.gates.shape), dims.static(self.results.shape[3])
        count, lanes = len(self.initial), k.target.lanes
        pieces = k.min(ceildiv(self.threads, sides), batch)
        side, piece = k.task([sides, pieces], steps * batch * width * hidden // lanes)
        first, end = (batch * n // k.max(pieces, 1) for n in (piece, piece + 1))
        # The states alternate between their two places, and so must start in the one that makes them end in the first.
        for row in k.loop(first, end):
            for unit, mask in k.vectors(0, hidden, lanes):
                for i, state in enumerate(self.initial):
                    # An empty sequence ends in zeros, whatever it was to start from.
                    start = k.select(
                        k.at(self.ends, row).load() > 0, k.at(state, side, row, unit).load(lanes, mask), 0.0
                    )
                    k.at(self.results, steps + steps % 2 * count + i, side, row, unit).store(start, mask)
        for done in k.loop(0, steps):
            time = k.select((k.value(side) + int(self.reverse)) > 0, steps - 1 - done, done)
            old, new = (steps + (steps - done + flip) % 2 * count for flip in (0, 1))
            for turn in k.loop(0, panels := ceildiv(hidden, lanes)):
                # Back and forth, so that the weights that were read last are still in cache.
                panel = k.select(k.value(done % 2) > 0, panels - 1 - turn, turn)
                self._panel(k, side, panel, first, end - first, time, (old, new))

    def _panel(
        self, k: Kernel, side: Index, panel: Index, first: Index, count: Index, time: Index, places: Sequence[Index]
    ) -> None:
        lanes, hidden, gates = k.target.lanes, dims.static(self.results.shape[3]), len(self.initial) + 2
        height = min(6, (k.target.registers - 1) // gates - 1)
        unit, sums = panel * lanes, k.local(F32, height * gates * lanes)
        mask = k.first_lanes(hidden - unit, lanes) if hidden % lanes else None
        weights = k.start(self.weights) + (side * ceildiv(hidden, lanes) + panel) * (hidden * gates * lanes)
        for top in k.loop(0, count, height):
            rows = k.min(count - top, height)
            for row, tall in row_tiles(k, rows, height):
                tile = Tile(k, FLOATS, tall, gates)
                previous = [k.at(self.results, places[0], side, first + top + row + i) for i in range(tall)]
                tile.accumulate(hidden, previous, 1, streamed(FLOATS, weights, gates))
                tile.store(sums + row * gates * lanes, gates * lanes)
            for i in k.loop(0, rows):
                row = first + top + i
                fed = [k.at(self.gates, time, row, side, g * hidden + unit).load(lanes, mask) for g in range(gates)]
                carried = [(sums + (i * gates + g) * lanes).load(lanes) for g in range(gates)]
                old, new = ([k.at(self.results, p + n, side, row, unit) for n in range(gates - 2)] for p in places)
                states = [state.load(lanes, mask) for state in old]
                if gates == 4:
                    updated = _lstm(fed, carried, states[1])
                else:
                    updated = _gru(fed, carried, k.at(self.late_bias, side, unit).load(lanes, mask), states[0])
                is_running = k.at(self.ends, row).load() > time
                k.at(self.results, time, side, row, unit).store(k.select(is_running, updated[0], 0.0), mask)
                for place, state, value in zip(new, states, updated, strict=True):
                    place.store(k.select(is_running, value, state), mask)


def _sigmoid(x: Value) -> Value:
    return 1.0 / (functions.exp(-x) + 1.0)


def _lstm(fed: Sequence[Value], carried: Sequence[Value], cell: Value) -> list[Value]:
    admit, emit, keep, candidate = (a + b for a, b in zip(fed, carried, strict=True))
    cell = _sigmoid(keep) * cell + _sigmoid(admit) * functions.apply("tanh", candidate)
    return [_sigmoid(emit) * functions.apply("tanh", cell), cell]


def _gru(fed: Sequence[Value], carried: Sequence[Value], bias: Value, state: Value) -> list[Value]:
    keep, reset = _sigmoid(fed[0] + carried[0]), _sigmoid(fed[1] + carried[1])
    return [(1.0 - keep) * functions.apply("tanh", fed[2] + reset * (carried[2] + bias)) + keep * state]
