"""Operators that others add, through `register_operator` or the hook."""

import contextlib
import itertools
import re
import subprocess
import sys
import types
from pathlib import Path

import attrs
import numpy as np
import pytest
from support.accelerators import usable
from support.fake_device import registered
from support.runtime import equal, floats, model, refused

import clika_core as clika
from clika_core.ops import (
    Inferred,
    Operator,
    apply,
    check,
    product,
    register_operator,
    result,
    unregister_operator,
    where,
)

TIMES = Operator(
    "Times",
    domain="my",
    compute=lambda x, *, by: x * np.float32(by),
    shape=lambda c, x, *, by: result(x.dtype, x.shape, by=by),
    lower=lambda b, x, *, by: x * by,
)
W, X = floats(8, 4), floats(5, 8)
EXPECTED = np.maximum(X @ W * -2, 0)


def layer():
    text = "(float[N,8] x) => (float[N,4] y) { p = MatMul(x, w) t = my.Times<by=-2.0>(p) y = Relu(t) }"
    return model(text, w=W)


@contextlib.contextmanager
def added(operator):
    register_operator(operator)
    try:
        yield
    finally:
        unregister_operator(operator)


def placement(graph):
    return {node.name: node for node in graph.placement_report()}


@pytest.mark.parametrize("device", ["cpu", "opencl"])
def test_it_fuses_into_one_kernel_with_its_neighbours(device):
    with added(TIMES), clika.load(layer(), usable(device), cpu_fallback=False) as graph:
        equal(graph.run([X], options=clika.ExecutionOptions(profile=True)), [EXPECTED])
        assert [list(step.nodes) for step in graph.executor.profile if step.nodes] == [["p", "t", "y"]]


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("left_out", [(), ("lower",), ("lower", "shape")], ids=str)
def test_compute_is_enough_on_the_cpu(left_out, jit):
    with added(attrs.evolve(TIMES, **dict.fromkeys(left_out))), clika.load(layer(), jit=jit) as graph:
        for rows in (5, 0, 2):
            equal(graph.run([X[:rows]]), [EXPECTED[:rows]])


def test_compute_is_the_fallback_of_other_devices():
    with added(attrs.evolve(TIMES, lower=None)):
        with pytest.warns(match="Times"), clika.load(layer(), usable("opencl")) as graph:
            equal(graph.run([X]), [EXPECTED])
        with refused("UNIMPLEMENTED", "my.Times"):
            clika.load(layer(), "opencl", cpu_fallback=False)


def test_a_declined_node_is_computed():
    with added(attrs.evolve(TIMES, declines=lambda node: "negative" if node.attributes["by"] < 0 else None)):
        graph = clika.load(layer())
    equal(graph.run([X]), [EXPECTED])
    assert "numpy" in placement(graph)["t"].kernel


def test_the_hook_gives_the_same_records():
    plugin = types.ModuleType("acme")
    plugin.clika_operators = clika.hookimpl(lambda: [TIMES])
    with registered(plugin), clika.load(layer()) as graph:
        equal(graph.run([X]), [EXPECTED])
        assert len({node.kernel for node in graph.placement_report()}) == 1
    with refused("UNIMPLEMENTED", "my.Times"):
        clika.load(layer())


def test_several_outputs_and_an_omitted_input():
    def shape(c, x, unused, y):
        both = c.broadcast(x.shape, y.shape)
        return Inferred([(x.dtype, both), (bool, both)])

    def both(x, unused, y):
        return x + y, x < y

    operator = Operator("Both", "my", compute=both, shape=shape, lower=lambda b, *inputs: both(*inputs))
    text = '(float[N,8] x, float[M,8] y) => (float[?,8] s, bool[?,8] l) { s, l = my.Both(x, "", y) }'
    with added(operator):
        for jit in (False, True):
            graph = clika.load(model(text), jit=jit)
            for y in (X[::-1], X[:1]):
                equal(graph.run([X, y]), [X + y, X < y])  # noqa: SIM300


def test_an_upgrade_runs_for_older_versions_only():
    def rename(rewrite):
        rewrite.attributes["by"] = rewrite.take("factor")

    with added(attrs.evolve(TIMES, upgrades={2: rename})):
        for version, attribute in ((1, "factor"), (2, "by")):
            proto = layer()
            proto.opset_import[1].version, proto.graph.node[1].attribute[0].name = version, attribute
            equal(clika.load(proto).run([X]), [EXPECTED])


@pytest.mark.parametrize("jit", [False, True])
def test_a_finalized_graph_keeps_its_operator_when_it_plans_again(jit):
    # The ranks differ between runs, so each run needs a new plan, which folds the node with the constant input.
    proto = model(
        "(float[] x) => (float[] y) { k = my.Times<by=2.0>(w) t = my.Times<by=3.0>(x) y = Add(t, k) }", w=X[0]
    )
    proto.graph.input[0].type.tensor_type.ClearField("shape")
    proto.graph.output[0].type.tensor_type.ClearField("shape")
    plus = attrs.evolve(TIMES, compute=lambda x, *, by: x + np.float32(by), lower=lambda b, x, *, by: x + by)
    register_operator(TIMES)
    earlier = clika.load(proto, jit=jit)
    with added(plus):
        later = clika.load(proto, jit=jit)
        equal(earlier.run([X]), [X * 3 + X[0] * 2])
    equal(earlier.run([X[None]]), [X[None] * 3 + X[0] * 2])
    equal(later.run([X]), [X + 5 + X[0]])


