"""Optimized and compiled random graphs agree with a float64 evaluation. soak.py runs many more of them."""

import attrs
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.differential.graphs import RECIPES, RandomGraph, agrees, check
from support.fake_device import Plugin, registered
from support.runtime import auditing

from clika_core._plugins.registry import installed
from clika_core.conformance import Settings
from clika_core.conformance._comparison import Mismatch


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_jit_agrees_with_float64(recipe):
    agrees(Settings(device="cpu"), recipe, examples=4)


@settings(max_examples=100, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.integers(0, 2**32))
def test_symbolic_shapes_are_the_real_ones(seed):
    with auditing():
        check(RandomGraph.from_seed(seed), Settings())


def test_nearly_every_element_is_held_to_a_tight_bound():
    shares = [share for seed in range(100) for share in RandomGraph.from_seed(seed).share_checked()]
    assert np.mean(shares) > 0.9


@pytest.mark.parametrize(
    ("op_type", "recipe", "spoil"),
    [
        ("MatMul", "attention", lambda y: y * y.dtype.type(1.0001)),
        ("Softmax", "attention", np.nan_to_num),
        ("Erf", "spelt_out_gelu", lambda y: y.round(5)),
        ("Conv", "convolution_block", lambda y: y.astype(np.float16).astype(y.dtype)),
        ("QuantizeLinear", "quantized_layer", lambda y: y | 1),
    ],
)
def test_a_slightly_wrong_kernel_is_caught_and_cut_down_to_its_node(op_type, recipe, spoil):
    right = installed().kernels("cpu")[op_type][0]

    def wrong(*inputs, **attributes):
        return spoil(right.bind(attributes, 1)(*inputs))

    plugin = Plugin("cpu", kernels=[attrs.evolve(right, function=wrong, priority=99, factory=False)])
    with pytest.raises(Mismatch) as caught:
        for seed in range(40):
            graph = RandomGraph.from_seed(seed, [recipe])  # While the right kernel is in charge.
            with registered(plugin):
                check(graph, Settings(jit=False))
    nodes = [line for line in str(caught.value).splitlines() if line.startswith("   ")]
    assert len(nodes) == 1
    assert op_type in nodes[0]
