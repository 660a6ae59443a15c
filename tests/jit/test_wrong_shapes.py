"""Generated code checks no shape, so the rules must: one wrong size never reaches a kernel that relies on it."""

import numpy as np
import pytest
from support.jit.cases import SIZES, Case, fed
from support.jit.families import FAMILIES
from support.jit.guards import HOST, compiling_for
from support.jit.operators import OPERATOR_CASES
from support.jit.transformers import TRANSFORMER_CASES

import clika_core as clika

CASES = [*TRANSFORMER_CASES, *OPERATOR_CASES, *(case for cases in FAMILIES.values() for case in cases[::2])]


def misshapen(case):
    """The case on its first sizes, with one axis of one operand shorter, or of size 1, or gone."""
    inputs = {name: x.array(name, SIZES[0]) for name, x in case.inputs.items()}
    for name, array in (inputs | case.constants).items():
        for axis, size in enumerate(np.shape(array)):
            picks = [np.arange(size - 1), *([np.arange(1)] if size > 2 else []), *([0] if axis == 0 else [])]
            for changed in (array.take(pick, axis) for pick in picks if size):
                operands = {key: fed(x) for key, x in inputs.items()} | case.constants
                operands[name] = fed(changed) if name in inputs else changed
                yield f"{name}{list(changed.shape)}", Case(case.text, opset=case.opset, **operands)


def outcome(case, **options):
    try:
        with clika.load(case.model(dynamic=False), optimize=False, threads=1, **options) as graph:
            return [(y.dtype, y.shape) for y in graph.run(next(case.feeds(dynamic=False)))]
    except clika.ClikaError as error:
        return error.code


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=pytest.mark.slow if i % 60 else ()) for i, case in enumerate(CASES)], ids=repr
)
def test_is_refused_or_gives_the_shapes_of_the_numpy_kernels(case):
    """Those kernels broadcast a few operands that the specifications give one shape, so a rule may be stricter."""
    with compiling_for(HOST):
        for label, changed in misshapen(case):
            assert outcome(changed) in (clika.Status.INVALID_ARGUMENT, outcome(changed, jit=False)), label
