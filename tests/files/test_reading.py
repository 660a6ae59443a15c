import gc
import gzip
import os
import pickle
import sys

import huggingface_hub
import numpy as np
import onnx
import pytest
from huggingface_hub import errors
from onnx import TensorProto, helper, numpy_helper
from support.models import EXHAUSTED, INVALID, linear, parse, refused, save_external, weights

import clika_core as clika
from clika_core._frontend.files.reading import read_model
from clika_core._frontend.files.weights import to_array

W = weights(16)
RELU = "g (float[2] x) => (float[2] y) { y = Relu(x) }"


def weight_of(source):
    return to_array(read_model(source).graph.initializers["w"].const_value)


@pytest.mark.parametrize("convert", [bytes, bytearray, memoryview, onnx.ModelProto.FromString])
def test_sources_in_memory(convert):
    np.testing.assert_array_equal(weight_of(convert(linear(W).SerializeToString())), W)


@pytest.mark.parametrize("name", ["m.onnx", "模型 é.onnx", "m", "m.pb", "m.onnxtxt", "m.textproto", "m.json"])
def test_paths_and_text_formats(tmp_path, name):
    onnx.save(linear(W), tmp_path / name)
    np.testing.assert_array_equal(weight_of(tmp_path / name), W)
    np.testing.assert_array_equal(weight_of(str(tmp_path / name)), W)


def test_binary_model_under_a_text_extension(tmp_path):
    (tmp_path / "m.json").write_bytes(linear(W).SerializeToString())
    np.testing.assert_array_equal(weight_of(tmp_path / "m.json"), W)


def test_later_changes_to_the_source_are_not_seen():
    proto = linear(W)
    buffer = bytearray(proto.SerializeToString())
    arrays = weight_of(proto), weight_of(buffer)
    proto.graph.initializer[0].raw_data = bytes(W.nbytes)
    buffer[:] = bytes(len(buffer))
    np.testing.assert_array_equal(arrays, [W, W])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><html></html>", "HTML"),
        (b"PK\x03\x04" + bytes(50), "zip"),
        (gzip.compress(b"model", mtime=0), "gzip"),
        (pickle.dumps({"weight": 1}), "pickle"),
        (b"GGUF\x03\0\0\0", "GGUF"),
        (b"\x1c\0\0\0TFL3", "TensorFlow Lite"),
        (b"\x14\0\0\0ORTM", r"\.ort format"),
        (b'\x10\0\0\0\0\0\0\0{"w": {}}', "safetensors"),
        (b'{"irVersion": "8"}', "JSON"),
        (b"<ir_version: 8>", "onnxtxt"),
        (b"hello, world", "not an ONNX model"),
        (numpy_helper.from_array(W).SerializeToString(), "not an ONNX model|opset import"),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_other_things_under_an_onnx_name(tmp_path, content, cause):
    (tmp_path / "m.onnx").write_bytes(content)
    with refused(INVALID, rf"m\.onnx.*({cause})"):
        read_model(tmp_path / "m.onnx")


@pytest.mark.parametrize("name", ["m.onnxtxt", "m.textproto", "m.json"])
def test_broken_text(tmp_path, name):
    (tmp_path / name).write_text("{ nonsense")
    with refused(INVALID, "not a model in ONNX's"):
        read_model(tmp_path / name)


def test_every_truncation_is_refused():
    data = parse(RELU, opsets='"": 21').SerializeToString()
    for size in range(1, len(data)):
        with refused(INVALID, "truncated"):
            read_model(data[:size])


def test_truncation_inside_a_mapped_weight(tmp_path):
    (tmp_path / "m.onnx").write_bytes(linear(weights()).SerializeToString()[:-10_000])
    with refused(INVALID, "truncated.*the data ends at"):
        read_model(tmp_path / "m.onnx")


