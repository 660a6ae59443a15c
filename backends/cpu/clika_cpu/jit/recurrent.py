"""Lowers LSTM, GRU and RNN: one matrix product for the inputs of all time steps, then the recurrence."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import attrs
import numpy as np

from clika_core.backend import Array, KernelSet, Node, Weights
from clika_core.loops import Builder, Dim, LoopKernel, Tensor, View, dims, expr, product, where
from clika_cpu.jit.codegen.step_function import Step
from clika_cpu.jit.codegen.values import F16, F32, I8, I32, I64, U8
from clika_cpu.jit.operands import Operands
from clika_cpu.jit.steps.lockstep import counter_words
from clika_cpu.jit.steps.recurrence import Cell, RecurrentStep
from clika_cpu.jit.target import Target

_CELLS = {
    ("LSTM", "Sigmoid", "Tanh", "Tanh"): Cell.LSTM,
    ("GRU", "Sigmoid", "Tanh"): Cell.GRU,
    ("RNN", "Tanh"): Cell.TANH,
    ("RNN", "Relu"): Cell.RELU,
}
# Threads meet at every time step, which pays only if each has this many weights to read in between.
MEMBER_BYTES = 192 << 10
MAX_MEMBERS = 8
MAX_TEAMS = 64

lowering = KernelSet(family="kernel")


def _cell(op_type: str, activations: Sequence[str] | None, sides: int) -> Cell | None:
    known = [(names, cell) for (owner, *names), cell in _CELLS.items() if op_type.endswith(owner)]
    fitting = (cell for names, cell in known if activations is None or [*activations] in (sides * names, 2 * names))
    return next(fitting, None)


def _unusual(node: Node) -> str | None:
    settings = node.attributes
    cell = _cell(node.op_type, settings.get("activations"), 1 + (settings.get("direction") == "bidirectional"))
    if cell is None or node.input(7) is not None or settings.get("input_forget"):
        return "no generated kernel for these gates"
    x, *parameters = map(node.input, range(4))
    if (
        x is None
        or x.dtype == np.float64
        or any(p is not None and (p.constant is None or not p.constant.size) for p in parameters)
    ):
        return "its weights are not float32 constants"
    return None


@lowering("LSTM", "GRU", "RNN", declines=_unusual)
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
    def project(sequence: Tensor) -> Tensor:
        return product(sequence, w.reshape((w.shape[0] * w.shape[1], w.shape[2])).transpose((1, 0)))

    cell = _cell(b.node.op_type, activations, dims.static(r.shape[0]))
    assert cell is not None
    cell = Cell.GRU_RESET_FIRST if cell is Cell.GRU and not linear_before_reset else cell
    return _layer(b, cell, x, project, _array(r), bias, lengths, initial, direction, layout)


def _unusual_quantized(node: Node) -> str | None:
    grids = map(node.input, range(8, 12))
    return _unusual(node) or ("its scales vary" if any(x is None or x.constant is None for x in grids) else None)


@lowering("DynamicQuantizeLSTM", domain="com.microsoft", declines=_unusual_quantized)
def quantized_lstm(
    b: Builder,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None,
    lengths: Tensor | None,
    initial_h: Tensor | None,
    initial_c: Tensor | None,
    peepholes: None,
    *grids: Tensor,
    direction: str = "forward",
    layout: int = 0,
    hidden_size: int = 0,
    activations: Any = None,
    input_forget: int = 0,
) -> list[Tensor]:
    """The state is rounded to bytes as the operator says. It then meets the integers of R as floats."""
    sides, depth, width = map(dims.static, w.shape)
    w_scale, w_zero, r_scale, r_zero = (np.broadcast_to(_array(g).reshape(sides, -1), (sides, width)) for g in grids)
    signed_w, signed_zero = ((part.astype(I32) - 128 * (w.dtype == U8)) for part in (_array(w), w_zero))
    matrix = signed_w.transpose(1, 0, 2).reshape(depth, -1)

    def project(sequence: Tensor) -> Tensor:
        levels, scale, zero = _in_bytes(sequence)
        row_sums = b.store(levels.cast(I32).reduce("sum", [2])) - zero * depth
        sums = product(levels, b.constant(matrix.astype(I8))) - zero * b.constant(matrix.sum(0, I32))
        return (sums - row_sums * b.constant(signed_zero.ravel())).cast(F32) * (scale * b.constant(w_scale.ravel()))

    centred = (_array(r).astype(I32) - r_zero[:, None]).mT.astype(F16)
    return _layer(b, Cell.LSTM, x, project, centred, bias, lengths, (initial_h, initial_c), direction, layout, r_scale)


def _in_bytes(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """As DynamicQuantizeLinear gives them: the levels, their scale, and their zero point in int32."""

    def rounded(part: Tensor) -> Tensor:
        return attrs.evolve(part, expr=expr("round", F32, part.expr))

    b, x = x.builder, x.builder.store(x)
    low, high = b.store_together(x.reduce("min", range(x.rank)), x.reduce("max", range(x.rank)))
    low, high = where(low > 0, 0, low), where(high < 0, 0, high)
    scale = where(high <= low, 1, (high - low) / 255)
    scale, zero = b.store_together(scale, rounded(-low / scale))
    level = rounded(x / scale) + zero
    return b.store(where(level > 0, where(level > 255, 255, level), 0).cast(U8)), scale, zero.cast(I32)


def _layer(
    b: Builder,
    cell: Cell,
    x: Tensor,
    project: Callable[[Tensor], Tensor],
    r: Array,
    bias: Tensor | None,
    lengths: Tensor | None,
    initial: Sequence[Tensor | None],
    direction: str,
    layout: int,
    r_scales: Array | None = None,
) -> list[Tensor]:
    def time_first(tensor: Tensor) -> Tensor:
        return tensor.move_axis(1, 0) if layout else tensor

    x, (sides, width, hidden) = time_first(x), r.shape
    steps, batch = x.shape[:2]
    biases = np.zeros((sides, 2, width), F32) if bias is None else _array(bias).astype(F32).reshape(sides, 2, width)
    # A GRU's reset gate may also scale the last of the recurrent biases, which then stays apart.
    late = np.where((np.arange(width) >= 2 * hidden) & (cell is Cell.GRU), biases[:, 1], 0)
    gates = (project(x) + b.constant((biases.sum(1) - late).reshape(-1))).reshape((steps, batch, sides, width))
    zero = b.number(0, F32).broadcast((sides, batch, hidden))
    states = [zero if state is None else time_first(state) for state in (*initial, None, None)[: cell.states]]
    ends = b.number(steps).broadcast([batch])
    if lengths is not None:
        ends = b.checked(where(lengths < 0, -(2**31), lengths), steps + 1)
    fields = {
        "cell": cell,
        "gates": b.operand(gates, plain=[3], contiguous=3),
        "initial": tuple(b.operand(state, plain=[2], contiguous=2) for state in states),
        "ends": b.operand(ends, plain=[0]),
        "weights": r,
        "late_bias": View.of(late[:, -hidden:].astype(F32)),
        "reverse": direction == "reverse",
        "scales": None if r_scales is None else View.of(np.array(r_scales, F32)),
    }
    results = b.accumulate(Recurrence, (steps + cell.slots, sides, batch, hidden), F32, **fields)
    every = results.cut(0, 0, steps)
    last = [time_first(results.cut(0, steps + i, 1).reshape(zero.shape)) for i in range(cell.states)]
    return [every.move_axis(2, 0) if layout else every, *last]


def _array(tensor: Tensor) -> Array:
    array = tensor.constant()
    assert array is not None
    return array


@attrs.define(eq=False, kw_only=True)
class Recurrence(LoopKernel):
    """Its one store is [steps + slots, directions, batch, hidden]: each step's output, then the cell's slots."""

    takes_epilogue: ClassVar[bool] = False
    cell: Cell
    gates: View
    initial: tuple[View, ...]
    ends: View
    weights: Array
    late_bias: View
    reverse: bool
    scales: View | None

    @property
    def flops(self) -> Dim:
        return 2 * dims.product(self.gates.shape) * self.shape[3]

    def operands(self) -> list[View]:
        return [self.gates, *self.initial, self.ends]

    def step(self, weights: Weights, operands: Operands, target: Target) -> Step:
        dtype, sides = F32 if self.scales is None else F16, len(self.weights)
        packed = View.of(weights.pack("jit.gates", self.weights, target.lanes, dtype))
        members = max(min(self.weights[0].size * dtype.itemsize // MEMBER_BYTES, MAX_MEMBERS), 1)
        shape = sides, dims.minimum(self.gates.shape[1], MAX_TEAMS), counter_words(members)
        counters = operands.zeros(I64, shape) if members > 1 else View.new(I64, shape)
        views = self.stores[0].target, self.gates, self.initial, self.ends, packed, self.late_bias
        return RecurrentStep(self.cell, *views, self.reverse, members, counters, self.scales)
