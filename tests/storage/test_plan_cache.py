"""A model that is given by path starts from the cache, which is never stale and never does harm."""

import gc
import os
import random
import shutil
import signal
import stat
import subprocess
import sys
import types

import numpy as np
import pytest
from support.fake_device import Plugin, registered
from support.processes import alone, finish, start
from support.runtime import equal, model, refused
from support.stored import (
    X,
    compilations,
    computes,
    linear,
    mixed,
    mixed_results,
    mutated,
    saved,
    weights,
    without_compiling,
)

import clika_core as clika
from clika_core._runtime.storage import fingerprints, shelf
from clika_core.backend import Kernel
from clika_core.ops import Operator, register_operator, unregister_operator
from clika_cpu.device import CpuDevice

W, LARGE = weights(), weights(width=40_000)


@pytest.fixture
def path(tmp_path):
    return saved(linear(W), tmp_path / "model.onnx")


@pytest.fixture
def settled(monkeypatch):
    """Files count as old enough for their times to be trusted."""
    monkeypatch.setattr(fingerprints, "SETTLING_SECONDS", 0)


def entries(cache):
    return sorted((cache / shelf.SECTION).glob("*"))


def is_warm(*arguments, **options):
    with compilations() as made:
        clika.load(*arguments, **options).close()
    return not made


WARM_START = """
import sys, numpy as np
import clika_core as clika, clika_core.ort as ort
x = np.ones((2, 64), np.float32)
print([y.sum().item() for y in clika.load(sys.argv[1]).run([x])])
print([y.sum().item() for y in ort.InferenceSession(sys.argv[1]).run(None, {"x": x})])
print(sorted({"onnx", "onnx_ir", "sympy", "google.protobuf", "llvmlite", "clika_core._compiler"} & {*sys.modules}))
"""


def test_a_warm_start_imports_neither_onnx_nor_a_compiler(tmp_path):
    command = [sys.executable, "-c", WARM_START, saved(mixed(), tmp_path / "model.onnx")]
    cold, warm = (subprocess.run(command, capture_output=True, text=True, check=True).stdout.split("\n") for _ in "12")
    sums = str([y.sum().item() for y in mixed_results(np.ones((2, 64), np.float32))])
    assert warm == [sums, sums, "[]", ""] and cold[:2] == [sums, sums]


def test_loading_leaves_the_collector_and_sympy_alone(path, monkeypatch):
    monkeypatch.setattr(gc, "disable", pytest.fail)
    computes(clika.load(path), W)
    assert type(sys.modules["sympy"]) is types.ModuleType


@pytest.mark.parametrize("jit", [True, False])
def test_the_plans_that_runs_needed_are_kept_too(tmp_path, jit):
    path = saved(mixed(), tmp_path / "model.onnx")
    equal(clika.load(path, jit=jit).run([X]), mixed_results())
    with without_compiling():
        equal(clika.load(path, jit=jit).run([X[:3]]), mixed_results(X[:3]))


def test_a_later_plan_shares_the_stored_weights(tmp_path, cache):
    text = "(float[N,64] x, float[K,1] b) => (float[N,M] y) { h = MatMul(x, w) y = Add(h, b) }"
    path, b = saved(model(text, w=LARGE), tmp_path / "model.onnx"), np.ones((1, 1), np.float32)
    clika.load(path)
    equal(clika.load(path).run([X, b]), [X @ LARGE + 1])
    _, addition = sorted(entries(cache)[0].glob("plans-*"))
    assert addition.stat().st_size < LARGE.nbytes // 50
    with without_compiling():
        equal(clika.load(path).run([X, b]), [X @ LARGE + 1])


def test_a_warm_graph_does_all_that_a_cold_one_does(path, tmp_path):
    cold = clika.load(path.read_bytes())
    clika.load(path)
    with without_compiling():
        warm = clika.load(path)
        assert (warm.inputs(), warm.outputs()) == (cold.inputs(), cold.outputs())
        assert warm.inputs()[0].dim_names == ("N", None)
        assert str(warm.placement_report()) == str(cold.placement_report())
        for graph in (warm, cold):
            graph.run([X], options=clika.ExecutionOptions(profile=True))
        assert [(s.nodes, s.flops) for s in warm.executor.profile] == [
            (s.nodes, s.flops) for s in cold.executor.profile
        ]
    warm.executor.set_indexed_ranks({0: 1})
    warm.run([X], options=clika.ExecutionOptions(dump_minmax=True))
    assert warm.executor.minmax["h"] == ((X @ W).min(), (X @ W).max())
    clika.OnnxModel.from_graph(warm).save(tmp_path / "again.onnx")
    computes(clika.load(tmp_path / "again.onnx"), W)


