"""A model's names may hold codes that a terminal would obey. Whatever clika prints or raises has them escaped."""

import numpy as np
import onnx
import pytest
from support.fake_device import fake_device
from support.runtime import floats, model

import clika_core as clika
from clika_core._cli import main

CODES = "\x1b]0;title\x07\x9b2J\r\x08\u202e"


def hostile():
    nodes = "a = MatMul(x, w)  b = Neg(a)  y = Hardmax(b)"
    proto = model(f"(float[N,3] x) => (float[N,3] y) {{ {nodes} }}", w=floats(3, 3), unused=floats(1))
    graph = proto.graph
    for item in (graph, *graph.input, *graph.output, *graph.initializer, *graph.node):
        item.name += CODES
    for node in graph.node:
        node.input[:], node.output[:] = ([name + CODES for name in names] for names in (node.input, node.output))
    for port in (*graph.input, *graph.output):
        port.type.tensor_type.shape.dim[0].dim_param += CODES
    proto.producer_name = proto.doc_string = graph.doc_string = CODES
    onnx.helper.set_model_props(proto, {CODES: CODES})
    return proto


def damaged(field):
    proto = hostile()
    node = proto.graph.node[1]
    if field == "attribute":
        node.attribute.append(onnx.helper.make_attribute(CODES, 1))
    else:
        setattr(node, field, CODES)
    return proto


def assert_harmless(text):
    assert not set(str(text)) & {character for character in CODES if not character.isprintable()}, ascii(str(text))


def test_reprs_and_reports():
    def failing(_):
        raise RuntimeError(CODES)

    opened = clika.OnnxModel.open(hostile())
    graph = opened.compile()
    graph.transforms.append(failing)
    report = graph.optimize()
    with fake_device() as device, pytest.warns(RuntimeWarning) as warned:
        graph.to(device).finalize()
        printed = [opened, opened.graph, *opened.inputs(), report, graph, graph.placement_report()]
        for item in (*printed, *(warning.message for warning in warned)):
            assert_harmless(f"{item} {item!r}")


@pytest.mark.parametrize("field", ["op_type", "domain", "attribute"])
def test_refusals_of_a_model(field):
    with pytest.raises(clika.ClikaError, match="title") as caught:
        clika.load(damaged(field))
    assert_harmless(caught.value)


def test_refusals_of_a_run():
    graph = clika.load(hostile(), jit=False)
    for inputs in {}, [floats(2)], [np.zeros((2, 3))]:
        with pytest.raises(clika.ClikaError, match="title") as caught:
            graph.run(inputs)
        assert_harmless(caught.value)


@pytest.mark.parametrize(
    "command",
    [
        "inspect",
        "run",
        "run --json",
        "profile --runs 1",
        "optimize out.onnx",
        "bench --seconds 0.01 --against onnxruntime",
    ],
)
def test_commands(command, tmp_path, monkeypatch, capfd):
    """By descriptor, so that what ONNX Runtime logs is seen too."""
    monkeypatch.chdir(tmp_path)
    name, *options = command.split()
    for proto, status in (hostile(), 0), (damaged("domain"), 1):
        onnx.save(proto, "model.onnx")
        assert main([name, "model.onnx", *options]) == status
        assert_harmless("".join(capfd.readouterr()))
