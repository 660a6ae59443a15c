"""`install()` and the launcher, with the imports and probes of real clients."""

import os
import subprocess
import sys

import onnx
import pytest
from support.runtime import affine

import clika_core.ort

LAUNCHER = ["-m", "clika_core.ort"]
CLIENT = """
import importlib.metadata, importlib.util, multiprocessing, subprocess, sys


def runtime():
    # Optimum probes before it imports.
    assert importlib.util.find_spec("onnxruntime") and importlib.util.find_spec("onnxruntime.capi._pybind_state")
    version, summary = importlib.metadata.version("onnxruntime"), importlib.metadata.metadata("onnxruntime")["Summary"]
    assert importlib.metadata.distribution("onnxruntime").name == "onnxruntime" and "clika" in summary

    import onnxruntime.capi.onnxruntime_inference_collection as collection
    import onnxruntime
    from onnxruntime.capi import _pybind_state as C, build_and_package_info
    from onnxruntime.capi._pybind_state import GraphOptimizationLevel, InvalidArgument
    from onnxruntime.transformers.io_binding_helper import TypeHelper

    assert version == onnxruntime.__version__ == build_and_package_info.__version__ == C.get_version_string()
    assert collection.InferenceSession is onnxruntime.InferenceSession
    assert GraphOptimizationLevel is onnxruntime.GraphOptimizationLevel
    assert {"CPUExecutionProvider"} <= {*C.get_available_providers()} <= {*onnxruntime.get_all_providers()}
    return onnxruntime.InferenceSession.__module__.partition(".")[0]


if __name__ == "__main__":
    if "install" in sys.argv:
        import clika_core.ort

        clika_core.ort.install()
    print(runtime())
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.apply(runtime))
    if "subprocess" in sys.argv:
        print(subprocess.check_output([sys.executable, "-c", "import client; print(client.runtime())"], text=True))
"""


def python(*arguments, **environment):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, env=os.environ | environment)


@pytest.mark.parametrize(
    ("command", "processes"),
    [
        (["client.py", "install"], 2),
        ([*LAUNCHER, "client.py", "subprocess"], 3),
        ([*LAUNCHER, "-m", "client"], 2),
    ],
    ids=["install", "script", "module"],
)
def test_a_client_and_its_workers_find_the_stand_in(command, processes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "client.py").write_text(CLIENT)
    done = python(*command)
    assert done.stdout.split() == ["clika_core"] * processes, done.stderr


@pytest.mark.parametrize("start", [["-O", "-m"], ["-Om"]], ids=" ".join)
def test_the_launcher_changes_nothing_else(start):
    code = "import sys; print(sys.argv, __name__, sys.flags.optimize, 'numpy' in sys.modules); sys.exit(7)"
    done = python(*start, "clika_core.ort", "-c", code, "-h", "two words")
    assert (done.returncode, done.stdout) == (7, "['-c', '-h', 'two words'] __main__ 1 False\n"), done.stderr


def test_the_launcher_refuses_what_would_run_on_the_real_package():
    done = python(*LAUNCHER, "-I", "-c", "pass")
    assert done.returncode == 2 and "usage" in done.stderr


def test_the_distribution_is_named_after_the_version():
    assert f"onnxruntime-{clika_core.ort.__version__}.dist-info" in os.listdir(clika_core.ort._SEARCH_PATH)


def test_a_warm_start_imports_neither_onnx_nor_llvm(tmp_path):
    onnx.save(affine(), tmp_path / "model.onnx")
    code = """
import sys, numpy, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1], onnxruntime.SessionOptions(), ["CPUExecutionProvider"])
feed = {arg.name: numpy.ones((2, 3), "float32") for arg in session.get_inputs()}
y, z = session.run([arg.name for arg in session.get_outputs()], feed, onnxruntime.RunOptions())
assert (z == y + 1).all()
print(*sorted({"onnx", "onnx_ir", "google.protobuf", "llvmlite", "asyncio"} & {*sys.modules}))
"""
    cold, warm = (python(*LAUNCHER, "-c", code, tmp_path / "model.onnx", CLIKA_CACHE_DIR=str(tmp_path)) for _ in "12")
    assert "onnx" in cold.stdout.split() and warm.stdout == "\n", cold.stderr + warm.stderr
