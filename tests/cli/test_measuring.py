"""`clika bench` and `clika profile`."""

import html.parser
import itertools
import json
import os
import sys
from pathlib import Path

import onnx
import pytest
from support.fake_device import fake_device
from support.model_files import write, write_network

from clika_core._cli import timing
from clika_core.backend import Peaks
from clika_cpu.device import CpuDevice

DIAMOND = """(float[4] x) => (float[4] y) {
    [top] a = Neg(x)  [left] b = Cos(a)  [right] c = Mul(a, a)  [bottom] y = Add(b, c)
}"""


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def all(self, wanted):
        return [attributes for tag, attributes in self.tags if tag == wanted]


def test_bench(cli):
    facts = cli.json("bench", write_network(), "--seconds", "0.01", "--threads", "1")
    ((name, times),) = facts["runtimes"].items()
    assert (name, facts["threads"]) == ("clika", 1)
    assert times["runs"] >= 10
    assert 0 < times["min"] <= times["p50"] <= times["p90"] <= times["p99"] <= times["max"]


def test_bench_against_onnxruntime(cli):
    command = ["bench", write_network(), "--seconds", "0", "--threads", "1", "--against", "onnxruntime"]
    facts = cli.json(*command)
    assert facts["speedup"] == facts["runtimes"]["onnxruntime"]["p50"] / facts["runtimes"]["clika"]["p50"]
    assert facts["error"] < 1e-5
    assert "the speed of onnxruntime" in cli(*command)


def test_bench_when_onnxruntime_cannot_take_part(cli, monkeypatch):
    command = ["bench", "model.onnxtxt", "--against", "onnxruntime"]
    Path("model.onnxtxt").write_text(onnx.printer.to_text(onnx.load(write(DIAMOND))))
    assert "ONNX Runtime cannot run this model" in cli.refusal(*command)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert "pip install onnxruntime" in cli.refusal(*command)


def test_rivals_take_turns_once_the_other_is_idle(monkeypatch):
    events = []
    # In each wait, the first probe sees a second of spinning and the next one sees none.
    clock = itertools.cycle([0, 1, 1, 1])
    monkeypatch.setattr(timing.time, "process_time", lambda: next(clock))
    monkeypatch.setattr(timing.time, "sleep", lambda _: events.append("."))
    times = timing.latencies({name: lambda name=name: events.append(name) for name in "ab"}, seconds=0)
    assert "".join(events) == "..aa..bb..bb..aa" * 5
    assert [len(times[name]) for name in "ab"] == [10, 10]


def test_profile_maps_steps_to_nodes(cli):
    facts = cli.json("profile", write_network(), "--runs", "2", "--trace", "trace.json")
    assert {"conv", "relu", "dense"} <= {node for step in facts["steps"] for node in step["nodes"]}
    assert facts["seconds"] == pytest.approx(sum(step["seconds"] for step in facts["steps"]))
    assert len(json.loads(Path("trace.json").read_text())["traceEvents"]) >= len(facts["steps"])
    assert "GFLOP/s" in cli("profile", "model.onnx", "--top", "1")


def test_profile_compares_each_step_with_the_peak_of_its_own_type(cli, monkeypatch):
    peaks = Peaks({"float32": 1e9, "int8": 4e9}, 2e9, lambda kernel: "int8" if "conv" in kernel else "float32")
    monkeypatch.setattr(CpuDevice, "measure_peaks", lambda self, options: peaks)
    facts = cli.json("profile", write_network(), "--runs", "1")
    assert facts["peaks"] == {"operations": {"float32": 1e9, "int8": 4e9}, "bytes": 2e9}
    for node, peak in ("conv", 4), ("dense", 1):
        (step,) = (step for step in facts["steps"] if node in step["nodes"] and step["flops"])
        assert step["share_of_peak"] == pytest.approx(step["gflop_per_second"] / peak)
        assert step["share_of_bandwidth"] == pytest.approx(step["gbyte_per_second"] / 2)


def test_profile_measures_the_processor_only_with_generated_code(cli):
    peaks = cli.json("profile", write_network(), "--runs", "1")["peaks"]
    assert {"float32", "float64", "int8"} <= set(peaks["operations"])
    assert all(0 < rate < 1e15 for rate in [*peaks["operations"].values(), peaks["bytes"]])
    facts = cli.json("profile", "model.onnx", "--runs", "1", "--no-jit")
    assert facts["peaks"] is None
    assert not any(step["share_of_peak"] for step in facts["steps"])


def test_profile_counts_a_loop_body_once(cli):
    write("""(float[4] x) => (float[4] y) <int64 count = {3}> {
        [loop] y = Loop(count, , x) <body = b (int64 i, bool on, float[4] a) => (bool still, float[4] b) {
            still = Identity(on)  [inner] b = Cos(a)
        }>
    }""")
    facts = cli.json("profile", "model.onnx", "--html", "page.html")
    steps = {step["nodes"][0]: step for step in facts["steps"]}
    assert (steps["inner"]["nested"], steps["inner"]["calls"]) == (True, 3)
    assert facts["seconds"] == steps["loop"]["seconds"]


def test_page_draws_the_graph_coloured_by_device(cli):
    with fake_device():
        steps = cli.json("profile", write(DIAMOND), "-d", "fake", "--html", "page.html")["steps"]
    page = Page("page.html")
    hues = {a["id"]: a["style"].partition(";")[0] for a in page.all("a") if "id" in a}
    hue = {step["nodes"][0]: hues[f"box{step['number']}"] for step in steps}
    assert hue["top"] == hue["right"] == hue["bottom"] != hue["left"]
    assert len(page.all("path")) == 4
    assert len({(box["x"], box["y"]) for box in page.all("rect")}) == 4


def test_page_is_self_contained_and_names_stay_text(cli):
    name = '</title></svg><script>alert("$rows")</script><img src=x onerror=\'&amp;'
    model = onnx.load(write(DIAMOND))
    for index, node in enumerate(model.graph.node):
        node.name = f"{name}{index}"
    model.graph.input[0].name = model.graph.node[0].input[0] = name
    onnx.save(model, path := "&b.onnx" if os.name == "nt" else "<b>.onnx")
    cli("profile", path, "--html", "page.html")
    page = Page("page.html")
    assert name in page.text
    assert not {"script", "img", "link", "b"} & {tag for tag, _ in page.tags}
    targets = {f"#{attributes['id']}" for _, attributes in page.tags if "id" in attributes}
    assert {link["href"] for link in page.all("a")} <= targets
