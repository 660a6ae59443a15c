"""Each test that takes `ort` runs on ONNX Runtime too, which shows that it describes the real API."""

import pickle
import queue
import sys
import threading
import warnings

import numpy as np
import onnx
import pytest
from support.fake_device import fake_device
from support.models import parse
from support.stopping import FOR_EVER, counting_loop

import clika_core as clika
import clika_core.ort
from clika_core._runtime import run_queue

X = np.float32([[1, 2], [3, 4]])


def model(text="(float[n, 2] x) => (float[n, 2] y, float[n, 2] z) { y = Neg(x)  z = Add(x, x) }", **initializers):
    return parse(f"g {text}", opsets='"": 21, "ai.onnx.ml": 3, "vendor": 1', **initializers).SerializeToString()


def described(ports):
    return [(port.name, port.type, port.shape) for port in ports]


def test_sources(ort, tmp_path):
    path = tmp_path / "model.onnx"
    path.write_bytes(model())
    for source, known_path in (path, str(path)), (str(path), str(path)), (model(), None):
        session = ort.InferenceSession(source, None, ["CPUExecutionProvider"], unknown=1)
        assert session._model_path == known_path
        np.testing.assert_array_equal(session.run(None, {"x": X}), [-X, X + X])
    with pytest.raises(TypeError):
        ort.InferenceSession(3)


def test_descriptions(ort):
    proto = onnx.load_from_string(
        model(
            """(float[n, 2] x, int64[?, 1, 1] ids, string name, bool[1] flag, double[1] w)
            => (seq(map(int64, float)) maps, seq(float[n, 2]) list, double[1] v) {
                maps = ai.onnx.ml.ZipMap<classlabels_int64s = [0, 1]>(x)  list = SequenceConstruct(x)  v = Neg(w)
            }""",
            w=np.ones(1),
        )
    )
    dims = proto.graph.input[1].type.tensor_type.shape.dim
    dims[1].dim_value, dims[2].dim_param = -1, "past + 1"
    proto.producer_name, proto.doc_string, proto.model_version = "maker", "about", 3
    onnx.helper.set_model_props(proto, {"characters": "abc"})
    session = ort.InferenceSession(proto.SerializeToString())
    assert described(session.get_inputs()) == [
        ("x", "tensor(float)", ["n", 2]),
        ("ids", "tensor(int64)", [None, None, "past + 1"]),
        ("name", "tensor(string)", []),
        ("flag", "tensor(bool)", [1]),
    ]
    assert described(session.get_outputs()) == [
        ("maps", "seq(map(int64,tensor(float)))", []),
        ("list", "seq(tensor(float))", []),
        ("v", "tensor(double)", [1]),
    ]
    assert described(session.get_overridable_initializers()) == [("w", "tensor(double)", [1])]
    meta = session.get_modelmeta()
    assert (meta.producer_name, meta.graph_name, meta.description, meta.version) == ("maker", "g", "about", 3)
    assert meta.custom_metadata_map == {"characters": "abc"}
    session.get_inputs()[0].shape[0] = 1
    assert session.get_inputs()[0].shape == ["n", 2]

    feed = {"x": X, "ids": [[[1]]], "name": np.array("a", object), "flag": [True], "w": np.array([5.0])}
    maps, sequence, v = session.run(None, feed)
    assert (maps, type(maps[0][0]), v.tolist()) == ([{0: 1, 1: 2}, {0: 3, 1: 4}], float, [-5])
    np.testing.assert_array_equal(sequence, [X])


@pytest.mark.parametrize(("names", "expected"), [(["z"], [X + X]), (["z", "y"], [X + X, -X]), ([], [-X, X + X])])
def test_run_gives_a_list_of_writable_arrays(ort, names, expected):
    results = ort.InferenceSession(model()).run(names, {"x": X.tolist()}, ort.RunOptions())
    assert type(results) is list
    assert all(result.flags.writeable and result.dtype == np.float32 for result in results)
    np.testing.assert_array_equal(results, expected)


def test_scalars_and_question_marks(ort):
    proto = onnx.load_from_string(model("(float[a, b] x, float k) => (float[a, b] y) { y = Mul(x, k) }"))
    for value in proto.graph.input[0], proto.graph.output[0]:
        for dim in value.type.tensor_type.shape.dim:
            dim.dim_param = "?"
    session = ort.InferenceSession(proto.SerializeToString())
    assert session.get_inputs()[0].shape == ["?", "?"]
    assert session.run(None, {"x": X[:1], "k": np.array(2, np.float32)})[0].tolist() == [[2, 4]]