def test_paths_that_are_no_model_file(tmp_path):
    with refused(clika.Status.NOT_FOUND, "absent.onnx"):
        read_model(tmp_path / "absent.onnx")
    (tmp_path / "inner.onnx").touch()
    with refused(INVALID, "folder.*inner.onnx"):
        read_model(tmp_path)
    with refused(INVALID, "device"):
        read_model(os.devnull)
    for source, cause in (3, "not int"), (None, "not NoneType"), ("", "not a path"), ("a\0b", "not a path"):
        with refused(INVALID, cause):
            read_model(source)


@pytest.mark.parametrize(
    ("fields", "status", "cause"),
    [
        ({"dims": [3], "raw_data": bytes(8)}, INVALID, "needs 12 bytes, but its data has 8"),
        ({"dims": [3], "raw_data": bytes(16)}, INVALID, "needs 12 bytes, but its data has 16"),
        ({"dims": [3], "raw_data": bytes(3)}, INVALID, "needs 12 bytes, but its data has 3"),
        ({"dims": [3], "raw_data": bytes(1 << 15)}, INVALID, "needs 12 bytes"),
        ({"dims": [3], "float_data": [1, 2]}, INVALID, "needs 12 bytes, but its data has 8"),
        ({"dims": [3], "int64_data": [1, 2, 3]}, INVALID, "its data has 0"),
        ({"dims": [5], "raw_data": bytes(5), "data_type": TensorProto.INT4}, INVALID, "needs 3 bytes"),
        ({"dims": [2], "string_data": [b"a"], "data_type": TensorProto.STRING}, INVALID, "needs 2 strings"),
        ({"dims": [-1]}, INVALID, "negative dimension"),
        ({"data_type": 0}, INVALID, "no element type"),
        ({"data_type": 999}, clika.Status.UNIMPLEMENTED, "element type 999"),
        ({"dims": [1] * 33, "raw_data": bytes(4)}, EXHAUSTED, "rank"),
        ({"dims": [1 << 40, 1 << 40]}, EXHAUSTED, "size in bytes"),
        ({"dims": [0, 1 << 40, 1 << 40]}, EXHAUSTED, "size in bytes"),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_bad_weights(fields, status, cause):
    proto = parse(RELU)
    proto.graph.initializer.append(TensorProto(**{"name": "w", "data_type": TensorProto.FLOAT, **fields}))
    with refused(status, f"'w'.*{cause}|{cause}.*'w'"):
        read_model(proto.SerializeToString())


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("g (float x) => (float y) { y = Add(x, ghost) }", "reads 'ghost'"),
        ("g (float x) => (float y) { z = Relu(x) }", "output 'y'"),
        ("g (float x) => (float y) { y = Relu(x) y = Neg(x) }", "'y' is defined twice"),
        ("g (float x, float x) => (float y) { y = Relu(x) }", "'x' is defined twice"),
        ("g (float x) => (float y) <float w = {1}, float w = {2}> { y = Relu(w) }", "'w' is defined twice"),
        ("g (float x) => (float y) { y = Elu<alpha=1.0, alpha=2.0>(x) }", "attribute twice"),
    ],
)
def test_bad_graphs(text, cause, capfd):
    with refused(INVALID, cause):
        read_model(parse(text))
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("enabled", [True, False])
def test_the_cycle_collector_is_left_as_it_was(request, enabled):
    request.addfinalizer(gc.enable)
    (gc.enable if enabled else gc.disable)()
    read_model(parse(RELU))
    with refused(INVALID, "ghost"):
        read_model(parse(RELU.replace("Relu(x)", "Relu(ghost)")))
    assert gc.isenabled() == enabled


def test_attributes_without_a_type_and_names_that_are_not_utf8():
    proto = parse("g (float[2] x) => (float[2] y) { QQ = Elu<alpha=2.0>(x) y = Relu(QQ) }")
    proto.graph.node[0].attribute[0].ClearField("type")
    first, second = read_model(proto.SerializeToString().replace(b"QQ", b"\xff\xfe")).graph
    assert first.attributes["alpha"].as_float() == 2
    assert second.inputs[0] is first.outputs[0]
    assert first.outputs[0].name == r"\xff\xfe"


