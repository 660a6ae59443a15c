"""The operators of published models stay in generated kernels, on dynamic shapes."""

import numpy as np
import pytest
from support.jit.cases import SIZES, Case, fed, normal
from support.jit.guards import HOST, TARGETS, compiling_for
from support.jit.operators import MS, OPERATOR_CASES
from support.jit.transformers import TRANSFORMER_CASES
from support.models import INVALID, refused


@pytest.mark.parametrize("case", [*TRANSFORMER_CASES, *OPERATOR_CASES], ids=repr)
def test_matches_the_numpy_kernels(case):
    with compiling_for(HOST):
        case.check(dynamic=True)


@pytest.mark.slow
@pytest.mark.parametrize("sizes", SIZES, ids=str)
@pytest.mark.parametrize("case", [*TRANSFORMER_CASES, *OPERATOR_CASES], ids=repr)
def test_matches_them_on_static_shapes(case, sizes):
    with compiling_for(TARGETS.get("avx2", HOST)):
        case.at(sizes).check(dynamic=False, threads=[2])


@pytest.mark.parametrize(("last", "bad"), [(9, 9), (-1, -1), (7, 6)])
def test_a_length_outside_the_cache_is_refused(last, bad):
    case = Case(
        f"y, y1, y2 = {MS}GroupQueryAttention<num_heads=1, kv_num_heads=1>(q, q, q, past, past, last, total)",
        q=normal(1, 2, 8),
        past=normal(1, 1, 5, 8),
        last=fed(np.int32([last])),
        total=np.int32(9),
    )
    with compiling_for(HOST), refused(INVALID, f"index {bad} is out of range"):
        case.compiled(dynamic=False)