def test_an_optional_input_may_be_left_out(ort):
    session = ort.InferenceSession(model("(optional(float[2]) x) => (bool y) { y = OptionalHasElement(x) }"))
    assert [bool(session.run(None, feed)[0]) for feed in ({}, {"x": X[0]})] == [False, True]


@pytest.mark.parametrize(
    ("names", "feed"),
    [(["w"], {"x": X}), (None, {"x": X, "w": X}), (None, {"x": X[0]}), (None, {"x": X.astype(np.float64)})],
)
def test_a_wrong_run(ort, names, feed):
    session = ort.InferenceSession(model())
    with pytest.raises(ort.capi.onnxruntime_pybind11_state.InvalidArgument):
        session.run(names, feed)
    with pytest.raises(ValueError, match="'x'"):
        session.run(None, {})
    np.testing.assert_array_equal(session.run(["y"], {"x": X})[0], -X)


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("absent.onnx", "NoSuchFile"),
        (b"<html>", "InvalidProtobuf"),
        (model("(float[2] x) => (float[2] y) { y = Relu(x, x) }"), "InvalidGraph"),
    ],
    ids=["absent", "html", "invalid"],
)
def test_a_wrong_model(ort, source, name):
    with pytest.raises(getattr(ort.capi.onnxruntime_pybind11_state, name)):
        ort.InferenceSession(source)


def test_errors_are_clika_errors_too():
    with pytest.raises(clika.ClikaError, match=r"vendor\.Warp") as caught:
        clika_core.ort.InferenceSession(model("(float[2] x) => (float[2] y) { y = vendor.Warp(x) }"))
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy).__name__, copy.code, str(copy)) == (
        "NotImplemented",
        clika.Status.UNIMPLEMENTED,
        str(caught.value),
    )


def test_options_read_back(ort):
    options, run_options = ort.SessionOptions(), ort.RunOptions()
    assert (options.intra_op_num_threads, options.inter_op_num_threads, options.enable_mem_reuse) == (0, 0, True)
    assert options.graph_optimization_level == ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    settings = {
        "intra_op_num_threads": 1,
        "inter_op_num_threads": 2,
        "graph_optimization_level": ort.GraphOptimizationLevel.ORT_ENABLE_BASIC,
        "execution_mode": ort.ExecutionMode.ORT_PARALLEL,
        "log_severity_level": 4,
    } | dict.fromkeys(["enable_cpu_mem_arena", "enable_mem_pattern", "enable_mem_reuse"], False)
    for name, value in settings.items():
        setattr(options, name, value)
    options.add_session_config_entry("a", "1")
    run_options.add_run_config_entry("b", "2")
    kept = ort.InferenceSession(model(), sess_options=options).get_session_options()
    assert {name: getattr(kept, name) for name in settings} == settings
    assert (kept.get_session_config_entry("a"), run_options.get_run_config_entry("b")) == ("1", "2")
    with pytest.raises(RuntimeError):
        options.get_session_config_entry("b")
    with pytest.raises(AttributeError):
        options.intra_op_threads = 1


@pytest.mark.parametrize(("level", "count"), [("ORT_DISABLE_ALL", 2), ("ORT_ENABLE_BASIC", 1)])
def test_the_optimized_model_can_be_saved(ort, tmp_path, level, count):
    options = ort.SessionOptions()
    options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, level)
    options.optimized_model_filepath = str(tmp_path / "saved.onnx")
    ort.InferenceSession(model("(float[2] x) => (float[2] y) { a = Identity(x)  y = Neg(a) }"), options)
    assert len(onnx.load(tmp_path / "saved.onnx").graph.node) == count


def test_terminate(ort):
    options = ort.RunOptions()
    options.terminate, options.log_severity_level = True, 4
    with pytest.raises(ort.capi.onnxruntime_pybind11_state.Fail, match="terminate"):
        ort.InferenceSession(model()).run(None, {"x": X}, options)


