"""Generated C against the numpy kernels, in each dialect and tiling."""

import itertools

import pytest
from support.accelerators import check, opened
from support.differential.graphs import RandomGraph
from support.differential.graphs import check as check_graph
from support.gpu_cases import GPU_FAMILIES, OWN_FAMILIES, SAMPLES

from clika_core.conformance import Settings
from clika_core.gpu import _executable

DEVICES = ("opencl", "tiled", "cramped", "double", "cuda")


@pytest.mark.parametrize("case", SAMPLES, ids=repr)
@pytest.mark.parametrize("name", DEVICES)
def test_each_kind_of_kernel(name, case):
    with opened(name) as device:
        kernels = check(case, device, dynamic=True)
    # CUDA has a library for matrices, and a CPU or a small device takes attention apart.
    assert name != "tiled" or case.kernel in kernels


def _variants():
    """The double runs a sample by default. OpenCL's tilings take turns at the cases and at dynamic shapes."""
    for family, cases in GPU_FAMILIES.items():
        for (number, case), name in itertools.product(enumerate(cases), DEVICES):
            is_own = family in OWN_FAMILIES
            is_quick = name == "double" and (is_own or number % 8 == 0)
            is_quick |= name == "cramped" and family == "extremes"
            dynamic = case.is_dynamic and (
                name in ("double", "cramped", "cuda") or (name == "tiled") == (number % 2 == 0)
            )
            is_its_turn = name in ("double", "cuda") or name == DEVICES[number % 3]
            marks = () if is_quick else pytest.mark.slow if is_its_turn else pytest.mark.exhaustive
            yield pytest.param(name, case, dynamic, id=f"{name}-{family}{number}-{case}", marks=marks)


@pytest.mark.parametrize(("name", "case", "dynamic"), list(_variants()))
def test_matches_the_numpy_kernels(name, case, dynamic):
    with opened(name) as device:
        check(case, device, dynamic)


@pytest.mark.parametrize("case", SAMPLES[::3], ids=repr)
def test_large_sizes_switch_to_64_bit_positions(case, monkeypatch):
    monkeypatch.setattr(_executable, "NARROW_LIMIT", 200)
    with opened("double") as device:
        texts, build = [], device.build
        monkeypatch.setattr(device, "build", lambda text, kernels: texts.append(text) or build(text, kernels))
        check(case, device, dynamic=True)
    assert "typedef i64 idx" in texts[-1]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*run on the CPU")
@pytest.mark.parametrize("seed", range(40))
@pytest.mark.parametrize("name", ["opencl", "double"])
def test_random_graphs(name, seed):
    with opened(name) as device:
        check_graph(RandomGraph.from_seed(seed), Settings(device=device, cpu_fallback=True))
