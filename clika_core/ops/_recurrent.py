"""RNN, GRU and LSTM. Their lowerings are the backends' own."""

import functools
from typing import Any

import numpy as np

from clika_core._ir.assumptions import Undecided
from clika_core._plugins.operators import Operator
from clika_core.ops._context import Context, Fact, Inferred, check, common_type
from clika_core.ops._upgrading import drop_hints

_DIRECTIONS = {"forward": 1, "reverse": 1, "bidirectional": 2}


def _layer(
    c: Context,
    gates: int,
    inputs: tuple[Fact, Fact, Fact, Fact | None, Fact | None],
    states: tuple[Fact | None, ...],
    attributes: dict[str, Any],
) -> Inferred:
    x, w, r, bias, lengths = inputs
    directions, layout = _DIRECTIONS.get(attributes.get("direction", "forward")), attributes.get("layout", 0)
    if directions is None or layout not in (0, 1):
        raise Undecided
    check(x.rank == r.rank == 3, f"X and R must have 3 axes, found {x.rank} and {r.rank}")
    hidden = attributes.get("hidden_size") or r.shape[2]
    steps, batch = x.shape[1::-1] if layout else x.shape[:2]
    c.require_shape(w, [directions, gates * hidden, x.shape[2]])
    c.require_shape(r, [directions, gates * hidden, hidden])
    c.require_shape(bias, [directions, 2 * gates * hidden])
    c.require_shape(lengths, [batch])
    if lengths is not None and lengths.dtype != np.int32:
        raise Undecided
    last = (batch, directions, hidden) if layout else (directions, batch, hidden)
    for state in states:
        c.require_shape(state, last)
    dtype = common_type(x, w, r, bias, *states)
    every = (batch, steps, directions, hidden) if layout else (steps, *last)
    return Inferred([(dtype, every), *((dtype, last) for _ in states)], attributes)


def _with_one_state(
    gates: int,
    c: Context,
    x: Fact,
    w: Fact,
    r: Fact,
    bias: Fact | None = None,
    lengths: Fact | None = None,
    initial_h: Fact | None = None,
    /,
    **attributes: Any,
) -> Inferred:
    return _layer(c, gates, (x, w, r, bias, lengths), (initial_h,), attributes)


def infer_lstm(
    c: Context,
    x: Fact,
    w: Fact,
    r: Fact,
    bias: Fact | None = None,
    lengths: Fact | None = None,
    initial_h: Fact | None = None,
    initial_c: Fact | None = None,
    peepholes: Fact | None = None,
    **attributes: Any,
) -> Inferred:
    inferred = _layer(c, 4, (x, w, r, bias, lengths), (initial_h, initial_c), attributes)
    c.require_shape(peepholes, [r.shape[0], 3 * r.shape[2]])
    common_type(x, peepholes)
    return inferred


OPERATORS = [
    Operator("RNN", upgrades={7: drop_hints}, shape=functools.partial(_with_one_state, 1)),
    Operator("GRU", upgrades={7: drop_hints}, shape=functools.partial(_with_one_state, 3)),
    Operator("LSTM", upgrades={7: drop_hints}, shape=infer_lstm),
]
