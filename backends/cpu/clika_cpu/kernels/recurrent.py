"""RNN, GRU and LSTM."""

from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np

from clika_core.backend import Array, invalid, raise_if_stopped
from clika_cpu.kernels.arguments import require_choice, require_shape
from clika_cpu.kernels.named_activations import named_activation
from clika_cpu.kernels.numerics import widened
from clika_cpu.kernels.refusals import only_attributes, require_within
from clika_cpu.kernels.registry import kernel

Function = Callable[[Array], Array]
#: From the input's share of the gates and the states to the next states, of which the first is the output.
Cell = Callable[..., tuple[Array, ...]]

RUNS_BACKWARDS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}


@attrs.frozen(kw_only=True)
class Layer:
    """The attributes that the three operators share."""

    hidden_size: int | None = None
    direction: str = "forward"
    layout: int = 0
    clip: float = -1.0
    activations: tuple[str, ...] = ()
    activation_alpha: tuple[float, ...] = ()
    activation_beta: tuple[float, ...] = ()

    @property
    def backwards(self) -> tuple[bool, ...]:
        require_choice("direction", self.direction, RUNS_BACKWARDS)
        return RUNS_BACKWARDS[self.direction]

    def functions(self, *defaults: str) -> list[list[Function]]:
        """Each direction's activations. Those that take an alpha or a beta consume the next of its list."""
        count = len(defaults) * len(self.backwards)
        names = self.activations or defaults * len(self.backwards)
        if len(names) < count:
            raise invalid(f"activations must have {count} entries, found {len(names)}")
        supplies = iter(self.activation_alpha), iter(self.activation_beta)
        functions = [named_activation(name, (next(supply, None) for supply in supplies)) for name in names]
        return [functions[start : start + len(defaults)] for start in range(0, count, len(defaults))]

    def clipped(self, x: Array) -> Array:
        """A `clip` of 0 is how several converters write that there is none."""
        return x.clip(-self.clip, self.clip) if self.clip > 0 else x

    def biases(self, x: Array, w: Array, r: Array, b: Array | None, gates: int) -> Array:
        """Checks the weights' shapes, and gives the biases as [directions, input's or state's, gates * hidden]."""
        if x.ndim != 3 or r.ndim != 3:
            raise invalid(f"X and R must have 3 axes, found {x.ndim} and {r.ndim}")
        directions, hidden = len(self.backwards), self.hidden_size or r.shape[2]
        require_shape("W", w, [directions, gates * hidden, x.shape[2]])
        require_shape("R", r, [directions, gates * hidden, hidden])
        if b is None:
            return np.zeros((directions, 2, gates * hidden), np.float32)
        require_shape("B", b, [directions, 2 * gates * hidden])
        return widened(b).reshape(directions, 2, gates * hidden)

    def unroll(
        self,
        x: Array,
        directions: Sequence[tuple[Function, Cell]],
        hidden: int,
        lengths: Array | None,
        *initial: Array | None,
    ) -> tuple[Array, ...]:
        """The outputs and the final states. A direction is its projection of the inputs and its cell."""
        require_choice("layout", self.layout, (0, 1))
        sequence = widened(x.swapaxes(0, 1) if self.layout else x)
        steps, batch, width = sequence.shape
        states = np.zeros((len(initial), len(directions), batch, hidden), sequence.dtype)
        for state, given in zip(states.swapaxes(1, 2) if self.layout else states, initial, strict=True):
            if given is not None:
                require_shape("an initial state", given, state.shape)
                state[...] = given
        running = _running(lengths, steps, batch)
        y = np.empty((steps, len(directions), batch, hidden), sequence.dtype)
        for index, ((project, cell), backwards) in enumerate(zip(directions, self.backwards, strict=True)):
            gates = project(sequence.reshape(steps * batch, width))
            gates = gates.reshape(steps, batch, gates.shape[1])
            current = tuple(states[:, index])
            for step in reversed(range(steps)) if backwards else range(steps):
                raise_if_stopped()
                following = cell(gates[step], *current)
                current = following if running is None else tuple(np.where(running[step], following, current))
                y[step, index] = current[0]
            states[:, index] = current
        if running is not None:
            y, states = np.where(running[:, None], y, 0), np.where(running.any(axis=0), states, 0)
        if not steps:  # Like an empty sequence among others, it ends in zeros.
            states[...] = 0
        if self.layout:
            y, states = y.transpose(2, 0, 1, 3), states.swapaxes(1, 2)
        return y.astype(x.dtype, copy=False), *states.astype(x.dtype, copy=False)


def _running(lengths: Array | None, steps: int, batch: int) -> Array | None:
    """Whether each sequence has each step, [steps, batch, 1]; None if all have all."""
    if lengths is None:
        return None
    require_shape("sequence_lens", lengths, [batch])
    require_within("sequence_lens", lengths, steps)
    return None if (lengths == steps).all() else (np.arange(steps)[:, None] < lengths)[..., None]


