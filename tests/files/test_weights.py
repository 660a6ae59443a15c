import os
import re
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import TensorProto, helper, numpy_helper
from support.models import INVALID, PRECONDITION, linear, parse, refused, save_external, saved, weights

import clika_core as clika
from clika_core._frontend.files.mapping import check_unchanged, drop_pages, is_file_backed
from clika_core._frontend.files.reading import read_model
from clika_core._frontend.files.traversal import tensors_of
from clika_core._frontend.files.weights import to_array

W = weights()
NUMERIC_TYPES = sorted(set(helper.get_all_tensor_dtypes()) & set(ir.DataType) - {TensorProto.STRING})


def holding(tensor):
    proto = parse("g (float[2] x) => (float[2] y) { y = Relu(x) }")
    proto.graph.initializer.append(tensor)
    return proto


def only_array(source):
    [tensor] = tensors_of(read_model(source))
    return to_array(tensor)


@pytest.mark.parametrize("code", NUMERIC_TYPES, ids=TensorProto.DataType.Name)
@pytest.mark.parametrize("shape", [(), (0, 2), (3, 5), (70_001,)], ids=str)
@pytest.mark.parametrize("raw", [True, False], ids=["raw", "typed"])
def test_every_type_and_storage(tmp_path, code, shape, raw):
    dtype = helper.tensor_dtype_to_np_dtype(code)
    expected = np.random.default_rng(0).integers(code == TensorProto.FLOAT8E8M0, 2, shape).astype(dtype)
    tensor = numpy_helper.from_array(expected, "w") if raw else helper.make_tensor("w", code, shape, expected.ravel())
    data = holding(tensor).SerializeToString()
    for source in data, saved(clika.OnnxModel.open(data), tmp_path):
        array = only_array(source)
        assert (array.dtype, array.shape, array.tobytes()) == (dtype, shape, expected.tobytes())
        assert not array.flags.writeable


@pytest.mark.parametrize("code", [code for code in NUMERIC_TYPES if ir.DataType(code).bitwidth == 6])
@pytest.mark.parametrize("data", [{"raw_data": b"\xff"}, {"int32_data": [64]}])
def test_stray_bits_in_a_6_bit_tensor(code, data):
    with refused(INVALID, "bits set outside"):
        read_model(holding(TensorProto(name="w", data_type=code, dims=[1], **data)))


def test_strings_are_objects_and_keep_their_bytes(tmp_path):
    tensor = TensorProto(name="w", data_type=TensorProto.STRING, dims=[3], string_data=["é".encode(), b"a\0", b"\xff"])
    array = only_array(holding(tensor))
    assert (array.dtype, array.tolist()) == (object, ["é", "a\0", "\udcff"])
    assert saved(clika.OnnxModel.open(holding(tensor)), tmp_path).graph.initializer[0] == tensor


def test_true_is_always_one():
    array = only_array(holding(TensorProto(name="w", data_type=TensorProto.BOOL, dims=[3], raw_data=b"\0\1\7")))
    assert array.view(np.uint8).tolist() == [0, 1, 1]


@pytest.mark.parametrize("make", [ir.Tensor, lambda array: ir.TensorProtoTensor(numpy_helper.from_array(array))])
def test_the_same_read_only_array_every_time(make):
    source = np.arange(4.0)
    tensor = make(source)
    assert to_array(tensor) is to_array(tensor)
    assert not to_array(tensor).flags.writeable
    assert source.flags.writeable


def in_a_constant():
    proto = parse("g () => (float[600, 512] y) { y = Constant<value = float {0}>() }")
    proto.graph.node[0].attribute[0].t.CopyFrom(numpy_helper.from_array(W))
    return proto


def in_a_subgraph():
    branch = "b () => (float[600, 512] z) { z = Identity(w) }"
    other = "e () => (float[600, 512] v) { v = RandomNormal<shape = [600, 512]>() }"
    proto = parse(f"g (bool c) => (float[600, 512] y) {{ y = If<then_branch = {branch}, else_branch = {other}>(c) }}")
    proto.graph.node[0].attribute[0].g.initializer.append(numpy_helper.from_array(W, "w"))
    return proto


@pytest.mark.parametrize(
    "write",
    [
        lambda path: onnx.save(linear(W), path),
        lambda path: save_external(linear(W), path),
        lambda path: onnx.save(holding(helper.make_tensor("w", TensorProto.FLOAT, W.shape, W.ravel())), path),
        lambda path: onnx.save(in_a_constant(), path),
        lambda path: onnx.save(in_a_subgraph(), path),
    ],
    ids=["embedded", "external", "float_data", "constant", "subgraph"],
)
def test_large_weights_stay_in_the_file(tmp_path, write):
    write(tmp_path / "m.onnx")
    array = only_array(tmp_path / "m.onnx")
    assert all(map(is_file_backed, [array, array.T[3:], np.broadcast_to(array, (2, *W.shape))]))
    assert not is_file_backed(array.copy())
    np.testing.assert_array_equal(array, W)


def resident_kilobytes(path):
    return int(
        re.search(rf"{re.escape(str(path.resolve()))}\n.*?Rss: +(\d+)", Path("/proc/self/smaps").read_text(), re.S)[1]
    )


@pytest.mark.skipif(not os.path.exists("/proc/self/smaps"), reason="measures resident memory through /proc")
@pytest.mark.posix
def test_pages_are_resident_only_between_reading_and_dropping(tmp_path):
    onnx.save(linear(W), path := tmp_path / "m.onnx")
    model = clika.OnnxModel.open(path)
    model.compile()
    array = to_array(model.graph.initializers["w"].const_value)
    assert resident_kilobytes(path) == 0
    np.testing.assert_array_equal(array, W)
    assert resident_kilobytes(path) >= W.nbytes // 1024
    drop_pages(array.T)
    assert resident_kilobytes(path) <= 8
    np.testing.assert_array_equal(array, W)


def test_arrays_in_memory_are_left_alone():
    array = W.copy()
    drop_pages(array)
    check_unchanged(array)
    np.testing.assert_array_equal(array, W)


@pytest.mark.parametrize("content", [b"short", linear(weights(seed=1)).SerializeToString()], ids=["cut", "same size"])
@pytest.mark.posix
def test_a_file_rewritten_in_place_is_noticed(tmp_path, content):
    onnx.save(linear(W), path := tmp_path / "m.onnx")
    os.utime(path, (0, 0))
    model, array = clika.OnnxModel.open(path), only_array(path)
    path.write_bytes(content)
    for use in lambda: check_unchanged(array[1:]), model.compile, lambda: model.save(tmp_path / "copy.onnx"):
        with refused(PRECONDITION, r"m\.onnx was truncated or rewritten"):
            use()


@pytest.mark.parametrize("replace", [True, False], ids=["renamed over", "deleted"])
def test_a_file_that_is_replaced_stays_valid(tmp_path, replace):
    onnx.save(linear(W), path := tmp_path / "m.onnx")
    array = only_array(path)
    path.unlink()
    if replace:
        path.write_bytes(b"other")
    check_unchanged(array)
    drop_pages(array)
    np.testing.assert_array_equal(array, W)


def test_a_small_file_may_be_overwritten(tmp_path):
    onnx.save(linear(W[:32]), path := tmp_path / "m.onnx")
    array = only_array(path)
    path.write_bytes(b"")
    check_unchanged(array)
    np.testing.assert_array_equal(array, W[:32])