def external_model(folder, **entries):
    """A model whose weight is in weights.bin, with some entries of its reference replaced."""
    folder.mkdir(parents=True, exist_ok=True)
    proto = onnx.load(save_external(linear(W), folder / "m.onnx"), load_external_data=False)
    for entry in proto.graph.initializer[0].external_data:
        entry.value = entries.get(entry.key, entry.value)
    (folder / "m.onnx").write_bytes(proto.SerializeToString())
    return folder / "m.onnx"


def test_external_data_by_a_bare_name_and_in_a_subfolder(tmp_path, monkeypatch):
    external_model(tmp_path, location="data/../data/weights.bin")
    (tmp_path / "data").mkdir()
    (tmp_path / "weights.bin").rename(tmp_path / "data/weights.bin")
    monkeypatch.chdir(tmp_path)
    np.testing.assert_array_equal(weight_of("m.onnx"), W)


@pytest.mark.parametrize(
    ("entries", "status", "cause"),
    [
        ({"location": "absent.bin"}, clika.Status.NOT_FOUND, "'absent.bin' is missing"),
        ({"location": "../outside.bin"}, INVALID, "outside the model's folder"),
        ({"location": "..\\outside.bin"}, INVALID, "outside the model's folder"),
        ({"location": "{root}/outside.bin"}, INVALID, "outside the model's folder"),
        ({"location": "link.bin"}, INVALID, "outside the model's folder"),
        ({"location": "up/outside.bin"}, INVALID, "outside the model's folder"),
        ({"location": "folder"}, INVALID, "not a regular file"),
        ({"location": ""}, INVALID, "names no file"),
        ({"location": "pointer.bin"}, INVALID, "Git LFS pointer"),
        ({"offset": "8"}, INVALID, "needs bytes 8 to 32,776 .* only 32,768"),
        ({"offset": "-8"}, INVALID, "offset .* must be a number"),
        ({"length": "12"}, INVALID, "needs 32,768 bytes, but its data has 12"),
    ],
)
def test_bad_external_data(tmp_path, monkeypatch, entries, status, cause):
    if sys.platform == "win32" and entries.get("location") in ("link.bin", "up/outside.bin"):
        pytest.skip("an ordinary user cannot make links on Windows")
    folder = tmp_path / "model"
    external_model(folder, **{key: value.format(root=tmp_path) for key, value in entries.items()})
    (tmp_path / "outside.bin").write_bytes(W.tobytes())
    (folder / "folder").mkdir()
    if sys.platform != "win32":
        (folder / "link.bin").symlink_to(tmp_path / "outside.bin")
        (folder / "up").symlink_to(tmp_path)
    (folder / "pointer.bin").write_text("version https://git-lfs.github.com/spec/v1\n")
    monkeypatch.chdir(folder)
    with refused(status, cause):
        read_model("m.onnx")


def test_external_data_needs_a_path(tmp_path, monkeypatch):
    data = external_model(tmp_path).read_bytes()
    monkeypatch.chdir(tmp_path)
    for source in data, onnx.ModelProto.FromString(data):
        with refused(INVALID, "open the model by its path"):
            read_model(source)


@pytest.mark.parametrize("shared", [[], ["11aa"], ["22bb"], ["11aa", "22bb"]])
@pytest.mark.posix
def test_links_of_the_hugging_face_cache(tmp_path, shared):
    blobs, snapshot = tmp_path / "models--org--repo/blobs", tmp_path / "models--org--repo/snapshots/abc/onnx"
    external_model(blobs)
    snapshot.mkdir(parents=True)
    for name, blob in ("m.onnx", "11aa"), ("weights.bin", "22bb"):
        (blobs / name).rename(blobs / blob)
        (snapshot / name).symlink_to(f"../../../blobs/{blob}")
    for blob in shared:
        (store := tmp_path / "blobs" / blob[:2]).mkdir(parents=True)
        (blobs / blob).rename(store / blob)
        (blobs / blob).symlink_to(store / blob)
    np.testing.assert_array_equal(weight_of(snapshot / "m.onnx"), W)


