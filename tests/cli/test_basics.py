"""Help, refusals, and the commands that only describe: demo, devices and inspect."""

import re
import subprocess
import sys

import onnx
import pytest
from support.fake_device import Plugin, fake_device, registered
from support.model_files import write, write_network

import clika_core as clika

COMMANDS = ["demo", "run", "devices", "inspect", "bench", "profile", "optimize", "quantize", "compare", "conformance"]
TAKE_A_MODEL = [["run"], ["inspect"], ["bench"], ["profile"], ["compare"], ["optimize", "out"], ["quantize", "out"]]
HOSTILE = "[red]x[/]\x1b]0;title\x07\x9b2J\u202e\n:smile:"


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_is_listed_and_has_help(cli, command):
    assert command in cli()
    assert f"clika {command}" in cli(command, "--help")


def test_version(cli):
    assert cli("--version") == f"clika {clika.__version__}\n"


def test_runs_as_a_module_and_fails_in_one_line(tmp_path):
    done = subprocess.run(
        [sys.executable, "-m", "clika_core", "run", "x"], cwd=tmp_path, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (1, "")
    assert re.fullmatch("error: cannot open x: [^\\n]*(No such file|not found|cannot find)[^\\n]*\\n", done.stderr)


@pytest.mark.parametrize("arguments", [["nope"], ["run"], ["run", "m", "--threads", "0"], ["demo", "--what"]])
def test_wrong_usage(cli, arguments):
    assert "--help" in cli.refusal(*arguments, status=2)


@pytest.mark.parametrize("command", TAKE_A_MODEL, ids=lambda command: command[0])
def test_broken_model(cli, tmp_path, command):
    (tmp_path / "page.onnx").write_text("<!DOCTYPE html>")
    assert "an HTML page" in cli.refusal(command[0], "page.onnx", *command[1:])


def test_a_fault_is_one_line_too(cli, monkeypatch):
    monkeypatch.setattr(clika.OnnxModel, "open", lambda _: {}["key"])
    assert "KeyError: 'key'" in cli.refusal("run", "model.onnx")


def test_demo(cli):
    facts = cli.json("demo")
    assert facts["correct"] / facts["images"] > 0.95
    assert f"{facts['correct']} of {facts['images']}" in cli("demo")
    assert "no backend 'abacus'" in cli.refusal("demo", "--device", "abacus")


def test_devices_says_why_one_is_unusable(cli):
    def no_driver():
        raise clika.ClikaError(clika.Status.UNAVAILABLE, "no driver: install it")

    with registered(Plugin("abacus", devices=no_driver)):
        facts, text = cli.json("devices"), cli("devices")
    assert "cpu" in [device["name"] for device in facts["devices"]]
    assert facts["unavailable"]["abacus"] == "no driver: install it"
    assert "no driver: install it" in text


def test_inspect(cli):
    facts = cli.json("inspect", write_network())
    assert facts["inputs"] == [
        {
            "name": "image",
            "kind": "tensor",
            "dtype": "float32",
            "dims": [-1, 8, 6, 6],
            "dim_names": ["batch", *[None] * 3],
        }
    ]
    assert facts["operators"] == dict.fromkeys(["Identity", "Conv", "Relu", "Flatten", "MatMul", "Neg"], 1)
    assert (facts["parameters"], facts["parameter_bytes"], facts["unsupported"]) == (3712, 4 * 3712, None)
    assert "float32[batch, 10]" in cli("inspect", "model.onnx")


def test_inspect_lists_what_a_device_lacks(cli):
    model = write("(float[2] x) => (float[2] y) { a = vendor.Warp(x)  b = vendor.Weft(a)  y = Neg(b) }")
    assert all(name in cli.json("inspect", model)["unsupported"] for name in ("vendor.Warp", "vendor.Weft"))
    model = write("(float[2] x) => (float[2] y) { a = Neg(x)  y = Cos(a) }")
    with fake_device():
        unsupported = cli.json("inspect", model, "--device", "fake")["unsupported"]
    assert "Cos" in unsupported
    assert "Neg" not in unsupported


@pytest.mark.parametrize("command", [["inspect"], ["run"], ["profile"], ["compare"], ["bench", "--seconds", "0"]])
def test_names_stay_text(cli, command):
    model = onnx.load(write("(float[2] x) => (float[2] y) { y = Neg(x) }"))
    graph, (node,) = model.graph, model.graph.node
    graph.input[0].name = node.input[0] = node.name = model.doc_string = HOSTILE
    graph.output[0].name = node.output[0] = f"out{HOSTILE}"
    onnx.save(model, "model.onnx")
    text = cli(*command, "model.onnx")
    assert r"[red]x[/]\x1b]0;title\x07\x9b2J\u202e\n:smile:" in text
    assert text.replace("\n", "").isprintable()
    assert cli.refusal("run", "model.onnx", "--shape", "3").isprintable()
