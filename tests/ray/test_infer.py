import os
import runpy
import signal
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from support.model_files import normal, write
from support.models import refused

import clika_core as clika
from clika_core.ray import _as_input, _Job, infer

WEIGHTS = normal(4, 3)
PRIVATE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name, this holds Ray to the loopback address on Linux too.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


@pytest.fixture(scope="module")
def ray():
    """A local instance that talks to nothing but itself."""
    assert "ray" not in sys.modules, "Ray reads its settings when it is imported"
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as home:
        # Without this file Ray asks the clouds' metadata services where it is, even with its statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        for name, value in (PRIVATE | {"HOME": home}).items():
            patch.setenv(name, value)
        import ray.data

        resources = {"num_cpus": 3, "num_gpus": 0, "resources": {"TPU": 0}, "object_store_memory": 200 << 20}
        ray.init("local", include_dashboard=False, _node_ip_address="127.0.0.1", _temp_dir=home, **resources)
        try:
            assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
            yield ray
        finally:
            ray.shutdown()


@pytest.fixture
def model(tmp_path):
    return write("(float[n, 4] x) => (float[n, 3] y) { y = MatMul(x, w) }", tmp_path / "model.onnx", w=WEIGHTS)


@pytest.mark.ray
def test_every_row_arrives_once_though_a_worker_is_killed(ray, model, tmp_path):
    features, grave = normal(400, 4), tmp_path / "grave"

    def read_features(batch):
        """Ray fuses this step into the actors that serve the model."""
        if 250 in batch["id"] and not grave.exists():
            grave.write_text(ray.get_runtime_context().get_actor_id())
            os.kill(os.getpid(), signal.SIGKILL)
        return {"id": batch["id"], "features": features[batch["id"]]}

    dataset = ray.data.range(400, override_num_blocks=10).materialize().map_batches(read_features, batch_size=16)
    results = infer(dataset, model, batch_size=16, actors=2, columns={"x": "features"}, keep=["id"])
    Path(model).unlink()  # Other machines would not have it either.
    rows = sorted(results.take_all(), key=lambda row: row["id"])
    assert grave.read_text()
    assert [(row["id"], list(row)) for row in rows] == [(index, ["id", "y"]) for index in range(400)]
    np.testing.assert_allclose([row["y"] for row in rows], features @ WEIGHTS, atol=1e-5)


@pytest.mark.ray
def test_refusals(ray, model, tmp_path):
    dataset = ray.data.from_numpy(normal(5, 4))
    with refused(clika.Status.INVALID_ARGUMENT, "columns maps 'z'"):
        infer(dataset, model, columns={"z": "data"})
    with pytest.raises(Exception, match="the dataset has no column 'x'"):
        infer(dataset, model, actors=1).take_all()
    total = write("(float[n, 4] data) => (float[1, 1] y) { y = ReduceSum(data) }", tmp_path / "total.onnx")
    with pytest.raises(Exception, match="not one entry for each of 5 rows"):
        infer(dataset, total, actors=1).take_all()
    with pytest.raises(Exception, match="no backend 'abacus'"):
        infer(dataset, total, actors=1, device="abacus").take_all()


@pytest.mark.ray
def test_parquet_columns_of_lists(ray, tmp_path):
    import pyarrow as pa
    import pyarrow.parquet

    x = normal(10, 4)
    columns = {
        "plain": pa.array(x.tolist(), pa.list_(pa.float32())),
        "fixed": pa.array(x.tolist(), pa.list_(pa.float32(), 4)),
        "doubles": pa.array(x.tolist()),
        "nested": pa.array(x.reshape(10, 2, 2).tolist(), pa.list_(pa.list_(pa.float32(), 2))),
    }
    pyarrow.parquet.write_table(pa.table(columns | {"id": range(10)}), tmp_path / "rows.parquet")
    text = """(float[n, 4] plain, float[n, 4] fixed, float[n, 4] doubles, float[n, 2, 2] nested) => (float[n, 4] y) {
        flat = Flatten(nested)  y = Sum(plain, fixed, doubles, flat)
    }"""
    dataset, model = ray.data.read_parquet(str(tmp_path / "rows.parquet")), write(text, tmp_path / "sum.onnx")
    rows = sorted(infer(dataset, model, batch_size=4, actors=1).take_all(), key=lambda row: row["id"])
    np.testing.assert_allclose([row["y"] for row in rows], 4 * x, rtol=1e-6)


@pytest.mark.parametrize("second", [normal(3), None])
def test_a_list_of_another_length_or_a_missing_one_is_refused(model, second):
    column = np.array([normal(4), second], object)
    with refused(clika.Status.INVALID_ARGUMENT, "input 'x' must be a tensor of float32"):
        clika.load(model, jit=False).run([_as_input(column)])


@pytest.mark.ray
def test_example(ray, model, tmp_path, monkeypatch):
    ray.data.from_numpy(normal(30, 4)).rename_columns({"data": "x"}).write_parquet(tmp_path / "rows")
    monkeypatch.setattr(sys, "argv", ["example", model, str(tmp_path / "rows"), str(tmp_path / "results")])
    runpy.run_path(str(Path(__file__).parents[2] / "examples/batch_on_ray.py"), run_name="__main__")
    batch = ray.data.read_parquet(str(tmp_path / "results")).take_batch(99)
    assert len(batch["y"]) == 30
    np.testing.assert_allclose(batch["y"], batch["x"] @ WEIGHTS, atol=1e-5)


@pytest.mark.parametrize(
    ("resources", "device", "threads", "expected"),
    [
        ({"CPU": 4.0}, None, None, ("cpu", 4)),
        ({"CPU": 0.5}, None, None, ("cpu", 1)),
        ({"GPU": 0.25}, None, None, ("cuda", 1)),
        ({"CPU": 4.0, "GPU": 1.0}, "opencl", 2, ("opencl", 2)),
    ],
)
def test_an_actor_uses_its_own_resources(resources, device, threads, expected):
    assert _Job({}, None, device, clika.CompileOptions(threads=threads)).placement(resources) == expected


def test_without_ray(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with refused(clika.Status.UNAVAILABLE, r"clika\[ray\]"):
        infer(None, "model.onnx")
