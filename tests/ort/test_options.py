"""Session options and config keys. Each test that takes `ort` runs on ONNX Runtime too."""

import gc
import json
import time

import numpy as np
import onnx
import pytest
from support.fake_device import fake_device
from support.models import parse, save_external
from support.runtime import equal, floats

import clika_core.ort
from clika_core.ort.capi import onnxruntime_pybind11_state as errors

W, X = np.float32([1, 2, 3]), floats(2, 3)


def model(nodes="y = Add(x, w)", ports="(float[n, 3] x) => (float[n, 3] y)"):
    proto = parse(f"g {ports} {{ {nodes} }}", w=W)
    proto.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    return proto


def session_of(ort, source=None, options=None, providers=None, **keys):
    options = options or ort.SessionOptions()
    for key, value in keys.items():
        options.add_session_config_entry(f"session.{key}", str(value))
    source = source or model()
    source = source.SerializeToString() if isinstance(source, onnx.ModelProto) else source
    return ort.InferenceSession(source, options, providers)


def adds(session, w):
    equal(session.run(None, {"x": X}), [X + w])


@pytest.fixture(params=["path", "bytes"])
def without_its_data(request, tmp_path):
    path = save_external(model(), tmp_path / "model.onnx")
    (tmp_path / "weights.bin").unlink()
    return path if request.param == "path" else path.read_bytes()


@pytest.mark.parametrize(("by", "key"), [("name", "n"), ("denotation", "data_batch")])
def test_a_free_dimension_can_be_fixed(ort, by, key):
    options = ort.SessionOptions()
    getattr(options, f"add_free_dimension_override_by_{by}")(key, 2)
    session = session_of(ort, options=options)
    assert [port.shape for port in (*session.get_inputs(), *session.get_outputs())] == [[2, 3], [2, 3]]
    adds(session, W)
    with pytest.raises(ort.capi.onnxruntime_pybind11_state.InvalidArgument):
        session.run(None, {"x": X[:1]})


def test_conflicting_sizes_are_refused(ort):
    options = ort.SessionOptions()
    options.add_free_dimension_override_by_name("n", 2)
    options.add_free_dimension_override_by_denotation("DATA_BATCH", 3)
    with pytest.raises(ort.capi.onnxruntime_pybind11_state.InvalidArgument, match="onflicting"):
        session_of(ort, options=options)


@pytest.mark.parametrize(
    "proto",
    [
        model(),
        model(ports="(float[n, 3] x, float[3] w) => (float[n, 3] y)"),
        model("c = Constant<value = float[3] {7, 8, 9}>()  y = Add(x, c)"),
    ],
    ids=["initializer", "overridable", "Constant"],
)
def test_a_shared_initializer_replaces_the_stored_one(ort, proto):
    options, value = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(W * 2)
    for name in "w", "c":
        options.add_initializer(name, value)
    adds(session_of(ort, proto, options), W * 2)
    adds(session_of(ort), W)


def test_external_initializers_need_no_file(ort, without_its_data):
    options, value = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(W * 2)
    options.add_external_initializers(["w"], [value])
    session = session_of(ort, without_its_data, options)
    value.update_inplace(W)
    adds(session, W * 2)


@pytest.mark.parametrize(("name", "array"), [("other", W), ("w", W[:1]), ("w", W.view(np.int32))])
def test_an_external_initializer_must_match(ort, tmp_path, name, array):
    options, value = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(array)
    options.add_external_initializers([name], [value])
    with pytest.raises(ort.capi.onnxruntime_pybind11_state.Fail):
        session_of(ort, save_external(model(), tmp_path / "model.onnx"), options)


def test_data_files_may_be_in_memory(ort, without_its_data):
    options, contents = ort.SessionOptions(), bytearray((W * 3).tobytes())
    options.add_external_initializers_from_files_in_memory(["./weights.bin"], [contents], [len(contents)])
    session = session_of(ort, without_its_data, options)
    contents[:] = bytes(len(contents))
    adds(session, W * 3)


def test_data_files_may_be_in_another_folder(ort, without_its_data, tmp_path):
    (folder := tmp_path / "elsewhere").mkdir()
    (folder / "weights.bin").write_bytes((W * 4).tobytes())
    adds(session_of(ort, without_its_data, model_external_initializers_file_folder_path=folder), W * 4)


def test_the_optimized_model_may_have_a_data_file(ort, tmp_path):
    options = ort.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "saved.onnx")
    keys = {"file_name": "saved.bin", "min_size_in_bytes": 8}
    session_of(ort, options=options, **{f"optimized_model_external_initializers_{k}": v for k, v in keys.items()})
    assert (tmp_path / "saved.bin").read_bytes() == W.tobytes()
    adds(ort.InferenceSession(tmp_path / "saved.onnx"), W)


def test_strict_inference_refuses_a_wrong_declaration(ort):
    wrong = model(ports="(float[2, 3] x) => (float[5, 3] y)")
    adds(session_of(ort, wrong), W)
    adds(session_of(ort, strict_shape_type_inference=1), W)
    with pytest.raises(ort.capi.onnxruntime_pybind11_state.Fail, match="ShapeInferenceError"):
        session_of(ort, wrong, strict_shape_type_inference=1)


