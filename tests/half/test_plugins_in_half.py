"""What a plugin's kernels see of a half-precision model."""

import numpy as np
import pytest
from support.fake_device import FakeTensor, Plugin, fake_device, on_device, registered
from support.models import parse

import clika_core as clika
from clika_core.backend import Kernel
from clika_core.conformance import Outcome, Settings
from clika_core.conformance._cases import Case
from clika_core.conformance._gaps import KnownGaps

X = np.float16([0.25, 300])
BIG = np.float16(2048)
ROUNDED = np.float16([0, 300])
THERE_AND_BACK = "g (float16[N] x) => (float16[N] y) { a = Add(x, big) y = Sub(a, big) }"


def arithmetic(**fields):
    return [on_device("Add", np.add, **fields), on_device("Sub", np.subtract, **fields)]


def cast(x, *, to):
    return FakeTensor(x.device, x.memory.astype({1: np.float32, 10: np.float16}[to]))


def unless_float16(node):
    return None if node.inputs[0].dtype == np.float16 else "float16 only"


def run(model, device, **options):
    with clika.load(model, device, **options) as graph:
        (y,) = graph.run([X])
        assert y.dtype == np.float16
        return y.tolist(), [node.device for node in graph.placement_report()]


@pytest.mark.parametrize("cpu_fallback", [True, False])
@pytest.mark.parametrize(
    ("kernels", "expected"),
    [
        pytest.param([*arithmetic(), Kernel("Cast", cast)], X, id="with Cast"),
        pytest.param([*arithmetic(declines=unless_float16), Kernel("Cast", cast)], ROUNDED, id="without float32"),
    ],
)
def test_a_device_keeps_every_node_that_it_takes(kernels, expected, cpu_fallback):
    with fake_device(kernels) as device:
        found = run(parse(THERE_AND_BACK, big=BIG), device, cpu_fallback=cpu_fallback)
    assert found == (expected.tolist(), ["fake:0"] * 2)


def test_the_cpu_casts_for_a_device_without_cast_if_it_may():
    model = parse(THERE_AND_BACK, big=BIG)
    with fake_device(arithmetic()) as device:
        with pytest.warns(RuntimeWarning, match="lacks Cast:"):
            assert run(model, device) == (X.tolist(), ["fake:0"] * 2)
        assert run(model, device, cpu_fallback=False) == (ROUNDED.tolist(), ["fake:0"] * 2)


@pytest.mark.parametrize(("edition", "is_surprise"), [(1, False), (2, True)])
def test_an_older_list_of_gaps_may_have_a_case_that_float32_mended(tmp_path, edition, is_surprise):
    name, path = "node/attention_4d_causal_fp16_expanded", tmp_path / "gaps.toml"
    path.write_text(f'edition = {edition}\n[[gap]]\nreason = "r"\noutcome = "wrong"\ncases = ["{name}"]')
    assert bool(KnownGaps(path, Settings()).excuse(Case(name, print), Outcome.PASSED)) is is_surprise


def test_a_custom_operator_gets_the_declared_type():
    seen = []

    def look(x):
        seen.append(x.dtype)
        return x

    nodes = "n = Neg(x) m = Neg(n) s = custom.Look(m) a = Add(s, big) y = Sub(a, big)"
    model = parse(f"g (float16[N] x) => (float16[N] y) {{ {nodes} }}", opsets='"": 21, "custom": 1', big=BIG)
    with registered(Plugin("cpu", kernels=[Kernel("Look", look, domain="custom")])):
        assert run(model, "cpu")[0] == X.tolist()
    assert set(seen) == {np.dtype(np.float16)}
