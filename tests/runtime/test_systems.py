"""What each operating system does in its own way, but must do alike: paths, files in use, privacy and Ctrl-C."""

import _thread
import ctypes
import os
import subprocess
import sys
import threading

import numpy as np
import pytest
from support.jit.cases import Case, normal, weights
from support.processes import alone
from support.stopping import FOR_EVER, counting_loop
from support.stored import computes, linear, saved, without_compiling

import clika_core as clika
from clika_core._runtime.storage import shelf
from clika_core._system import system
from clika_core.backend import DiskCache

W = np.random.default_rng(0).standard_normal((64, 20_000), np.float32)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CLIKA_CACHE_DIR", str(folder := tmp_path / "кэш 缓存"))
    return folder


def test_paths_need_not_be_ascii(tmp_path, cache):
    path = saved(linear(W), tmp_path / "modèle 模型.onnx")
    clika.load(path).save_compiled(compiled := tmp_path / "скомпилирован.clika")
    with without_compiling():
        computes(clika.load(path), W)
        computes(clika.load_compiled(compiled), W)


def test_a_command_prints_any_name_into_a_pipe(tmp_path):
    model = Case("y = Neg(x)", x=normal(2)).model(False)
    model.graph.input[0].name = model.graph.node[0].input[0] = "输入"
    command = [sys.executable, "-m", "clika_core", "inspect", saved(model, tmp_path / "model.onnx")]
    assert "输入" in subprocess.run(command, capture_output=True, check=True).stdout.decode()


def test_an_open_model_lets_its_file_be_replaced_and_deleted(tmp_path, cache):
    opened = clika.OnnxModel.open(path := saved(linear(W), tmp_path / "model.onnx"))
    os.replace(saved(linear(-W), tmp_path / "other.onnx"), path)
    computes(clika.load(path), -W)
    path.unlink()
    computes(opened.compile().finalize(), W)


def test_a_graph_serves_on_and_loads_again_after_its_entry_is_evicted(tmp_path, cache):
    graph = clika.load(path := saved(linear(W), tmp_path / "model.onnx"))
    (entry,) = shelf.usages(cache / shelf.SECTION)
    shelf.remove(entry.folder)
    computes(graph, W)
    computes(clika.load(path), W)


def let_everyone_write(path):
    if sys.platform != "win32":
        return path.chmod(0o666)
    security, descriptor = ctypes.windll.advapi32, ctypes.c_void_p()
    security.ConvertStringSecurityDescriptorToSecurityDescriptorW("D:(A;;FA;;;WD)", 1, ctypes.byref(descriptor), None)
    assert security.SetFileSecurityW(str(path), 4, descriptor)


def test_code_that_others_could_have_written_is_not_read(cache):
    (disk := DiskCache("test")).put("key", b"code")
    assert disk.get("key") == b"code"
    (path,) = (cache / "test").iterdir()
    let_everyone_write(path)
    assert disk.get("key") is None
    with pytest.raises(PermissionError):
        system.open_private(path)


def interrupt_an_endless_loop():
    graph = clika.load(counting_loop())
    threading.Timer(0.3, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        graph.run([np.zeros(3, np.float32), np.array(FOR_EVER)])


def test_ctrl_c_ends_generated_code():
    alone(interrupt_an_endless_loop)


def test_a_kernel_with_a_deep_stack_runs_on_a_fresh_thread():
    """A walk has several pages of arguments, which a new thread's stack has yet to grow to."""
    case = Case("y = Conv<pads=[1, 1, 1, 1]>(x, w)", x=normal(1, 64, 30, 30), w=weights(64, 64, 3, 3))
    graph, feeds, results = clika.load(case.model(False), threads=2), next(case.feeds(False)), []
    (thread := threading.Thread(target=lambda: results.extend(graph.run(feeds)))).start()
    thread.join()
    np.testing.assert_array_equal(results[0], graph.run(feeds)[0])