def test_value_caches_may_be_transposed(ort):
    text = """g (float[1, 1, 16] q, float[1, 1, 3, 16] keys, float[1, 1, 3, 16] values, int32[1] last, int32 total)
        => (float[1, 1, 16] y, float[1, 1, 4, 16] new_keys, float[1, 1, 4, 16] new_values) {
        y, new_keys, new_values = com.microsoft.GroupQueryAttention<num_heads = 1, kv_num_heads = 1>(
            q, q, q, keys, values, last, total)
    }"""
    proto = parse(text.replace(" 3, 16", " p, 16").replace(" 4, 16", " t, 16"), opsets='"": 21, "com.microsoft": 1')
    feed = {"q": floats(1, 1, 16) / 9, "keys": floats(1, 1, 3, 16) / 9, "values": -floats(1, 1, 3, 16)}
    feed |= {"last": np.int32([3]), "total": np.array(4, np.int32)}
    y, _, values = session_of(ort, proto).run(None, feed)
    session = session_of(ort, proto, gqa_value_layout="BNHS")
    assert (session.get_inputs()[2].shape, session.get_outputs()[2].shape[:3]) == ([1, 1, 16, "p"], [1, 1, 16])
    found = session.run(["y", "new_values"], feed | {"values": feed["values"].swapaxes(2, 3)})
    np.testing.assert_allclose(found[0], y, atol=1e-5)
    np.testing.assert_array_equal(found[1], values.swapaxes(2, 3))


def test_profiling(ort, tmp_path):
    options, before = ort.SessionOptions(), time.time_ns()
    assert session_of(ort, options=options).end_profiling() == ""
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "run")
    session = session_of(ort, options=options)
    adds(session, W)
    adds(session, W)
    assert before <= session.get_profiling_start_time_ns() <= time.time_ns()
    path = session.end_profiling()
    adds(session, W)
    assert (session.end_profiling(), [*map(str, tmp_path.glob("run_*.json"))]) == ("", [path])
    with open(path) as file:
        events = json.load(file)
    nodes = [event["args"] for event in events if event["cat"] == "Node" and event["name"].endswith("_kernel_time")]
    assert [(node["op_name"], node["provider"]) for node in nodes] == [("Add", "CPUExecutionProvider")] * 2
    assert sum(event["name"] == "model_run" for event in events) == 2


def test_a_profile_that_is_not_ended_is_written_with_the_session(ort, tmp_path):
    options = ort.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "run")
    adds(session_of(ort, options=options), W)
    gc.collect()
    (path,) = tmp_path.iterdir()
    assert "model_run" in path.read_text()


def test_a_load_can_be_cancelled(ort):
    options = ort.SessionOptions()
    options.set_load_cancellation_flag(True)
    with pytest.raises(ort.capi.onnxruntime_pybind11_state.ModelLoadCanceled):
        session_of(ort, options=options)


def test_the_assignment_of_nodes(ort):
    (part,) = session_of(ort, record_ep_graph_assignment_info=1).get_provider_graph_assignment_info()
    assert (part.ep_name, [node.op_type for node in part.get_nodes()]) == ("CPUExecutionProvider", ["Add"])


def test_the_cpu_can_be_forbidden(ort):
    with pytest.raises(ort.capi.onnxruntime_pybind11_state.Fail, match="CPU"):
        session_of(ort, disable_cpu_ep_fallback=1)


def test_options_may_choose_the_provider():
    ort = clika_core.ort
    named, by_policy = ort.SessionOptions(), ort.SessionOptions()
    assert not named.has_providers()
    named.add_provider("FakeExecutionProvider", {})
    by_policy.set_provider_selection_policy(ort.OrtExecutionProviderDevicePolicy.PREFER_GPU)
    with fake_device() as device:
        device.auto_priority = 99
        for options in named, by_policy:
            assert options.has_providers()
            assert session_of(ort, options=options).get_providers()[0] == "FAKEExecutionProvider"
        assert session_of(ort, None, named, ["CPUExecutionProvider"]).get_providers() == ["CPUExecutionProvider"]
        with pytest.raises(errors.NotImplemented, match="Hardmax"):
            session_of(ort, model("y = Hardmax(x)"), named, disable_cpu_ep_fallback=1)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("session.load_model_format", "ORT"),
        ("session.save_model_format", "ORT"),
        ("session.compile_only", "1"),
        ("ep.context_enable", "1"),
    ],
)
def test_keys_that_need_onnxruntime_are_refused_by_name(key, value):
    options = clika_core.ort.SessionOptions()
    options.add_session_config_entry(key, value)
    with pytest.raises(errors.NotImplemented, match=key):
        session_of(clika_core.ort, options=options)


def test_methods_that_need_onnxruntime_are_refused_by_name(tmp_path):
    ort = clika_core.ort
    options, value = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(W)
    for method, *arguments in [
        (options.register_custom_ops_library, "libops.so"),
        (options.add_provider_for_devices, [], {}),
        (options.set_provider_selection_policy_delegate, print),
        (options.set_ep_context_data_read_func, print, 1),
        (ort.RunOptions().add_active_adapter, None),
        (ort.LoraAdapter,),
        (value.as_sparse_tensor,),
        (value.ort_value_from_sparse_tensor, None),
    ]:
        with pytest.raises(errors.NotImplemented, match=method.__name__):
            method(*arguments)
    options.optimized_model_filepath = str(tmp_path / "saved.ort")
    with pytest.raises(errors.NotImplemented, match=r"\.ort format"):
        session_of(ort, options=options)


def test_keys_that_tune_are_accepted_and_a_missing_record_is_announced(recwarn):
    adds(session_of(clika_core.ort, disable_prepacking=1, load_model_format="ONNX", compile_only=0), W)
    assert not recwarn
    with pytest.warns(UserWarning, match="collect_node_memory_stats_to_file"):
        session_of(clika_core.ort, collect_node_memory_stats_to_file="stats.csv")
