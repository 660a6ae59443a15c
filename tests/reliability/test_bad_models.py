"""A sample of the fuzzer's run, and a case for each kind of fault that it has found."""

import numpy as np
import pytest
from support.fuzzing.seeds import kernel_seeds
from support.fuzzing.trials import Outcome, fuzz
from support.jit.cases import BF16, Case, anything, byte_weights, fed, normal, uniform, weights
from support.jit.guards import HOST, compiling_for
from support.processes import alone
from support.runtime import refused

import clika_core as clika

MS = "com.microsoft."


def fuzz_a_sample(count):
    outcomes = fuzz([kernel_seeds()], range(count))
    assert outcomes[Outcome.FAULT] == 0
    assert min(outcomes[Outcome.RAN_ON_THE_JIT], outcomes[Outcome.REFUSED_AT_LOAD]) > count // 10


@pytest.mark.parametrize("count", [150, pytest.param(2000, marks=pytest.mark.slow)])
def test_mutated_models_run_or_are_refused(count):
    alone(fuzz_a_sample, count)


@pytest.mark.parametrize(
    "case",
    [
        Case("y = Cast<to=3>(a)", a=uniform(0, 9, 17, dtype=np.int16)),
        Case("y = Cast<to=16>(a)", a=normal(17)),
        Case("y = MatMul(a, b)", a=normal(5, 45, dtype=BF16), b=weights(45, 17, dtype=BF16), tolerance=4),
    ],
    ids=repr,
)
def test_one_narrowed_element_after_the_last_vector_is_stored_narrow(case):
    with compiling_for(HOST):
        case.check(dynamic=False)


BYTES = {"x": anything(2, 4, dtype=np.uint8), "w": byte_weights(4, 3), "s": 0.5, "z": np.uint8(1), "wz": np.int8(0)}
MALFORMED = [
    Case(f'y = {MS}DynamicQuantizeMatMul(x, w, "", wz)', **BYTES | {"x": normal(2, 4)}),
    Case(f'y = {MS}QLinearLeakyRelu<alpha="wrap">(x, s, z, s, z)', **BYTES),
    Case(f"y = {MS}QLinearLeakyRelu<alpah=0.5>(x, s, z, s, z)", **BYTES),
    Case(f'y = {MS}QGemm<alpha="max">(x, s, z, w, s, wz)', **BYTES),
    Case(f"y = {MS}FusedGemm<activation=0.5>(x, w)", x=normal(2, 4), w=weights(4, 3)),
    Case('y = Shape<end="cubic">(x)', x=normal(2, 4)),
]


@pytest.mark.parametrize("case", MALFORMED, ids=repr)
def test_a_missing_input_or_a_wrong_attribute_never_reaches_the_compiler(case):
    with pytest.raises(clika.ClikaError) as caught:
        clika.load(case.model(dynamic=False)).run(next(case.feeds(dynamic=False)))
    assert caught.value.code in (clika.Status.INVALID_ARGUMENT, clika.Status.UNIMPLEMENTED)


def test_nor_does_an_integer_scale():
    case = Case("y = QLinearMatMul(x, whole, z, w, s, wz, s, z)", whole=np.int32(2), **BYTES)
    assert [node.kernel for node in clika.load(case.model(dynamic=False)).placement_report()] == ["numpy:QLinearMatMul"]


def test_an_empty_input_with_huge_other_sizes_is_refused():
    case = Case("y = Unique<axis=1>(x)", x=fed(np.empty((2**46, 4, 2, 0), np.float32)))
    with refused("RESOURCE_EXHAUSTED", "empty shape"):
        clika.load(case.model(dynamic=False)).run(next(case.feeds(dynamic=False)))


def test_the_taps_of_empty_operands_are_not_looped_over():
    spread = Case("y = ConvTranspose(x, w)", x=normal(1, 2, 3, 3), w=np.empty((2, 0, 2**10, 2**11), np.float32))
    (y,) = clika.load(spread.model(dynamic=False), jit=False).run(next(spread.feeds(dynamic=False)))
    assert y.shape == (1, 0, 2**10 + 2, 2**11 + 2)
    x, block = fed(np.empty((1, 0, 1), np.float32)), [2**11, 2**11]
    fold = Case("y = Col2Im(x, block, block)", x=x, block=block)
    (y,) = clika.load(fold.model(dynamic=False), jit=False).run(next(fold.feeds(dynamic=False)))
    assert y.shape == (1, 0, *block)


@pytest.mark.parametrize("text", ["y = Mod(x)", 'y = BitShift<direction="LEFT">("", "")', "y = Mod(x, x, x)"])
def test_an_operator_used_ahead_of_its_opset_needs_its_inputs_too(text):
    with refused("INVALID_ARGUMENT", "input"):
        clika.load(Case(text, x=anything(3, dtype=np.uint8), opset=9).model(dynamic=False))


@pytest.mark.parametrize("operator", ["SkipLayerNormalization", "SkipSimplifiedLayerNormalization"])
def test_too_many_inputs_never_reach_a_lowering(operator):
    case = Case(f"y = {MS}{operator}(x, x, g, g, g, g)", x=normal(2, 3, 4), g=weights(4))
    with refused("INVALID_ARGUMENT", operator):
        clika.load(case.model(dynamic=False)).run(next(case.feeds(dynamic=False)))
