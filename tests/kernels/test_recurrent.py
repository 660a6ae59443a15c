"""RNN, GRU and LSTM, against ONNX Runtime."""

import numpy as np
import pytest
from support.oracle import Case, assert_close, other_noise
from support.single_node import noise

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
STEPS, BATCH, WIDTH, HIDDEN = 5, 3, 4, 6


def layer(op_type, lengths=None, *, steps=STEPS, dtype=np.float32, **attributes):
    count, rows = 2 if attributes.get("direction") == "bidirectional" else 1, GATES[op_type] * HIDDEN
    weights = [noise(count, rows, WIDTH) / 2, noise(count, rows, HIDDEN) / 2, noise(count, 2 * rows)]
    states = [other_noise(count, BATCH, HIDDEN, seed=seed) for seed in range(2 if op_type == "LSTM" else 1)]
    peepholes = [noise(count, 3 * HIDDEN)] if op_type == "LSTM" else []
    inputs = [x.astype(dtype) for x in (noise(steps, BATCH, WIDTH), *weights, *states, *peepholes)]
    inputs.insert(4, None if lengths is None else np.array(lengths, np.int32))
    return Case(op_type, *inputs, outputs=1 + len(states), **{"hidden_size": HIDDEN} | attributes)


@pytest.mark.parametrize("op_type", GATES)
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("lengths", [None, [5, 2, 0]])
def test_directions_and_lengths(op_type, direction, lengths):
    layer(op_type, lengths, direction=direction).assert_matches_onnxruntime()


@pytest.mark.parametrize(
    "case",
    [
        *(layer(op_type, clip=0.4) for op_type in GATES),
        layer("RNN", clip=0.0),
        layer("RNN", clip=-1.0),
        layer("GRU", linear_before_reset=1),
        layer("LSTM", input_forget=1),
        layer("RNN", activations=["Relu"]),
        layer("GRU", activations=["HardSigmoid", "Softsign"], activation_alpha=[0.3], activation_beta=[0.4]),
        layer(
            "LSTM",
            activations=["Sigmoid", "LeakyRelu", "ScaledTanh"],
            activation_alpha=[0.2, 1.5],
            activation_beta=[0.7],
        ),
        layer(
            "GRU",
            direction="bidirectional",
            activations=["Sigmoid", "Elu", "Sigmoid", "Affine"],
            activation_alpha=[0.5, 0.2],
            activation_beta=[0.1],
        ),
    ],
    ids=repr,
)
def test_attributes(case):
    case.assert_matches_onnxruntime()


def test_batch_first_layout_only_moves_axes():
    y, h, c = layer("LSTM", [5, 2, 3], direction="bidirectional").run()
    case = layer("LSTM", [5, 2, 3], direction="bidirectional", layout=1)
    for name in ("x0", "x5", "x6"):
        case.feeds[name] = case.feeds[name].swapaxes(0, 1)
    assert_close(case.run(), [y.transpose(2, 0, 1, 3), h.swapaxes(0, 1), c.swapaxes(0, 1)])


def test_half_precision_rounds_once():
    half, single = layer("LSTM", dtype=np.float16), layer("LSTM")
    single.feeds = {name: x.astype(np.float32) for name, x in half.feeds.items()}
    assert_close(half.run(), [y.astype(np.float16) for y in single.run()], 0)


@pytest.mark.parametrize("op_type", GATES)
@pytest.mark.parametrize("lengths", [None, [0, 0, 0]])
def test_no_steps_end_in_zeros(op_type, lengths):
    y, *states = layer(op_type, lengths, steps=0).run()
    assert y.shape == (0, 1, BATCH, HIDDEN)
    assert_close(states, [np.zeros((1, BATCH, HIDDEN), np.float32)] * len(states), 0)


@pytest.mark.parametrize("op_type", ["GRU", "LSTM"])
def test_a_clip_of_zero_is_none_in_a_gated_layer(op_type):
    assert_close(layer(op_type, clip=0.0).run(), layer(op_type).run(), 0)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (layer("LSTM", [6, 1, 1]), "sequence_lens"),
        (layer("GRU", hidden_size=5), "W must have shape"),
        (layer("RNN", direction="sideways"), "direction"),
        (layer("RNN", activations=["Cube"]), "activation"),
        (layer("LSTM", activations=["Tanh"]), "3 entries"),
    ],
)
def test_refuses(case, message):
    case.assert_refused(message)
