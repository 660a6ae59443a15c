"""LSTM, GRU and RNN. One product covers the inputs of all steps, and a work-group then walks each sequence."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

import attrs
import numpy as np

from clika_core._ir.nodes import Node
from clika_core.gpu._lowerings import lowering
from clika_core.gpu._scalars import FLOAT32
from clika_core.gpu._source import Source
from clika_core.gpu._steps import Launch
from clika_core.gpu._target import Target
from clika_core.loops import Builder, Dim, LoopKernel, Tensor, View, dims, product, where

_USUAL = {"LSTM": ("Sigmoid", "Tanh", "Tanh"), "GRU": ("Sigmoid", "Tanh"), "RNN": ("Tanh",)}
#: The slots after the steps: the two hidden states that take turns, and the cell's state or a GRU's two gates.
SLOTS = 4


def _unusual(node: Node) -> str | None:
    settings, usual, (x, _, r) = node.attributes, _USUAL[node.op_type], node.inputs[:3]
    is_plain = settings.get("activations") in (None, usual, 2 * usual) and not settings.get("input_forget")
    if not is_plain or settings.keys() & {"clip", "activation_alpha", "activation_beta"} or node.input(7) is not None:
        return "no generated kernel for these gates"
    has_units = r is not None and r.shape is not None and dims.at_most(1, r.shape[2])
    return None if x is not None and x.dtype != np.float64 and has_units else "no generated kernel for such weights"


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
    def time_first(tensor: Tensor) -> Tensor:
        return tensor.move_axis(1, 0) if layout else tensor

    x, (sides, width, hidden), kind = time_first(x), r.shape, b.node.op_type
    steps, batch = x.shape[:2]
    zero, biases = b.number(0, FLOAT32), (bias or b.number(0, FLOAT32).broadcast((sides, 2 * width)))
    gates = product(x, w.reshape((sides * width, x.shape[2])).transpose((1, 0))).reshape((steps, batch, sides, width))
    ends = b.number(steps) if lengths is None else b.checked(where(lengths < 0, -(2**31), lengths), steps + 1)
    states = (zero if state is None else time_first(state) for state in (*initial, None, None)[:2])
    fields = {
        "gates": b.operand(gates + biases.cut(1, 0, width), plain=[]),
        # With the units adjacent, neighbouring threads read neighbouring weights.
        "weights": b.operand(r, plain=[], contiguous=1),
        "biases": b.operand(biases.cut(1, width, width), plain=[]),
        "initial": tuple(b.operand(state.broadcast((sides, batch, hidden)), plain=[]) for state in states),
        "ends": b.operand(ends.broadcast([batch]), plain=[]),
        "cell": "GRU.reset_first" if kind == "GRU" and not linear_before_reset else kind,
        "reverse": direction == "reverse",
    }
    results = b.accumulate(Recurrence, (steps + SLOTS, sides, batch, hidden), FLOAT32, **fields)
    every = results.cut(0, 0, steps)
    last = (time_first(results.cut(0, steps + slot, 1).reshape((sides, batch, hidden))) for slot in (0, 2))
    return [every.move_axis(2, 0) if layout else every, *last]


@attrs.define(eq=False, kw_only=True)
class Recurrence(LoopKernel):
    """Its store is [steps + SLOTS, directions, batch, hidden]. The last hidden state ends in the first slot."""

    takes_epilogue: ClassVar[bool] = False
    cell: str
    gates: View
    weights: View
    biases: View
    initial: tuple[View, ...]
    ends: View
    reverse: bool

    @property
    def flops(self) -> Dim:
        return 2 * dims.product(self.gates.shape) * self.shape[3]

    def operands(self) -> list[View]:
        return [self.gates, self.weights, self.biases, *self.initial, self.ends]


def generate_recurrence(kernel: Recurrence, target: Target) -> Launch:
    return _Walk(kernel, target).generate()


class _Walk:
    def __init__(self, kernel: Recurrence, target: Target) -> None:
        self._kernel, self._s = kernel, Source(target, kernel.cell.partition(".")[0].lower())
        self._steps, self._hidden = self._s.size(kernel.gates.shape[0]), self._s.size(kernel.shape[3])

    def generate(self) -> Launch:
        s, kernel, steps = self._s, self._kernel, self._steps
        s.groups = dims.product(kernel.shape[1:3])
        self._side, self._row = s.digits("GROUP", kernel.shape[1:3])
        end = s.let(s.element(kernel.ends, [self._row]), "i64")
        with s.loop(self._hidden, "THREAD", s.threads) as unit:
            for slot, state in zip((f"{steps} % 2", "2"), kernel.initial, strict=True):
                # An empty sequence ends in zeros, whatever it was to start from.
                s.line(
                    f"{self._slot(slot, unit)} = {end} > 0 ? {s.element(state, [self._side, self._row, unit])} : 0.0f;"
                )
        with s.loop(steps) as done:
            self._time = s.let(f"{self._side} + {int(kernel.reverse)} > 0 ? {steps} - 1 - {done} : {done}")
            self._old = s.let(f"({steps} - {done}) % 2")
            s.line("MEMORY_BARRIER;")
            if kernel.cell == "GRU.reset_first":
                with s.loop(self._hidden, "THREAD", s.threads) as unit:
                    keep, reset = (_sigmoid(self._total(gate, unit)) for gate in range(2))
                    s.line(f"{self._slot('2', unit)} = {keep};")
                    s.line(f"{self._slot('3', unit)} = {reset} * {self._slot(self._old, unit)};")
                s.line("MEMORY_BARRIER;")
            with s.loop(self._hidden, "THREAD", s.threads) as unit:
                old, output = s.let(self._slot(self._old, unit), "float"), s.let("0", "float")
                with s.block(f"if ({self._time} < {end})"):
                    s.line(f"{output} = {old} = {self._next_state(unit, old)};")
                s.line(f"{self._slot(f'1 - {self._old}', unit)} = {old};")
                s.line(f"{self._result([self._time, self._side, self._row, unit])} = {output};")
        return s.finish()

    def _next_state(self, unit: str, old: str) -> str:
        s, cell = self._s, self._kernel.cell
        if cell == "RNN":
            return f"tanh({self._total(0, unit)})"
        if cell == "LSTM":
            admit, emit, keep, candidate = (self._total(gate, unit) for gate in range(4))
            memory = self._slot("2", unit)
            s.line(f"{memory} = {_sigmoid(keep)} * {memory} + {_sigmoid(admit)} * tanh({candidate});")
            return f"{_sigmoid(emit)} * tanh({memory})"
        if cell == "GRU":
            keep, recalled = _sigmoid(self._total(0, unit)), self._recalled(2, unit, self._old)
            recalled = f"{_sigmoid(self._total(1, unit))} * {recalled}"
        else:
            keep, recalled = self._slot("2", unit), self._recalled(2, unit, "3")
        return f"(1.0f - {keep}) * tanh({self._fed(2, unit)} + {recalled}) + {keep} * {old}"

    def _total(self, gate: int, unit: str) -> str:
        return self._s.let(f"{self._fed(gate, unit)} + {self._recalled(gate, unit, self._old)}", "float")

    def _fed(self, gate: int, unit: str) -> str:
        return self._s.element(self._kernel.gates, [self._time, self._row, self._side, self._column(gate, unit)])

    def _recalled(self, gate: int, unit: str, slot: str) -> str:
        s, kernel, column = self._s, self._kernel, self._column(gate, unit)
        total = s.let(s.element(kernel.biases, [self._side, column]), "float")
        with s.loop(self._hidden) as other:
            weight = s.element(kernel.weights, [self._side, column, other])
            s.line(f"{total} = MULTIPLY_ADD({weight}, {self._slot(slot, other)}, {total});")
        return total

    def _column(self, gate: int, unit: str) -> str:
        return f"({gate} * {self._hidden} + {unit})"

    def _slot(self, slot: str, unit: str) -> str:
        return self._result([f"({self._steps} + {slot})", self._side, self._row, unit])

    def _result(self, at: Sequence[str]) -> str:
        return self._s.element(self._kernel.stores[0].target, at, written=True)


def _sigmoid(x: str) -> str:
    return f"(1.0f / (1.0f + exp(-{x})))"