@pytest.mark.parametrize("external", [False, True], ids=["embedded", "external"])
@pytest.mark.parametrize("trusting", [False, True], ids=["recent", "settled"])
def test_weights_that_change_under_the_same_name_size_and_time_are_noticed(tmp_path, request, external, trusting):
    if trusting:
        request.getfixturevalue("settled")
    first, second = weights(1, 512), weights(2, 512)
    path = saved(linear(first), tmp_path / "model.onnx", save_as_external_data=external, location="data")
    holder = tmp_path / "data" if external else path
    os.utime(holder, (1, 1))
    computes(clika.load(path), first)
    contents = holder.read_bytes().replace(first.tobytes(), second.tobytes())
    with holder.open("r+b") as file:
        file.write(contents)
    os.utime(holder, (1, 1))
    computes(clika.load(path), second)


def test_a_known_file_is_not_read_again_and_a_copy_finds_the_same_entry(tmp_path, settled, monkeypatch):
    path = saved(linear(weights(width=512)), tmp_path / "model.onnx")
    clika.load(path)
    assert is_warm(shutil.copy(path, tmp_path / "copy.onnx"))
    monkeypatch.setattr(fingerprints, "_digest_of_contents", pytest.fail)
    assert is_warm(path)


def test_a_file_that_changes_while_it_is_compiled_is_not_stored(path, cache, monkeypatch):
    from clika_core._frontend.files import reading

    read_model, original = reading.read_model, path.read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr(reading, "read_model", lambda source: saved(linear(-W), path) and read_model(source))
        computes(clika.load(path), -W)
    path.write_bytes(original)
    computes(clika.load(path), W)


@pytest.mark.parametrize(
    "options",
    [
        {"optimize": False},
        {"jit": False},
        {"outputs": ["h"]},
        {"memory_limit": 1 << 30},
        {"precision": "bf16"},
        {"threads": 77},
        {"sample_inputs": [X]},
    ],
    ids=str,
)
def test_other_options_have_an_entry_of_their_own(path, options):
    assert [is_warm(path), is_warm(path, **options), is_warm(path, **options), is_warm(path)] == [0, 0, 1, 1]


def test_another_processor_or_installation_has_an_entry_of_its_own(path, tmp_path, monkeypatch):
    assert [is_warm(path), is_warm(path)] == [False, True]
    monkeypatch.setattr(CpuDevice, "fingerprint", lambda self: "another")
    assert [is_warm(path), is_warm(path)] == [False, True]
    source = tmp_path / "plugin.py"
    monkeypatch.setitem(sys.modules, "plugin", types.SimpleNamespace(__file__=str(source)))
    monkeypatch.setitem(clika._plugins.registry.installed().entry_points, "plugin", "plugin")
    source.write_text("edited after the process started")
    assert [is_warm(path), is_warm(path)] == [False, False]
    monkeypatch.setattr(fingerprints, "_IMPORTED_AT", float("inf"))
    assert [is_warm(path), is_warm(path)] == [False, True]
    source.write_text("upgraded")
    assert not is_warm(path)


def test_plugins_and_operators_of_this_process_bypass_it(path, cache):
    clika.load(path)
    with registered(Plugin("cpu", kernels=[Kernel("Relu", np.negative, priority=99)])):
        equal(clika.load(path).run([X]), [-(X @ W)])
    register_operator(mine := Operator("Mine", "my", compute=abs))
    try:
        assert not is_warm(path)
    finally:
        unregister_operator(mine)
    assert len(entries(cache)) == 1 and is_warm(path)


def test_weights_given_in_memory_never_reach_the_disk(cache):
    w = np.random.default_rng(0).standard_normal((64, 8192), np.float32)
    clika.load(linear(w)), clika.load(linear(w).SerializeToString())
    assert sum(path.stat().st_size for path in cache.rglob("*") if path.is_file()) < w.nbytes // 10


@pytest.mark.posix
def test_it_is_private_and_trusts_no_entry_that_others_could_write(path, cache):
    previous = os.umask(0)
    try:
        clika.load(path)
    finally:
        os.umask(previous)
    assert {stat.S_IMODE(found.stat().st_mode) for found in (cache, *cache.rglob("*"))} == {0o700, 0o600}
    (entries(cache)[0] / shelf.BASE).chmod(0o666)
    assert [is_warm(path), is_warm(path)] == [False, True]