@pytest.mark.posix
def test_a_link_to_a_model_finds_the_data_beside_the_model(tmp_path):
    (tmp_path / "current.onnx").symlink_to(external_model(tmp_path / "v2"))
    np.testing.assert_array_equal(weight_of(tmp_path / "current.onnx"), W)


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="counts descriptors through /proc")
@pytest.mark.posix
def test_a_mapped_data_file_holds_no_descriptor(tmp_path):
    proto = parse(RELU, **{f"w{index}": W for index in range(50)})
    path = save_external(proto, tmp_path / "m.onnx")
    model = read_model(path)
    targets = [os.path.realpath(f"/proc/self/fd/{name}") for name in os.listdir("/proc/self/fd")]
    assert len(model.graph.initializers) == 50
    assert targets.count(str((tmp_path / "weights.bin").resolve())) == 0


@pytest.mark.parametrize(
    ("repository", "kind", "revision"),
    [
        ("org/repo", "model", None),
        ("org/repo@v1", "model", "v1"),
        ("models/org/repo@refs/pr/1", "model", "refs/pr/1"),
        ("org/repo@refs%2Fpr%2F1", "model", "refs/pr/1"),
        ("datasets/org/repo@team%2Fbranch", "dataset", "team/branch"),
        ("spaces/org/repo", "space", None),
    ],
)
def test_hub_address_fetches_the_external_data_too(tmp_path, monkeypatch, repository, kind, revision):
    external_model(tmp_path / "onnx")
    requests = []

    def download(repository, name, revision, repo_type):
        requests.append((repository, name, revision, repo_type))
        return str(tmp_path / name)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    np.testing.assert_array_equal(weight_of(f"hf://{repository}/onnx/m.onnx"), W)
    assert requests == [("org/repo", f"onnx/{name}", revision, kind) for name in ("m.onnx", "weights.bin")]


@pytest.mark.parametrize(
    ("error", "status", "cause"),
    [
        (errors.EntryNotFoundError("404"), clika.Status.NOT_FOUND, "the Hub has no 'm.onnx'"),
        (errors.LocalEntryNotFoundError("offline"), clika.Status.UNAVAILABLE, "cannot be reached"),
        (errors.HFValidationError("bad name"), INVALID, "bad name"),
        (ConnectionResetError("reset\nby peer"), clika.Status.UNAVAILABLE, "reset by peer"),
    ],
)
def test_hub_failures(monkeypatch, error, status, cause):
    def download(*_, **__):
        raise error

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with refused(status, cause):
        read_model("hf://org/repo/m.onnx")


def test_hub_needs_a_full_address_and_its_extra(monkeypatch):
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", None)
    for address in "hf://", "hf://org", "hf://org/repo", "hf://org/repo/", "hf://org/repo@/m.onnx":
        with refused(INVALID, "hf://ORG/REPO/PATH"):
            read_model(address)
    with refused(INVALID, "buckets"):
        read_model("hf://buckets/org/store/m.onnx")
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with refused(clika.Status.UNAVAILABLE, r"clika\[hub\]"):
        read_model("hf://org/repo/m.onnx")


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_sparse_initializers_and_constants_become_dense(indices):
    values = numpy_helper.from_array(np.float32([7, 8]), "w")
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(np.int64(indices)), [2, 3])
    proto = parse(RELU)
    proto.graph.sparse_initializer.append(sparse)
    proto.graph.node.append(helper.make_node("Constant", [], ["c"], sparse_value=sparse))
    expected = [[0, 7, 0], [0, 0, 8]]
    np.testing.assert_array_equal(weight_of(proto), expected)
    np.testing.assert_array_equal(to_array(read_model(proto).graph[-1].attributes["value"].value), expected)


@pytest.mark.parametrize(("indices", "cause"), [([1, 6], "outside"), ([[0, 3], [0, 0]], "outside"), ([1], "N values")])
def test_bad_sparse_indices(indices, cause):
    values = numpy_helper.from_array(np.float32([7, 8]), "w")
    proto = parse(RELU)
    proto.graph.sparse_initializer.append(
        helper.make_sparse_tensor(values, numpy_helper.from_array(np.int64(indices)), [2, 3])
    )
    with refused(INVALID, cause):
        read_model(proto)
