import errno
import os
import pickle

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import TensorProto, helper
from support.models import EXHAUSTED, INVALID, linear, parse, refused, run_elsewhere, saved, weights

import clika_core as clika
from clika_core._frontend.files import writing
from clika_core._frontend.files.reading import read_model
from clika_core._frontend.files.weights import to_array
from clika_core._frontend.files.writing import dump_model, restore_model, save_model

W = weights()
X = np.ones((1, len(W)), np.float32)


@pytest.fixture(params=["one file", "two files"])
def layout(request, monkeypatch):
    if request.param == "two files":
        monkeypatch.setattr(writing, "MAX_EMBEDDED_BYTES", 1000)
    return request.param


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def annotated_model():
    """A model with something in every field."""
    proto = parse(
        """
        g (float[N, 2] x, bool c, seq(float[2]) s, optional(int64[]) o, map(string, float[]) m) => (float[N, ?] y)
        <float[N, 2] a> {
            [first] a = local.scale<factor = 3.0>(x)
            b, , d = local.any<i = 1, f = 0.5, s = "é", is = [1, 2], fs = [0.5], ss = ["a"]>(a, , w)
            y = If<then_branch = t () => (float[N, 2] z) { z = Relu(a) },
                   else_branch = e () => (float[N, 2] z) { z = Neg(b) }>(c)
        }
        <domain: "local", opset_import: ["": 21], doc_string: "scales">
        scale<other, factor: float = 2.0>(p) => (q) { k = Constant<value_float: float = @factor>() q = Mul(p, k) }
        """,
        w=np.float32([1, 2]),
    )
    graph, node = proto.graph, proto.graph.node[1]
    node.attribute.append(helper.make_attribute("t", helper.make_tensor("named", 1, [1], bytes(4), raw=True), "doc"))
    node.attribute.append(helper.make_attribute("tp", graph.input[4].type))
    for message in proto, graph, node, graph.input[0], graph.value_info[0], graph.initializer[0]:
        message.doc_string = "about"
        message.metadata_props.add(key="z", value="1")
        message.metadata_props.add(key="a", value="2")
    graph.input[0].type.denotation = "IMAGE"
    graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    graph.quantization_annotation.add(tensor_name="a").quant_parameter_tensor_names.add(key="SCALE_TENSOR", value="w")
    proto.configuration.add(name="two", num_devices=2)
    node.device_configurations.add(configuration_id="two", pipeline_stage=1)
    proto.training_info.add().algorithm.name = "step"
    return proto


def without_empty_strings(message):
    """ONNX's parser sets some fields to "", which means the same as leaving them out."""
    for field, value in message.ListFields():
        if value == "" and field.name != "domain":
            message.ClearField(field.name)
        elif field.message_type:
            for item in [value] if hasattr(value, "ListFields") else value:
                without_empty_strings(item)
    if isinstance(message, onnx.NodeProto) and not message.domain:
        message.ClearField("domain")
    return message


def test_open_then_save_keeps_everything(tmp_path):
    proto = annotated_model()
    result = saved(clika.OnnxModel.open(proto), tmp_path)
    assert without_empty_strings(result) == without_empty_strings(proto)


@pytest.mark.parametrize("name", ["m.onnx", "m.onnxtxt", "m.textproto", "m.json", "模型.onnx"])
def test_the_extension_chooses_the_format(tmp_path, name):
    save_model(read_model(linear(W[:4])), tmp_path / name)
    np.testing.assert_array_equal(to_array(read_model(tmp_path / name).graph.initializers["w"].const_value), W[:4])
    assert (tmp_path / name).read_bytes().startswith(b"\x08") == name.endswith(".onnx")


def test_other_runtimes_read_it(tmp_path, layout):
    save_model(read_model(linear(W)), path := tmp_path / "m.onnx")
    assert sorted(contents(tmp_path)) == ["m.onnx", "m.onnx.data"][: 1 if layout == "one file" else 2]
    onnx.checker.check_model(path, full_check=True)
    np.testing.assert_array_equal(run_elsewhere(path, {"x": X})[0], X @ W)


def test_saving_onto_the_file_it_was_opened_from(tmp_path, layout):
    save_model(read_model(linear(W)), path := tmp_path / "m.onnx")
    path.chmod(0o640)
    mode = path.stat().st_mode
    model, count = read_model(path), len(contents(tmp_path))
    for _ in range(3):
        save_model(model, path)
        np.testing.assert_array_equal(run_elsewhere(path, {"x": X})[0], X @ W)
        assert [found.stat().st_mode for found in tmp_path.iterdir()] == [mode] * count
    np.testing.assert_array_equal(to_array(model.graph.initializers["w"].const_value), W)


