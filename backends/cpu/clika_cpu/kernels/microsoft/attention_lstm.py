"""AttnLSTM: TensorFlow's LSTM cell, wrapped in Bahdanau's attention over a memory."""

from typing import Any

import attrs
import numpy as np

from clika_core.backend import Array, invalid
from clika_cpu.kernels.arguments import require_shape
from clika_cpu.kernels.heads import attention_weights
from clika_cpu.kernels.microsoft import DOMAIN
from clika_cpu.kernels.numerics import widened
from clika_cpu.kernels.recurrent import Cell, Function, Layer, lstm_cell, recurrent_kernel
from clika_cpu.kernels.refusals import require_within


@attrs.frozen
class Memory:
    """What one direction attends to, and its weights for that."""

    values: Array
    is_filled: Array
    keys: Array
    query_weights: Array
    score_weights: Array
    output_weights: Array | None

    def recall(self, h: Array) -> Array:
        scores = np.tanh(self.keys + (h @ self.query_weights)[:, None]) @ self.score_weights
        context = (attention_weights(np.where(self.is_filled, scores, -np.inf))[:, None] @ self.values)[:, 0]
        return context if self.output_weights is None else np.hstack([h, context]) @ self.output_weights


@recurrent_kernel("AttnLSTM", "input_forget", domain=DOMAIN)
def attention_lstm(*inputs: Any, input_forget: int = 0, **shared: Any) -> tuple[Array, ...]:
    """`inputs` are those of LSTM, then the weights QW, MW and V, the memory, its lengths, and the weights AW."""
    wide: list[Any] = [x if x is None else widened(x) for x in inputs] + [None] * (14 - len(inputs))
    x, w, r, b, lengths, initial_h, initial_c, p, query_weights, key_weights, score_weights, values, *rest = wide
    filled, output_weights = rest
    if any(part is None for part in (query_weights, key_weights, score_weights, values)):
        raise invalid("the inputs QW, MW, V and M are needed")
    filled = np.full(len(values), values.shape[1]) if filled is None else filled
    require_shape("memory_seq_lens", filled, [x.shape[1]])
    require_within("memory_seq_lens", filled, values.shape[1])
    is_filled = np.arange(values.shape[1]) < filled[:, None]
    values = np.where(is_filled[..., None], values, 0)

    # W's last columns take what the previous step recalled.
    layer, width, hidden = Layer(**shared), x.shape[2], r.shape[2]
    biases = layer.biases(x, w[..., :width], r, b, gates=4).sum(axis=1)

    def direction(index: int, functions: list[Function]) -> tuple[Function, Cell]:
        own_weights = (
            query_weights[index],
            score_weights[index],
            None if output_weights is None else output_weights[index],
        )
        memory = Memory(values, is_filled, values @ key_weights[index], *own_weights)
        peepholes = None if p is None else p[index].reshape(3, hidden)
        step = lstm_cell(layer, lambda h: h @ r[index].T, peepholes, functions, input_forget)

        def cell(gates: Array, h: Array, c: Array, has_begun: Array) -> tuple[Array, ...]:
            recalled = has_begun[:, :1] * memory.recall(h)
            return *step(gates + recalled @ w[index, :, width:].T, h, c), np.ones_like(has_begun)

        return lambda x: x @ w[index, :, :width].T + biases[index], cell

    directions = [direction(*pair) for pair in enumerate(layer.functions("Sigmoid", "Tanh", "Tanh"))]
    outputs = layer.unroll(x, directions, hidden, lengths, initial_h, initial_c, None)
    return tuple(y.astype(inputs[0].dtype, copy=False) for y in outputs[:3])