@pytest.mark.parametrize("way", ["run", "run_async"])
def test_terminate_stops_a_run_in_progress_and_the_session_serves_on(ort, way):
    settings, options, messages = ort.SessionOptions(), ort.RunOptions(), queue.Queue()
    settings.intra_op_num_threads, options.log_severity_level = 2, 4
    session, x = ort.InferenceSession(counting_loop().SerializeToString(), settings), np.zeros(3, np.float32)
    endless = {"x": x, "n": FOR_EVER}
    threading.Timer(0.05, setattr, [options, "terminate", True]).start()
    if way == "run":
        with pytest.raises(ort.capi.onnxruntime_pybind11_state.Fail, match="terminate flag"):
            session.run(None, endless, options)
    else:
        session.run_async(["y"], endless, lambda results, _, message: messages.put(message), None, options)
        assert "terminate flag" in messages.get(timeout=60)
    options.terminate = False
    assert session.run(None, {"x": x, "n": np.array(2)}, options)[0].tolist() == [2, 2, 2]


def test_providers(ort):
    assert ort.get_available_providers()[-1] == "CPUExecutionProvider"
    assert ort.get_device() == ("GPU" if "CUDAExecutionProvider" in ort.get_available_providers() else "CPU")
    cpu = ("CPUExecutionProvider", {"arena_extend_strategy": "kSameAsRequested"})
    with pytest.warns(UserWarning, match="CoreMLExecutionProvider"):
        session = ort.InferenceSession(model(), providers=["CoreMLExecutionProvider", cpu])
    session.set_providers(["CPUExecutionProvider"], [{}])
    assert session.get_providers() == ["CPUExecutionProvider"]
    assert session.get_provider_options() == {"CPUExecutionProvider": {}}


def test_a_backend_is_a_provider():
    ort = clika_core.ort
    with fake_device() as device, warnings.catch_warnings(action="error"):
        assert "FAKEExecutionProvider" not in ort.get_available_providers()
        device.auto_priority = 99
        assert ort.get_available_providers()[0] == "FAKEExecutionProvider"
        session = ort.InferenceSession(
            model(), providers=["FakeExecutionProvider"], provider_options=[{"device_id": 0}]
        )
        assert session.get_provider_options() == {
            "FAKEExecutionProvider": {"device_id": "0"},
            "CPUExecutionProvider": {},
        }
        np.testing.assert_array_equal(session.run(["y"], {"x": X})[0], -X)
        session.set_providers(["CPUExecutionProvider", "FakeExecutionProvider"])
        np.testing.assert_array_equal(session.run(["y"], {"x": X})[0], -X)
        assert (device.count("Neg"), session.get_providers()) == (1, ["CPUExecutionProvider"])


@pytest.mark.parametrize("arguments", [([3],), (["CPUExecutionProvider"], [{}, {}])])
def test_malformed_providers(arguments):
    with pytest.raises(ValueError, match="provider"):
        clika_core.ort.InferenceSession(model(), None, *arguments)


def test_run_async(ort):
    options, outcomes = ort.SessionOptions(), queue.Queue()
    options.intra_op_num_threads = 2  # ONNX Runtime needs a pool for it.
    session = ort.InferenceSession(model(), options)

    def done(results, user_data, message):
        outcomes.put(([result.tolist() for result in results], user_data, bool(message)))

    for x, expected in (X, ([(-X).tolist()], "mine", False)), (X[0], ([], "mine", True)):
        session.run_async(["y"], {"x": x}, done, "mine")
        assert outcomes.get(timeout=60) == expected
    with pytest.raises(ValueError, match="'x'"):
        session.run_async(None, {}, done, None)


def test_run_async_shares_a_few_threads_which_outlive_a_failing_callback(monkeypatch):
    session, threads, failures = clika_core.ort.InferenceSession(model()), set(), queue.Queue()
    monkeypatch.setattr(run_queue, "MOST_THREADS", 2)
    monkeypatch.setattr(sys, "excepthook", lambda _, error, __: failures.put(error.args))

    def done(results, number, message):
        threads.add(threading.current_thread())
        raise ValueError(number, results[0].tolist())

    for number in range(50):
        session.run_async(["y"], {"x": X + number}, done, number)
    assert sorted(failures.get(timeout=60) for _ in range(50)) == [(n, (-X - n).tolist()) for n in range(50)]
    assert len(threads) <= 2


def test_descriptions_outlive_the_file(tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(model())
    session = clika_core.ort.InferenceSession(path)
    path.unlink()
    assert (session.get_modelmeta().graph_name, session.get_overridable_initializers()) == ("g", [])
