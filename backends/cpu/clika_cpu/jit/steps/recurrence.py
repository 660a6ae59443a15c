"""The part of a recurrent layer that must go one time step after another."""

from __future__ import annotations

import enum
from collections.abc import Sequence

import attrs

from clika_core.loops import View, dims
from clika_cpu.jit.arithmetic.floats import FLOATS, Floats
from clika_cpu.jit.codegen import functions, operations
from clika_cpu.jit.codegen.step_function import Step, StepFunction, ceildiv
from clika_cpu.jit.codegen.values import F32, Index, Pointer, Value
from clika_cpu.jit.steps.lockstep import in_lockstep
from clika_cpu.jit.steps.microkernel import Tile, row_tiles


class Cell(enum.StrEnum):
    LSTM = "lstm"
    GRU = "gru"
    #: Without `linear_before_reset`.
    GRU_RESET_FIRST = "gru.reset_first"
    TANH = "rnn.tanh"
    RELU = "rnn.relu"

    @property
    def states(self) -> int:
        return 2 if self is Cell.LSTM else 1

    @property
    def slots(self) -> int:
        """For the old states and the new, and for what one phase hands to the next."""
        return 2 * self.states + 2 * (self is Cell.GRU_RESET_FIRST)

    @property
    def phases(self) -> list[range]:
        """The gates whose products can be taken together."""
        if self is Cell.GRU_RESET_FIRST:
            return [range(2), range(2, 3)]
        return [range({Cell.LSTM: 4, Cell.GRU: 3}.get(self, 1))]


@attrs.frozen
class RecurrentStep(Step):
    """`results` is [steps + slots, directions, batch, hidden]; the last states end in the first slots.

    A panel of `weights` holds all the gates of one vector of hidden units, so a tile can finish those units. The
    members of a team share out the panels, and each team has a direction, some of the batch and a row of `counters`.
    """

    cell: Cell
    results: View
    gates: View
    initial: tuple[View, ...]
    ends: View
    weights: View
    late_bias: View
    reverse: bool
    most_members: int
    counters: View
    #: [directions, gates * hidden], for weights that are integers. The whole batch's state is then rounded to bytes.
    scales: View | None

    @property
    def quantizes(self) -> bool:
        return self.scales is not None

    @property
    def name(self) -> str:
        return self.cell.value

    def emit(self, k: StepFunction) -> None:
        _Emitter(self, k).emit()


