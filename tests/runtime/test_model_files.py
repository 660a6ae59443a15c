"""A graph and the file that it came from."""

import os
import pickle

import numpy as np
import onnx
import pytest
from support.jit.cases import Case, normal, weights
from support.processes import alone
from support.runtime import model

import clika_core as clika
from clika_core._frontend.files import mapping

CASE = Case("p = MatMul(x, w) y = Add(p, z)", x=normal("N", 600), z=normal("M", 600), w=weights(600, 600))


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("CLIKA_CACHE_DIR", str(tmp_path / "cache"))
    onnx.save(CASE.model(True), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


@pytest.mark.parametrize("step", ["optimize", "finalize"])
@pytest.mark.posix
def test_a_file_emptied_after_compiling_is_refused(path, step):
    graph = clika.OnnxModel.open(path).compile()
    path.write_bytes(b"")
    with pytest.raises(clika.ClikaError) as refusal:
        getattr(graph, step)()
    assert refusal.value.code is clika.Status.FAILED_PRECONDITION


def overwrite(path):
    contents = path.read_bytes()
    with path.open("r+b") as file:
        file.write(bytes(len(contents)))


CHANGES = {
    "touched": lambda path: os.utime(path, (0, 0)),
    "emptied": lambda path: path.write_bytes(b""),
    "overwritten": overwrite,
    "deleted": lambda path: path.unlink(),
}


def load_twice(path):
    clika.load(path).close()
    return clika.load(path)


def load_without_a_cache(path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CLIKA_CACHE_SIZE", "0")
        return clika.load(path)


WAYS = {
    "cold": clika.load,
    "warm": load_twice,
    "no cache": load_without_a_cache,
    "step by step": lambda path: clika.OnnxModel.open(path).compile().finalize(),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_a_finalized_graph_serves_on_and_plans_again_whatever_happens_to_its_file(path, way, change):
    graph, x = way(path), normal(3, 600).array()
    (before,) = graph.run([x, x])
    change(path)
    np.testing.assert_allclose(graph.run([x, x[:1]])[0], before - x + x[:1], atol=1e-5)
    np.testing.assert_array_equal(graph.run([x[:2], x[:2]])[0], before[:2])
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(graph)).run([x, x])[0], before)


def load_many_data_files(path):
    import resource

    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
    mapping.MIN_MAPPED_BYTES = 1
    for _ in ("cold", "warm"):
        assert clika.load(path).run([np.zeros(300, np.float32)])[0].tolist() == [sum(range(100))] * 300
    assert clika.OnnxModel.open(path).compile().finalize().is_finalized


@pytest.mark.posix
def test_a_model_may_have_more_data_files_than_the_process_has_descriptors(tmp_path):
    tables = {f"w{i}": np.full(300, i, np.float32) for i in range(100)}
    source = model(f"(float[300] x) => (float[300] y) {{ y = Sum(x, {', '.join(tables)}) }}", **tables)
    path = str(tmp_path / "model.onnx")
    onnx.save(source, path, save_as_external_data=True, all_tensors_to_one_file=False)
    alone(load_many_data_files, path)


def test_an_inner_value_asked_for_as_an_output_has_its_type(path):
    assert clika.load(path, outputs=["p"]).outputs() == [clika.TensorSpec("p", np.float32, (-1, 600))]
