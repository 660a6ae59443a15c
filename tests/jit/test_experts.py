"""MoE and QMoE in generated code. tests/jit/test_families.py has their variants."""

import numpy as np
import pytest
from support.jit.cases import fed, normal
from support.jit.families import experts
from support.jit.guards import HOST, compiling_for

import clika_core as clika

KINDS = {"float32": {}, "4 bits": {"bits": 4, "block": 16}, "int8": {"bits": 4, "block": 16, "accuracy_level": 4}}


def test_equal_and_unusual_logits_choose_as_the_numpy_kernel_does():
    case = experts(4, 16, shares=True)
    rows = [[0, -0.0, 0, -0.0, -1], [np.nan, 1, np.inf, 2, 3], [-np.inf] * 5, [-3, -2, -1e-40, -4, -5], [np.nan] * 5]
    case.inputs["logits"] = fed(np.float32(rows))
    with compiling_for(HOST):
        case.at({"N": len(rows)}).check(dynamic=False)


def test_int8_activations_stay_close_to_float32():
    case = experts(**KINDS["int8"], count=3, bias=True).at({"N": 200})
    with compiling_for(HOST):
        ((actual,),) = case.compiled(dynamic=True, threads=2)
    with clika.load(case.model(dynamic=True), jit=False) as graph:
        (expected,) = graph.run(next(case.feeds(dynamic=True)))
    assert 1e-4 < np.linalg.norm(actual - expected) / np.linalg.norm(expected) < 0.02


@pytest.mark.parametrize("kind", KINDS)
def test_a_token_depends_neither_on_its_batch_nor_on_experts_that_it_does_not_choose(kind):
    case = experts(**KINDS[kind], count=4, bias=True).at({"N": 200})
    feeds = next(case.feeds(dynamic=True))
    feeds["logits"][:, 1] = -50
    with clika.load(case.model(dynamic=True), threads=1) as graph:
        (whole,) = graph.run(feeds)
    case.constants["w0" if kind == "float32" else "s0"][1] = np.nan
    with clika.load(case.model(dynamic=True), threads=3) as graph:
        for count in (0, 1, 2, 7, 100):
            (part,) = graph.run({name: x[count : 2 * count] for name, x in feeds.items()})
            assert part.tobytes() == whole[count : 2 * count].tobytes()


@pytest.mark.parametrize("bits", [0, 4])
def test_a_half_precision_batch_whose_logits_have_a_size_of_their_own(bits):
    case = experts(bits, 16, count=8, bias=True)
    case.inputs = {"x": normal("B", "H", 64, dtype=np.float16), "logits": normal("T", 8, dtype=np.float16)}
    case.constants = {name: x.astype(np.float16) if x.dtype == np.float32 else x for name, x in case.constants.items()}
    case.at({"B": 2, "H": 5, "T": 10}).check(dynamic=True)