class _Emitter:
    def __init__(self, step: RecurrentStep, k: StepFunction) -> None:
        self.step, self.k, self.cell, self.lanes = step, k, step.cell, k.target.lanes
        self.steps, self.hidden = k.dim(step.gates.shape[0]), dims.static(step.results.shape[3])
        self.panels = -(-self.hidden // self.lanes)

    def emit(self) -> None:
        k, step, phases = self.k, self.step, self.cell.phases
        steps, batch, sides, width = k.dims(step.gates.shape)
        cycles = steps * batch * width * self.hidden // self.lanes
        each_side = ceildiv(k.threads_for(cycles), sides)
        members = 1 if step.most_members == 1 else k.min(each_side, step.most_members)
        teams = k.min(k.dim(step.counters.shape[1]), 1 if step.quantizes else each_side // members)
        self.side, team, own = k.task([sides, teams, members], cycles)
        self.first, self.end = (batch * n // k.max(teams, 1) for n in (team, team + 1))
        counters = k.at(step.counters, self.side, team)
        for serial, share in in_lockstep(k, counters, own, members, k.value(1 + steps * len(phases))):
            low, high = (self.panels * n // members for n in (share, share + 1))
            for is_start in k.cases(serial < 1):
                if step.quantizes and not is_start:
                    self.grid = self._byte_grid(self._states(serial - 1))
                for panel in k.loop(low, high):
                    if is_start:
                        self._start(panel)
                        continue
                    done, phase = (serial - 1) // len(phases), (serial - 1) % 2 if phases[1:] else 0
                    # Back and forth, so that the weights that were read last are still in cache.
                    turned = k.select(k.value(done % 2) > 0, low + high - 1 - panel, panel)
                    for is_first in k.cases(phase < 1):
                        self._panel(turned, done, phases[0 if is_first else 1])

    def _start(self, panel: Index) -> None:
        k, unit, mask = self.k, panel * self.lanes, self._mask(panel)
        for row in k.loop(self.first, self.end):
            for i, state in enumerate(self.step.initial):
                # An empty sequence ends in zeros, whatever it was to start from.
                given = k.at(state, self.side, row, unit).load(self.lanes, mask)
                start = k.select(k.at(self.step.ends, row).load() > 0, given, 0.0)
                self._slot(self._states(0) + i, row, unit).store(start, mask)

    def _panel(self, panel: Index, done: Index, gates: range) -> None:
        k, lanes, all_gates = self.k, self.lanes, self.cell.phases[-1].stop
        height, pitch = min(6, (k.target.registers - 1) // len(gates) - 1), len(gates) * lanes
        sums = k.local(F32, height * pitch)
        weights = k.start(self.step.weights) + (self.side * self.panels + panel) * (self.hidden * all_gates * lanes)
        source = self.cell.slots - 1 if gates.start else self._states(done)

        def columns(at: Index) -> Sequence[Value]:
            place = weights + (at * all_gates + gates.start) * lanes
            return Floats(F32, weights.dtype).columns(place, len(gates), lanes)

        for top in k.loop(self.first, self.end, height):
            rows = k.min(self.end - top, height)
            for row, tall in row_tiles(k, rows, height):
                tile = Tile(k, FLOATS, tall, len(gates))
                states = [self._multiplied(self._slot(source, top + row + i, 0)) for i in range(tall)]
                tile.accumulate(self.hidden, states, 1, columns)
                tile.store(sums + row * pitch, pitch)
            for i in k.loop(0, rows):
                carried = [(sums + (i * pitch + g * lanes)).load(lanes) for g in range(len(gates))]
                self._finish(top + i, panel, done, gates, carried)

    def _byte_grid(self, slot: Index) -> tuple[Value, Value]:
        """The scale and the zero point that DynamicQuantizeLinear would choose."""
        k = self.k
        low, high = (k.variable(k.constant(0, F32, self.lanes)) for _ in range(2))
        for row in k.loop(self.first, self.end):
            for at, mask in k.vectors(0, self.hidden, self.lanes):
                state = self._slot(slot, row, at).load(self.lanes, mask)
                low.set(operations.apply("min", low.get(), state))
                high.set(operations.apply("max", high.get(), state))
        least, most = operations.across("min", low.get()), operations.across("max", high.get())
        scale = k.select(least.equals(most), 1.0, (most - least) / 255.0)
        return scale, k.intrinsic("roundeven", -least / scale)

    def _multiplied(self, state: Pointer) -> Pointer:
        if not self.step.quantizes:
            return state
        k, (scale, zero), rounded = self.k, self.grid, self.k.scratch(F32, self.panels * self.lanes)
        for at, mask in k.vectors(0, self.hidden, self.lanes):
            level = k.intrinsic("roundeven", (state + at).load(self.lanes, mask) / scale) + zero
            (rounded + at).store((k.min(k.max(level, 0.0), 255.0) - zero) * scale)
        return rounded

    def _finish(self, row: Index, panel: Index, done: Index, gates: range, carried: Sequence[Value]) -> None:
        k, step, cell, unit, mask = self.k, self.step, self.cell, panel * self.lanes, self._mask(panel)

        def read(place: Pointer) -> Value:
            return place.load(self.lanes, mask)

        time = k.select((k.value(self.side) + int(step.reverse)) > 0, self.steps - 1 - done, done)
        fed = [read(k.at(step.gates, time, row, self.side, g * self.hidden + unit)) for g in gates]
        if step.scales is not None:
            scales = (read(k.at(step.scales, self.side, g * self.hidden + unit)) for g in gates)
            carried = [total * scale for total, scale in zip(carried, scales, strict=True)]
        totals = [a + b for a, b in zip(fed, carried, strict=True)]
        states = [read(self._slot(self._states(done) + i, row, unit)) for i in range(cell.states)]
        if cell is Cell.LSTM:
            updated = _lstm(totals, states[1])
        elif cell is Cell.GRU:
            recalled = _sigmoid(totals[1]) * (carried[2] + read(k.at(step.late_bias, self.side, unit)))
            updated = [_blend(_sigmoid(totals[0]), fed[2] + recalled, states[0])]
        elif cell is not Cell.GRU_RESET_FIRST:
            updated = [k.max(totals[0], 0.0) if cell is Cell.RELU else functions.apply("tanh", totals[0])]
        elif gates.start:
            updated = [_blend(read(self._slot(cell.slots - 2, row, unit)), totals[0], states[0])]
        else:
            self._slot(cell.slots - 2, row, unit).store(_sigmoid(totals[0]), mask)
            self._slot(cell.slots - 1, row, unit).store(_sigmoid(totals[1]) * states[0], mask)
            return
        is_running = k.at(step.ends, row).load() > time
        k.at(step.results, time, self.side, row, unit).store(k.select(is_running, updated[0], 0.0), mask)
        for i, (state, value) in enumerate(zip(states, updated, strict=True)):
            self._slot(self._states(done - 1) + i, row, unit).store(k.select(is_running, value, state), mask)

    def _states(self, done: Index) -> Index:
        """The slot of the states after so many steps. They alternate between two places, and end in the first."""
        return (self.steps - done) % 2 * self.cell.states

    def _slot(self, slot: Index, row: Index, unit: Index) -> Pointer:
        return self.k.at(self.step.results, self.steps + slot, self.side, row, unit)

    def _mask(self, panel: Index) -> Value | None:
        return self.k.first_lanes(self.hidden - panel * self.lanes, self.lanes) if self.hidden % self.lanes else None


def _sigmoid(x: Value) -> Value:
    return 1.0 / (functions.exp(-x) + 1.0)


def _lstm(totals: Sequence[Value], cell: Value) -> list[Value]:
    admit, emit, keep, candidate = totals
    cell = _sigmoid(keep) * cell + _sigmoid(admit) * functions.apply("tanh", candidate)
    return [_sigmoid(emit) * functions.apply("tanh", cell), cell]


def _blend(keep: Value, candidate: Value, state: Value) -> Value:
    return (1.0 - keep) * functions.apply("tanh", candidate) + keep * state