def test_an_entry_under_the_key_of_another_model_is_not_used(path, tmp_path, cache):
    clika.load(path)
    (mine,) = entries(cache)
    clika.load(saved(linear(-W), tmp_path / "other.onnx"))
    (other,) = set(entries(cache)) - {mine}
    os.replace(other / shelf.BASE, mine / shelf.BASE)
    computes(clika.load(path), W)


def test_the_least_recently_used_entry_goes_and_its_graph_serves_on(tmp_path, cache, monkeypatch):
    paths = [saved(linear(LARGE + i), tmp_path / f"{i}.onnx") for i in range(3)]
    graphs = [clika.load(path) for path in paths[:2]]
    room = sum(usage.bytes for usage in shelf.usages(cache / shelf.SECTION)) + 100_000
    monkeypatch.setenv("CLIKA_CACHE_SIZE", f"{room >> 10}K")
    (cache / shelf.SECTION / "a user's own").mkdir()
    for folder in entries(cache):
        os.utime(folder, (1, 1))
    left = 4 if sys.platform == "win32" else 3  # There, a mapped file keeps its name until it is unmapped.
    assert [is_warm(paths[0]), is_warm(paths[2]), is_warm(paths[0]), len(entries(cache))] == [1, 0, 1, left]
    shutil.rmtree(cache, ignore_errors=sys.platform == "win32")
    paths[1].unlink()
    computes(graphs[1], LARGE + 1)
    computes(graphs[1].to("cpu"), LARGE + 1)


def test_what_is_past_the_bound_or_would_fill_the_disk_is_not_stored(path, cache, monkeypatch):
    monkeypatch.setenv("CLIKA_CACHE_SIZE", "1k")
    computes(clika.load(path), W)
    monkeypatch.setenv("CLIKA_CACHE_SIZE", "1.5 GB")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(total=100 << 30, free=1 << 30))
    computes(clika.load(path), W)
    assert entries(cache) == []
    monkeypatch.setenv("CLIKA_CACHE_SIZE", "plenty")
    with refused("INVALID_ARGUMENT", "CLIKA_CACHE_SIZE", "'plenty'"):
        clika.load(path)


@pytest.mark.posix
def test_a_user_without_a_home_folder_does_without(tmp_path, monkeypatch):
    for name in ("CLIKA_CACHE_DIR", "HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    monkeypatch.chdir(tmp_path)
    computes(clika.load(saved(linear(LARGE[:, :-7]), "model.onnx")), LARGE[:, :-7])
    assert os.listdir() == ["model.onnx"]


def load_past_a_quota(path, on_signal):
    """The system ends the write in the middle: with the process, or with the error of a full disk."""
    import resource

    signal.signal(signal.SIGXFSZ, getattr(signal, on_signal))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
    computes(clika.load(path), LARGE)


def load_until_killed(path):
    os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
    clika.load(path)


@pytest.mark.posix
def test_a_full_disk_or_a_kill_in_mid_write_leaves_no_entry(tmp_path, cache):
    path = str(saved(linear(LARGE), tmp_path / "model.onnx"))
    alone(load_past_a_quota, path, "SIG_IGN")
    assert entries(cache) == []
    (writer := start(load_until_killed, path)).communicate()
    (draft,) = entries(cache)[0].iterdir()
    assert (writer.returncode, draft.name[:3]) == (-signal.SIGKILL, "tmp")
    os.utime(draft, (1, 1))
    computes(clika.load(path), LARGE)
    assert is_warm(path) and not draft.exists()


def load_and_check(path):
    equal(clika.load(path).run([X]), mixed_results())


def test_processes_that_start_together_share_one_entry(tmp_path, cache):
    path = str(saved(mixed(), tmp_path / "model.onnx"))
    for process in [start(load_and_check, path) for _ in range(3)]:
        finish(process)
    with without_compiling():
        load_and_check(path)
    assert len(entries(cache)) == 1


@pytest.mark.parametrize("count", [25, pytest.param(300, marks=pytest.mark.slow)])
def test_a_damaged_entry_costs_a_compilation_and_never_an_answer(tmp_path, cache, count):
    path, rng = saved(mixed(), tmp_path / "model.onnx"), random.Random(count)
    for _ in range(count):
        load_and_check(path)
        victim = rng.choice(sorted(entries(cache)[0].iterdir()))
        victim.write_bytes(mutated(victim.read_bytes(), rng))
    load_and_check(path)
    with without_compiling():
        load_and_check(path)