def test_the_data_of_a_renamed_model_is_not_overwritten(tmp_path, layout):
    save_model(read_model(linear(W)), path := tmp_path / "m.onnx")
    old = path.rename(tmp_path / "old.onnx")
    save_model(read_model(linear(-W)), path)
    np.testing.assert_array_equal(run_elsewhere(old, {"x": X})[0], X @ W)
    np.testing.assert_array_equal(run_elsewhere(path, {"x": X})[0], X @ -W)


@pytest.mark.parametrize("call", ["fsync", "replace"])
@pytest.mark.parametrize("last", [False, True], ids=["first file", "last file"])
def test_a_failed_save_leaves_the_old_files_whole(tmp_path, monkeypatch, layout, call, last):
    save_model(read_model(linear(W)), path := tmp_path / "m.onnx")
    before = contents(tmp_path)
    successes = [getattr(os, call)] * (len(before) - 1 if last else 0)

    def fail(*args):
        if not successes:
            raise OSError(errno.ENOSPC, "No space left on device")
        successes.pop()(*args)

    monkeypatch.setattr(os, call, fail)
    with refused(EXHAUSTED, r"m\.onnx: No space left"):
        save_model(read_model(linear(-W)), path)
    assert contents(tmp_path) == before


def test_saving_onto_a_link_leaves_its_target_alone(tmp_path):
    (tmp_path / "blob").write_bytes(b"shared")
    (tmp_path / "m.onnx").symlink_to("blob")
    save_model(read_model(linear(W)), tmp_path / "m.onnx")
    assert (tmp_path / "blob").read_bytes() == b"shared"


def test_places_that_cannot_be_saved_to(tmp_path):
    model = read_model(linear(W))
    with refused(clika.Status.NOT_FOUND, "absent"):
        save_model(model, tmp_path / "absent/m.onnx")
    with refused(INVALID, "folder"):
        save_model(model, tmp_path)
    with refused(INVALID, "path"):
        save_model(model, None)


def test_views_are_saved_in_their_logical_order(tmp_path, layout):
    model = read_model(linear(W))
    model.graph.initializers["w"].const_value = tensor = ir.Tensor(np.asfortranarray(W)[::-1], name="other")
    save_model(model, tmp_path / "m.onnx")
    np.testing.assert_array_equal(
        onnx.numpy_helper.to_array(onnx.load(tmp_path / "m.onnx").graph.initializer[0]), W[::-1]
    )
    assert tensor.name == "other"


def test_a_value_that_hides_an_outer_one_is_renamed_in_the_file_only(tmp_path):
    branch = "b () => (float[1] z) { inner = Neg(x) z = Sub(inner, x) }"
    text = f"g (float[1] x, bool c) => (float[1] y) {{ y = If<then_branch = {branch}, else_branch = {branch}>(c) }}"
    model = read_model(parse(text))
    inner = model.graph[0].attributes["then_branch"].value[0].outputs[0]
    inner.name = "x"
    save_model(model, tmp_path / "m.onnx")
    assert run_elsewhere(tmp_path / "m.onnx", {"x": np.float32([1]), "c": np.array(True)}) == [-2]
    assert inner.name == "x"


def test_dump_and_restore():
    arrays = {
        "bytes": np.arange(4096).astype(np.uint8).reshape(2, -1),
        "half": W.astype(ml_dtypes.bfloat16),
        "nibbles": W[:, :511].astype(ml_dtypes.int4),
        "small": np.int64([1, 2]),
        "words": np.array(["a"] * 2000, object),
    }
    model = read_model(parse("g (float[1] x) => (float[1] y) { y = Relu(x) }", w=W, **arrays))
    model.graph.initializers["w"].const_value = ir.Tensor(W.T)
    data, large = pickle.loads(pickle.dumps(dump_model(model)))
    locations = [tensor.data_location for tensor in onnx.ModelProto.FromString(data).graph.initializer]
    assert locations.count(TensorProto.EXTERNAL) == len(large) == 4
    restored = restore_model(data, large).graph.initializers
    for name, expected in {"w": W.T, **arrays}.items():
        np.testing.assert_array_equal(to_array(restored[name].const_value), expected, strict=True)
