"""`save_compiled` and `load_compiled`."""

import hashlib
import json
import pickle
import random
import re
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
from support.fake_device import fake_device
from support.runtime import equal, floats, model, refused
from support.stored import X, computes, linear, mixed, mixed_results, mutated, saved, weights, without_compiling

import clika_core as clika
import clika_core.ort as ort
from clika_core._runtime import formulas
from clika_core._runtime.storage import archive, fingerprints, shelf
from clika_core.ops import Operator, register_operator, result, unregister_operator
from clika_cpu.device import CpuDevice

W, LARGE = weights(), weights(width=40_000)


@pytest.fixture
def path(tmp_path):
    graph = clika.load(mixed())
    graph.run([X])
    graph.save_compiled(tmp_path / "model.clika")
    return tmp_path / "model.clika"


@pytest.mark.parametrize("threads", [None, 1, 3])
def test_it_runs_without_compiling_at_any_thread_count(path, threads):
    with without_compiling():
        graph = clika.load_compiled(path, threads=threads)
        equal(graph.run({"x": X[:2]}), mixed_results(X[:2]))
    assert graph.is_finalized and graph.output_names == ["y", "at", "grown"]


def test_a_fresh_process_needs_neither_onnx_nor_llvm_nor_a_cache(path, monkeypatch, tmp_path):
    monkeypatch.setenv("CLIKA_CACHE_DIR", str(tmp_path / "empty"))
    script = """import sys, numpy as np, clika_core
graph = clika_core.load_compiled(sys.argv[1])
print(graph.run([np.ones((2, 64), "f")])[0].sum(), {"onnx", "llvmlite"} & {*sys.modules})"""
    printed = subprocess.run([sys.executable, "-W", "error", "-c", script, path], capture_output=True, text=True)
    assert printed.stdout.split() == [str(mixed_results(np.ones((2, 64), "f"))[0].sum()), "set()"], printed.stderr


def test_it_plans_again_moves_pickles_and_saves_like_any_graph(tmp_path):
    text = "(float[N,64] x, float[K,1] b) => (float[N,M] y) { h = MatMul(x, w) y = Add(h, b) }"
    clika.load(model(text, w=W), memory_limit=1 << 20).save_compiled(path := tmp_path / "model.clika")
    graph, feeds, expected = clika.load_compiled(path), [X, np.ones((1, 1), np.float32)], [X @ W + 1]
    equal(graph.run(feeds), expected)
    equal(pickle.loads(pickle.dumps(graph)).run(feeds), expected)
    graph.save_compiled(path)
    with without_compiling():
        equal(clika.load_compiled(path).run(feeds), expected)
    with refused("RESOURCE_EXHAUSTED"):
        graph.run([floats(9000, 64), feeds[1]])
    with fake_device() as device, pytest.warns(RuntimeWarning, match="run on the CPU"):
        equal(graph.to(device).run(feeds), expected)


def test_a_graph_from_the_cache_saves_each_weight_once_packed_and_once_as_it_is(tmp_path):
    w = np.random.default_rng(0).standard_normal((64, 40_000), np.float32)
    text = "(float[N,64] x, int64[N] i) => (float[N,M] y, float[N,M] z) { y = MatMul(x, w) z = Gather(table, i) }"
    source = saved(model(text, w=w, table=w + 1), tmp_path / "model.onnx")
    clika.load(source).save_compiled(path := tmp_path / "model.clika")
    assert path.stat().st_size < 3.1 * w.nbytes
    with without_compiling():
        equal(clika.load_compiled(path).run([X, np.arange(5)])[1:], [w[:5] + 1])


@pytest.mark.parametrize("is_settled", [False, True], ids=["private copy", "shared copy"])
def test_a_serving_graph_survives_its_file_being_overwritten(tmp_path, cache, monkeypatch, is_settled):
    monkeypatch.setattr(fingerprints, "SETTLING_SECONDS", 0 if is_settled else 1e9)
    clika.load(linear(LARGE)).save_compiled(path := tmp_path / "model.clika")
    graphs = [clika.load_compiled(path) for _ in range(2)]
    assert len([*cache.glob(f"{shelf.SECTION}/*")]) == is_settled
    with path.open("r+b") as file:
        file.seek(-1000, 2)
        file.write(b"?" * 10)
    with refused("INVALID_ARGUMENT", "damaged"):
        clika.load_compiled(path)
    path.write_bytes(b"")
    for graph in graphs:
        computes(graph, LARGE)


ELSEWHERE = {
    "another processor": lambda patch: patch.setattr(CpuDevice, "fingerprint", lambda self: "another"),
    "another release": lambda patch: patch.setattr(fingerprints, "release", lambda packages: "another"),
}


@pytest.mark.parametrize("where", ELSEWHERE)
def test_elsewhere_it_compiles_from_its_onnx_with_one_warning(path, monkeypatch, where):
    ELSEWHERE[where](monkeypatch)
    with pytest.warns(RuntimeWarning, match=where) as caught:
        equal(clika.load_compiled(path).run([X]), mixed_results())
    assert len(caught) == 1 and caught[0].filename == __file__


def test_it_goes_to_another_device_and_back(tmp_path):
    text = "(float[N,64] x) => (float[N,64] y) { y = Add(x, w) }"
    clika.load(model(text, w=W[0])).save_compiled(path := tmp_path / "model.clika")
    with fake_device() as device:
        with pytest.warns(RuntimeWarning, match="for cpu, not for fake"):
            graph = clika.load_compiled(path, device)
        graph.save_compiled(path)
        equal(clika.load_compiled(path, device).run([X]), [X + W[0]])
    with pytest.warns(RuntimeWarning, match="for fake, not for cpu"):
        equal(clika.load_compiled(path).run([X]), [X + W[0]])


