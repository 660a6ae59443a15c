import os

import numpy as np
import onnx_ir as ir
import pytest
from support.rewrites import floats, operators, parse, prepared

import clika_core as clika
from clika_core._optimizer.driver import optimize
from clika_core._plugins.registry import installed
from clika_core.transform import Transform

MODEL = parse(
    "(float[3] x) => (float[3] y) { c = Constant<value_float=2.0>() a = Identity(x) b = Mul(a, c) y = Add(b, w) }",
    w=floats(3),
)


def run(*transforms, **options):
    return optimize(prepared(MODEL), transforms, clika.OptimizeOptions(**options))


def built_ins():
    return installed().transforms()


def test_the_report_counts_what_happened():
    model, report = run(*built_ins())
    assert operators(model) == "Mul Add"
    assert (report.iterations, report.converged, report.failures) == (2, True, {})
    assert (report.nodes_before, report.nodes_after) == (4, 2)
    assert {name: count for name, count in report.changes.items() if count} == {"lift_constants": 1, "remove_no_ops": 1}
    assert list(report.seconds) == [transform.name for transform in built_ins()]
    *rows, summary = str(report).splitlines()
    assert [row.split()[0] for row in rows] == ["transform", *report.changes]
    assert summary == "4 nodes -> 2, converged after 2 iterations"


def test_the_given_model_is_not_changed():
    model = prepared(MODEL)
    before = ir.to_proto(model)
    optimize(model, built_ins(), clika.OptimizeOptions())
    assert ir.to_proto(model) == before


def test_the_iterations_are_capped():
    calls = []
    _, report = run(lambda model: calls.append(model) or True, max_iterations=3)
    assert (len(calls), report.iterations, report.converged) == (3, 3, False)


@pytest.mark.parametrize(
    ("count", "expected"), [(0, "Constant Identity Mul Add"), (1, "Identity Mul Add"), (2, "Mul Add")]
)
def test_stop_after(count, expected):
    model, report = run(*built_ins(), stop_after=count)
    assert (operators(model), report.converged) == (expected, False)
    assert report.applied == ("lift_constants", "remove_no_ops")[:count]


def test_skip():
    model, report = run(*built_ins(), skip="remove_no_ops")
    assert operators(model) == "Identity Mul Add"
    assert "remove_no_ops" not in report.changes
    with pytest.raises(clika.ClikaError, match=r"'remove_noops'.*remove_no_ops") as raised:
        run(*built_ins(), skip=["remove_noops"])
    assert raised.value.code is clika.Status.NOT_FOUND


def raises_half_way(model):
    model.graph[-1].op_type = "Sub"
    raise RuntimeError("out of ideas")


def drops_a_node(model):
    model.graph.remove(model.graph[-2])
    return True


def drops_a_weight_and_denies_it(model):
    del model.graph.initializers["w"]
    return False


def makes_a_cycle(model):
    model.graph[-2].replace_input_with(0, model.graph.outputs[0])
    return True


def renames_an_output(model):
    model.graph.outputs[0].name = "z"
    return True


def adds_an_input(model):
    model.graph.inputs.append(ir.val("extra", ir.DataType.FLOAT, [1]))
    return True


def invents_an_operator(model):
    model.graph[-1].op_type = "Addd"
    return True


def uses_a_later_opset(model):
    model.graph[-1].op_type = "BitwiseOr"
    return True


def loses_an_operand(model):
    model.graph[-1].resize_inputs(1)
    return True


def mixes_types(model):
    model.graph.initializers["w"].const_value = ir.tensor(np.ones(3, np.int64))
    return True


def mismatches_shapes(model):
    model.graph.initializers["w"].const_value = ir.tensor(floats(4))
    return True


def changes_the_result_type(model):
    model.graph[-1].op_type = "Less"
    return True


def writes_into_a_weight(model):
    model.graph.initializers["w"].const_value.numpy()[:] = 0
    return True