def _linear(weights: Array, bias: Array | None = None) -> Function:
    transposed = widened(weights).T
    return lambda x: x @ transposed if bias is None else x @ transposed + bias


def recurrent_kernel(op_type: str, *own_attributes: str, domain: str = "") -> Callable[..., Any]:
    """Registers a kernel that takes `Layer`'s attributes as `**shared`."""
    return kernel(op_type, domain=domain, declines=only_attributes(*attrs.fields_dict(Layer), *own_attributes))


@recurrent_kernel("RNN")
def rnn(
    x: Array,
    w: Array,
    r: Array,
    b: Array | None = None,
    lengths: Array | None = None,
    initial_h: Array | None = None,
    **shared: Any,
) -> tuple[Array, ...]:
    layer = Layer(**shared)

    def direction(w: Array, r: Array, bias: Array, functions: list[Function]) -> tuple[Function, Cell]:
        recur, (activate,) = _linear(r), functions
        # ONNX Runtime takes a `clip` of 0 at its word in this operator, and refuses it in the others.
        clipped = np.zeros_like if layer.clip == 0 else layer.clipped
        return _linear(w, bias.sum(axis=0)), lambda gates, h: (activate(clipped(gates + recur(h))),)

    directions = list(map(direction, w, r, layer.biases(x, w, r, b, gates=1), layer.functions("Tanh")))
    return layer.unroll(x, directions, r.shape[2], lengths, initial_h)


@recurrent_kernel("GRU", "linear_before_reset")
def gru(
    x: Array,
    w: Array,
    r: Array,
    b: Array | None = None,
    lengths: Array | None = None,
    initial_h: Array | None = None,
    *,
    linear_before_reset: int = 0,
    **shared: Any,
) -> tuple[Array, ...]:
    layer = Layer(**shared)

    def direction(w: Array, r: Array, bias: Array, functions: list[Function]) -> tuple[Function, Cell]:
        (gate, activate), size = functions, r.shape[1]
        recur_gates = _linear(r[: 2 * size], bias[1, : 2 * size])
        recur_candidate = _linear(r[2 * size :], bias[1, 2 * size :])

        def cell(gates: Array, h: Array) -> tuple[Array]:
            opened = gate(layer.clipped(gates[:, : 2 * size] + recur_gates(h)))
            update, reset = opened[:, :size], opened[:, size:]
            recalled = reset * recur_candidate(h) if linear_before_reset else recur_candidate(reset * h)
            return ((1 - update) * activate(layer.clipped(gates[:, 2 * size :] + recalled)) + update * h,)

        return _linear(w, bias[0]), cell

    directions = list(map(direction, w, r, layer.biases(x, w, r, b, gates=3), layer.functions("Sigmoid", "Tanh")))
    return layer.unroll(x, directions, r.shape[2], lengths, initial_h)


def lstm_cell(
    layer: Layer, recur: Function, peepholes: Array | None, functions: list[Function], input_forget: int
) -> Cell:
    gate, activate, emit = functions

    def opened(gates: Array, index: int, c: Array) -> Array:
        return gate(layer.clipped(gates[:, index] if peepholes is None else gates[:, index] + peepholes[index] * c))

    def cell(gates: Array, h: Array, c: Array) -> tuple[Array, Array]:
        gates = (gates + recur(h)).reshape(len(h), 4, h.shape[1])  # input, output, forget, candidate
        admit = opened(gates, 0, c)
        keep = 1 - admit if input_forget else opened(gates, 2, c)
        c = keep * c + admit * activate(layer.clipped(gates[:, 3]))
        return opened(gates, 1, c) * emit(c), c

    return cell


@recurrent_kernel("LSTM", "input_forget")
def lstm(
    x: Array,
    w: Array,
    r: Array,
    b: Array | None = None,
    lengths: Array | None = None,
    initial_h: Array | None = None,
    initial_c: Array | None = None,
    p: Array | None = None,
    *,
    input_forget: int = 0,
    products: Sequence[tuple[Function, Function]] = (),
    **shared: Any,
) -> tuple[Array, ...]:
    """`products` lets a quantized variant give each direction's multiplications by W and by R."""
    layer = Layer(**shared)
    biases, hidden = layer.biases(x, w, r, b, gates=4).sum(axis=1), r.shape[2]
    if p is not None:
        require_shape("P", p, [len(w), 3 * hidden])
    peepholes = [None] * len(w) if p is None else widened(p).reshape(len(w), 3, hidden)

    def direction(
        product: tuple[Function, Function], bias: Array, peepholes: Array | None, functions: list[Function]
    ) -> tuple[Function, Cell]:
        project, recur = product
        return lambda x: project(x) + bias, lstm_cell(layer, recur, peepholes, functions, input_forget)

    products = products or list(zip(map(_linear, w), map(_linear, r), strict=True))
    directions = list(map(direction, products, biases, peepholes, layer.functions("Sigmoid", "Tanh", "Tanh")))
    return layer.unroll(x, directions, hidden, lengths, initial_h, initial_c)