def test_a_file_of_format_1_opens_in_every_release():
    with pytest.warns(RuntimeWarning, match="compiled again"):
        equal(clika.load_compiled(Path(__file__).with_name("format_1.clika")).run([X]), mixed_results())


@pytest.mark.parametrize("lowered", [False, True])
def test_a_custom_operator_must_be_registered_first(tmp_path, lowered):
    parts = {"shape": lambda c, x: result(x.dtype, x.shape), "lower": lambda b, x: x * 2} if lowered else {}
    register_operator(twice := Operator("Twice", "my", compute=lambda x: x * 2, **parts))
    try:
        clika.load(model("(float[N,64] x) => (float[N,64] y) { y = my.Twice(x) }")).save_compiled(tmp_path / "m")
        with without_compiling():
            equal(clika.load_compiled(tmp_path / "m").run([X]), [X * 2])
    finally:
        unregister_operator(twice)
    with refused("UNIMPLEMENTED", "my.Twice"):
        clika.load_compiled(tmp_path / "m")


@pytest.mark.parametrize("name", ["model.clika", "model.onnx", "model.json", None])
@pytest.mark.parametrize("open_", [clika.load, clika.OnnxModel.open, ort.InferenceSession])
def test_nothing_else_opens_one_under_any_name(path, open_, name):
    with pytest.raises(Exception, match=r"compiled file.*load_compiled"):
        open_(path.read_bytes() if name is None else str(path.rename(path.with_name(name))))


def test_bad_arguments_are_refused_and_lose_nothing(path, tmp_path):
    with refused("NOT_FOUND", "missing"):
        clika.load_compiled(tmp_path / "missing")
    with refused("INVALID_ARGUMENT", "not a compiled file"):
        clika.load_compiled(saved(linear(W), tmp_path / "model.onnx"))
    for call in (lambda: clika.load_compiled(tmp_path), lambda: clika.load_compiled(path.read_bytes())):
        with refused("INVALID_ARGUMENT"):
            call()
    with refused("FAILED_PRECONDITION", "finalize"):
        clika.OnnxModel.open(linear(W)).compile().save_compiled(path)
    with refused("INVALID_ARGUMENT", "folder"):
        clika.load(linear(W)).save_compiled(tmp_path)
    equal(clika.load_compiled(path).run([X]), mixed_results())


@pytest.mark.parametrize("count", [1000, pytest.param(20_000, marks=pytest.mark.slow)])
def test_every_mutation_is_refused(path, count):
    original, rng = path.read_bytes(), random.Random(count)
    for _ in range(count):
        path.write_bytes(mutated(original, rng))
        with refused("INVALID_ARGUMENT", path.name):
            clika.load_compiled(path)


def signed_again(data):
    """As a faulty writer would have made it."""
    magic, version, _, *lengths = archive.FIELDS.unpack_from(data)
    fields = archive.FIELDS.pack(magic, version, zlib.crc32(data[archive.HEADER_BYTES :]), *lengths)
    return (
        fields
        + hashlib.sha256(fields + data[archive.HEADER_BYTES : lengths[1]]).digest()
        + data[archive.HEADER_BYTES :]
    )


@pytest.mark.filterwarnings("ignore:.*compiled again")
def test_a_malformed_file_with_right_checksums_gives_no_other_error(tmp_path):
    """Machine code cannot be told from garbage, so this file has none."""
    graph, rng, outcomes = clika.load(mixed(), jit=False), random.Random(0), set()
    graph.run([X])
    graph.save_compiled(path := tmp_path / "model.clika")
    original = path.read_bytes()
    texts = [match.start() for match in re.finditer(rb'[\w"\[\]]', original[:8000]) if match.start() > 72]
    for _ in range(150):
        data = bytearray(original)
        data[rng.choice(texts)] = rng.choice(b'019-"[]ast')
        path.write_bytes(signed_again(bytes(data)))
        try:
            clika.load_compiled(path).run([X])
            outcomes.add("runs")
        except clika.ClikaError as error:
            outcomes.add(error.code)
    assert {"runs", clika.Status.INVALID_ARGUMENT} <= outcomes


@pytest.mark.parametrize("formula", ["__import__('os')", "s0.real", "9**9**9", "[s0]", "print(1)", "s0;s1"])
def test_a_plan_brings_arithmetic_and_no_other_code(formula):
    with pytest.raises(ValueError, match="not arithmetic"):
        formulas.evaluator([formula])


def test_the_documented_format_gives_the_onnx(path):
    data = path.read_bytes()
    magic, version, checksum, index_bytes, _, size = archive.FIELDS.unpack_from(data)
    assert (magic, version, checksum, size) == (b"\x89CLIKA\r\n", 1, zlib.crc32(data[72:]), len(data))
    index, content = json.loads(data[72 : 72 + index_bytes]), data[-(-(72 + index_bytes) // 64) * 64 :]
    offset, length = index["bytes"][index["sections"]["model"]]
    digest, graph, _ = json.loads(content[offset : offset + length])
    _, offset, _, (length,), _ = index["arrays"][graph["array"][0]]
    assert hashlib.sha256(content[offset : offset + length]).hexdigest() == digest