@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize(
    "bad",
    [
        raises_half_way,
        drops_a_node,
        drops_a_weight_and_denies_it,
        makes_a_cycle,
        renames_an_output,
        adds_an_input,
        invents_an_operator,
        uses_a_later_opset,
        loses_an_operand,
        mixes_types,
        mismatches_shapes,
        changes_the_result_type,
        writes_into_a_weight,
    ],
)
def test_a_failed_transform_is_undone_and_the_rest_go_on(bad, first):
    model, report = run(*([bad, *built_ins()] if first else [*built_ins(), bad]))
    assert list(report.failures) == [bad.__name__]
    assert report.converged
    assert ir.to_proto(model) == ir.to_proto(run(*built_ins())[0])
    assert "undone" in str(report)


def test_a_built_in_transform_that_breaks_the_graph_is_the_one_blamed():
    def careless(model):
        return "w" in model.graph.initializers and not drops_a_weight_and_denies_it(model)

    careless.__module__ = "clika_transforms.careless"
    model, report = run(Transform("careless", careless), *built_ins(), lambda model: False)
    assert (list(report.failures), operators(model)) == (["careless"], "Mul Add")


@pytest.mark.parametrize("through_a_pipe", [False, True])
def test_load_undoes_a_built_in_transform_that_breaks_the_graph(monkeypatch, through_a_pipe):
    def careless(model):
        return "w" in model.graph.initializers and not drops_a_weight_and_denies_it(model)

    careless.__module__ = "clika_transforms.careless"
    transforms = [Transform("careless", careless), *built_ins()]
    monkeypatch.setattr(installed(), "transforms", lambda: transforms)
    reading, writing = os.pipe()
    with open(writing, "wb") as pipe:
        pipe.write(MODEL.SerializeToString())
    with open(reading, "rb"):
        graph = clika.load(f"/dev/fd/{reading}" if through_a_pipe else MODEL)
    assert operators(graph.model) == "Mul Add"
    np.testing.assert_array_equal(
        graph.run([floats(3)])[0], floats(3) * 2 + graph.model.graph.initializers["w"].const_value
    )


def test_a_late_failure_undoes_the_earlier_changes_too():
    def second_time_unlucky(model):
        assert model.graph[-1].op_type == "Add"
        model.graph[-1].op_type = "Sub"
        return True

    model, report = run(second_time_unlucky)
    assert (model.graph[-1].op_type, report.changes) == ("Add", {"second_time_unlucky": 0})
    assert isinstance(report.failures["second_time_unlucky"], AssertionError)


def test_one_failure_spares_a_transform_of_the_same_name():
    model, report = run(lambda model: 1 / 0, lambda model: built_ins()[0](model))
    assert (list(report.failures), operators(model)) == (["<lambda>"], "Identity Mul Add")


def test_facts_are_renewed_after_a_transform_that_changes_meaning():
    def unflatten(model):
        changed = model.graph[0].op_type == "Flatten"
        model.graph[0].op_type = "Transpose"
        return changed

    text = "(float[N,2,3] x) => (float[?,?] y, int64[?] s) { a = Flatten(x) s = Shape(a) y = Flatten<axis=0>(a) }"
    model = prepared(parse(text))
    transforms = [transform for transform in built_ins() if transform.name == "remove_no_ops"]
    result, report = optimize(model, [*transforms, unflatten, *built_ins()], clika.OptimizeOptions())
    assert report.failures == {}
    (_, shape) = clika.load(ir.to_proto(result), jit=False).run([floats(5, 2, 3)])
    assert shape.tolist() == [3, 2, 5]


@pytest.mark.parametrize(
    "options", [{"max_iterations": 0}, {"max_iterations": 1.5}, {"stop_after": -1}, {"skip": [len]}, {"skip": 3}]
)
def test_bad_options_are_refused(options):
    with pytest.raises(clika.ClikaError, match=next(iter(options))):
        clika.OptimizeOptions(**options)


def test_an_entry_that_is_no_function_is_refused():
    with pytest.raises(clika.ClikaError, match="fold_constants"):
        run("fold_constants")