@pytest.mark.parametrize(("pure", "expected"), [(False, [0, 1, 2]), (True, [0, 0, 0])])
def test_only_a_pure_operator_is_folded(pure, expected):
    calls = itertools.count()
    counter = Operator("Count", "my", compute=lambda x: x + next(calls), shape=lambda c, x: result(x.dtype, x.shape))
    proto = model("(float x) => (float y) { n = my.Count(w) y = Add(x, n) }", w=np.float32(0))
    with added(attrs.evolve(counter, pure=True) if pure else counter), clika.load(proto) as graph:
        results = [graph.run([np.zeros((), np.float32)])[0] for _ in range(3)]
    assert [y - results[0] for y in results] == expected


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"shape": None}, "`lower` needs `shape`"),
        ({"lower": None, "declines": print}, "`declines` needs `lower`"),
        ({"compute": None, "shape": None, "lower": None}, "needs `compute`"),
        ({"compute": 3}, "`compute` must be a function"),
        ({"fuses_as": "fast"}, "`fuses_as` must be one of"),
        ({"upgrades": [print]}, "`upgrades` must map"),
        ({"op_type": ""}, "needs a name"),
    ],
)
def test_a_bad_record_is_refused(fields, message):
    with refused("INVALID_ARGUMENT", message):
        attrs.evolve(TIMES, **fields)


@pytest.mark.parametrize(("op_type", "domain"), [("Relu", ""), ("Det", "ai.onnx"), ("BiasGelu", "com.microsoft")])
def test_a_built_in_operator_cannot_be_replaced(op_type, domain):
    with refused("INVALID_ARGUMENT", op_type, "built in"):
        register_operator(Operator(op_type, domain, compute=lambda x: -x))


@pytest.mark.parametrize("jit", [False, True])
def test_a_plugins_record_of_a_built_in_operator_is_ignored(jit):
    plugin = types.ModuleType("acme")
    plugin.clika_operators = clika.hookimpl(lambda: [TIMES, Operator("Relu", compute=lambda x: -x)])
    with registered(plugin), pytest.warns(RuntimeWarning, match="Relu is ignored"):
        equal(clika.load(layer(), jit=jit).run([X]), [EXPECTED])


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        (lambda c, x, *, by: check(by > 0, "by must be positive"), "by must be positive"),
        (lambda c, x, *, by: 1 / 0, "its shape rule failed: ZeroDivisionError"),
        (lambda c, x, *, by: x.shape, "must return result"),
        (lambda c, x, *, by: result(x.dtype, (-1, 4)), "found -1"),
        (lambda c, x, *, by: result(x.dtype, (2.5, 4)), "found 2.5"),
    ],
)
def test_a_failing_rule_names_the_node_and_the_cause(shape, message):
    with added(attrs.evolve(TIMES, shape=shape)), refused("INVALID_ARGUMENT", "my.Times node 't'", message):
        clika.load(layer()).run([X])


def test_a_rule_that_fails_after_sizes_came_from_data_is_reported_too():
    text = "(float[N] x) => (float[1,?] y) { at = NonZero(x) real = Cast<to=1>(at) y = my.Times<by=2.0>(real) }"
    with added(attrs.evolve(TIMES, shape=lambda c, x, *, by: 1 / 0)), pytest.warns(match="shape rule failed"):
        equal(clika.load(model(text)).run([np.float32([0, 5, 7])]), [np.float32([[2, 4]])])


@pytest.mark.parametrize(
    ("lower", "message"),
    [
        (lambda b, x, *, by: 1 / 0, "ZeroDivisionError"),
        (lambda b, x, *, by, other: x, "missing 1 required"),
        (lambda b, x, *, by: None, "must return a Tensor"),
        (lambda b, x, *, by: x.transpose((1, 0)), "does not broadcast"),
        (lambda b, x, *, by: x + x.cut(1, 0, 2), "does not broadcast"),
        (lambda b, x, *, by: x.cut(1, 1, 4), "do not lie in an axis of 4"),
        (lambda b, x, *, by: x.reshape((-1, 4)), "cannot reshape"),
        (lambda b, x, *, by: product(x, x), "cannot multiply"),
        (lambda b, x, *, by: x + b.positions(x.shape, 0), "tensors of one type"),
        (lambda b, x, *, by: x.cast(np.int32) * 0.5, "would cut 0.5"),
        (lambda b, x, *, by: where(x == 0, x, by), "not with =="),
        (lambda b, x, *, by: x if x > 0 else -x, "not with `if`"),
        (lambda b, x, *, by: apply("cube", x), "no elementwise operation"),
        (lambda b, x, *, by: apply("exp", x.cast(np.int32)), "does not take tensors of int32"),
        (lambda b, x, *, by: x.reduce("mean", [-1]), "found 'mean'"),
        (lambda b, x, *, by: x * W[0], "b.constant"),
    ],
)
def test_a_failing_lowering_is_reported_and_compute_takes_over(lower, message):
    with added(attrs.evolve(TIMES, lower=lower)), pytest.warns(RuntimeWarning, match=f"my.Times node 't'.*{message}"):
        equal(clika.load(layer()).run([X]), [EXPECTED])


def test_the_programs_in_the_guide_run():
    guide = (Path(__file__).parents[2] / "docs/adding-an-operator.md").read_text()
    program = "\n".join(re.findall(r"```python\n(.*?)```", guide, re.DOTALL))
    subprocess.run([sys.executable, "-Werror::RuntimeWarning", "-c", program], check=True)
