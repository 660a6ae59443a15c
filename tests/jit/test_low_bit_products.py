"""MatMulNBits with activations in int8."""

import numpy as np
import onnxruntime
import pytest
from support.jit.cases import Case, normal
from support.jit.emulation import load_on_host
from support.jit.families import FAMILIES, few_bits
from support.jit.guards import HOST, compiling_for
from support.jit.stand_in import WIDER, standing_in_for

import clika_core as clika

DEPTH, COLUMNS = 128, 40


def in_float32(case, x):
    with clika.load(case.model(dynamic=True), optimize=False, jit=False) as graph, np.errstate(all="ignore"):
        return graph.run({"x": x})[0]


def in_int8(case, x):
    with clika.load(case.model(dynamic=True), threads=1) as graph:
        return graph.run({"x": x})[0]


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(("block", "zeros"), [(16, True), (32, False), (128, True)])
def test_the_rounding_costs_no_more_than_in_onnx_runtime(bits, block, zeros):
    case = few_bits(bits, block, DEPTH, COLUMNS, zeros=zeros, int8=True)
    x = normal(50, DEPTH).array() ** 3
    (theirs,) = onnxruntime.InferenceSession(case.model(dynamic=True).SerializeToString()).run(None, {"x": x})
    exact = in_float32(case, x)
    errors = [np.linalg.norm(y - exact) / np.linalg.norm(exact) for y in (in_int8(case, x), theirs)]
    assert errors[0] < 0.01
    # ONNX Runtime does not round on every processor.
    assert errors[0] <= 1.01 * errors[1] or errors[1] < 1e-5


@pytest.mark.parametrize(("bits", "zeros"), [(4, False), (4, True), (8, False), (8, True)])
def test_the_largest_codes_and_activations_do_not_saturate(bits, zeros):
    case = few_bits(bits, 32, DEPTH, COLUMNS, zeros=zeros, int8=True)
    case.constants["w"][::2], case.constants["w"][1::2] = 0, 255
    x = np.repeat(np.float32([[127], [-127]] * 3), DEPTH, axis=1)
    expected = in_float32(case, x)
    np.testing.assert_allclose(in_int8(case, x), expected, atol=1e-5 * abs(expected).max())


@pytest.mark.parametrize(("bits", "zeros"), [(4, False), (8, True)])
def test_unusual_rows_give_what_float32_would_and_leave_the_others_alone(bits, zeros):
    case = few_bits(bits, 32, DEPTH, COLUMNS, zeros=zeros, int8=True)
    case.constants["s"] /= 2**bits
    usual = case.inputs["x"].array(sizes={"N": 11})
    x = usual.copy()
    x[0] = 0
    x[1] *= np.float32(2.0**120)
    x[2] *= np.float32(2.0**-110)
    x[3, 5] = np.nan
    x[4, 70] = -np.inf
    x[5, [1, 2, 100]] = np.inf, -np.inf, np.inf
    x[6], x[6, 9] = 0, np.finfo(np.float32).max
    actual, expected = in_int8(case, x), in_float32(case, x)
    assert np.isinf(expected[5]).any() and np.isnan(expected[5]).any()
    for row, wanted in zip(actual[:7], expected, strict=False):
        np.testing.assert_allclose(row, wanted, atol=1e-5 * abs(wanted[np.isfinite(wanted)]).max(initial=0))
    np.testing.assert_array_equal(actual[7:], in_int8(case, usual)[7:])


def test_products_of_one_input_round_it_once():
    single = few_bits(4, 32, DEPTH, COLUMNS, int8=True)
    call = single.text.removeprefix("p = ").removesuffix("(x, w, s) y = Neg(p)")
    text = f"g = {call}(x, w, s) u = {call}(x, v, s) y = Mul(g, u)"
    case = Case(text, tolerance=10, v=~single.constants["w"], **single.constants, **single.inputs)
    programs = []
    with compiling_for(HOST, lambda program, partition: programs.append(program)):
        case.check(True, (1, 3))
    assert {len(program.steps()) for program in programs} == {2}


ON_WIDER_TARGETS = [
    pytest.param(case, name, id=f"{number}-{name}", marks=[pytest.mark.slow] * (number not in (1, 3)))
    for name in WIDER
    for number, case in enumerate(FAMILIES["low_bits"])
]


@pytest.mark.skipif(not HOST.is_x86, reason="needs an x86 processor")
@pytest.mark.parametrize(("case", "target"), ON_WIDER_TARGETS)
def test_the_wider_forms_compile_and_are_right_with_their_instructions_spelled_out(case, target):
    with compiling_for(WIDER[target], lambda program, _: None, load_on_host):
        clika.load(case.model(dynamic=True), optimize=False).close()
    with standing_in_for(WIDER[target]):
        case.check(dynamic=True, threads=[2])
