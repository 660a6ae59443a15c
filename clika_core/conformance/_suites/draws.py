"""Node cases whose expected values come from one random generator, which the specification does not prescribe.

They run on many copies of their first input, and are checked for the distribution that it does prescribe.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np
import onnx

from clika_core._types import Array
from clika_core.conformance._cases import Settings
from clika_core.conformance._comparison import compare, compare_types, require
from clika_core.conformance._outputs import ExpectedOutputs

COPIES = 2000
# A fair generator strays this many standard deviations once in 500 million tries.
SIGMAS = 6


def promise_of(operator: str, check: ExpectedOutputs) -> Callable[[Settings], None] | None:
    if operator not in ("Bernoulli", "Dropout"):
        return None
    assert isinstance(check.model, onnx.ModelProto)
    node = check.model.graph.node[0]
    if operator == "Bernoulli":
        # ONNX's function body for Bernoulli gives 1 where a uniform draw is above p, so with probability 1 - p.
        return functools.partial(_bernoulli, check, node.op_type != operator)
    given = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in check.model.graph.initializer}
    ratio, training = ((given | dict(check.data_sets[0].inputs)).get(name) for name in [*node.input, "", ""][1:3])
    return functools.partial(_dropout, check, float(ratio)) if training and ratio else None


def _bernoulli(check: ExpectedOutputs, inverted: bool, settings: Settings) -> None:
    p, (drawn,) = _run_on_copies(check, settings)
    require(np.isin(drawn, (0, 1)).all(), "a draw is neither 0 nor 1")
    _require_frequency("ones", drawn == 1, 1 - p if inverted else p)


def _dropout(check: ExpectedOutputs, ratio: float, settings: Settings) -> None:
    x, (y, *mask) = _run_on_copies(check, settings)
    kept = mask[0] if mask else y != 0
    compare("the output", y, np.where(kept, x / (1 - ratio), 0).astype(y.dtype), check.tolerance)
    _require_frequency("kept elements", kept, np.full(x.shape, 1 - ratio))


def _run_on_copies(check: ExpectedOutputs, settings: Settings) -> tuple[Array, list[Array]]:
    """The first input, and each output with a leading axis for the copies."""
    assert isinstance(check.model, onnx.ModelProto)
    model, data = onnx.ModelProto(), check.data_sets[0]
    model.CopyFrom(check.model)
    first = model.graph.input[0]
    for value in (first, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_value *= COPIES
    x = data.inputs[first.name]
    with settings.load(model) as graph:
        outputs = graph.run({**data.inputs, first.name: np.concatenate([x] * COPIES)})
    for index, (found, expected) in enumerate(zip(outputs, data.outputs, strict=True)):
        compare_types(f"output {index}", found, np.concatenate([expected] * COPIES))
    return x, [output.reshape(COPIES, *x.shape) for output in outputs]


def _require_frequency(what: str, events: Array, p: Array) -> None:
    frequency = events.mean(0)
    is_fair = np.abs(frequency - p) <= SIGMAS * np.sqrt(p * (1 - p) / COPIES)
    require(is_fair.all(), f"the share of {what} should be near {p[~is_fair][:1]}, found {frequency[~is_fair][:1]}")
