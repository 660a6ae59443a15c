"""Generated kernels against the numpy kernels, on each processor that this machine can stand in for."""

import itertools

import pytest
from support.jit.families import FAMILIES
from support.jit.guards import TARGETS, compiling_for

THREADS = (1, 2, 16)


def _variants():
    """Each case runs on the host and on one narrower target by default. The other combinations are slow tests."""
    for family, cases in FAMILIES.items():
        for (number, case), name in itertools.product(enumerate(cases), TARGETS):
            for dynamic in (False, True) if case.is_dynamic else (False,):
                is_first = dynamic == (case.is_dynamic and (name == "host") == (number % 3 > 0))
                is_default = is_first and (name in ("host", "avx2") or family in ("bytes", "low_bits"))
                threads = THREADS if name == "host" or not is_default else THREADS[1:2]
                label = f"{family}{number}-{case}-{name}-{'dynamic' if dynamic else 'static'}"
                yield pytest.param(case, name, dynamic, threads, id=label, marks=() if is_default else pytest.mark.slow)


@pytest.mark.parametrize(("case", "target", "dynamic", "threads"), list(_variants()))
def test_matches_the_numpy_kernels_inside_its_buffers(case, target, dynamic, threads):
    with compiling_for(TARGETS[target]):
        case.check(dynamic, threads)
