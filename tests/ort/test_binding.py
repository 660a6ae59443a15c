import ml_dtypes
import numpy as np
import onnx
import pytest
from support.fake_device import fake_device
from support.models import parse

import clika_core.ort
from clika_core.ort.capi.onnxruntime_pybind11_state import InvalidArgument

X = np.float32([[1, 2], [3, 4]])
MODEL = parse("g (float[n, 2] x) => (float[n, 2] y, float[n, 2] z) { y = Neg(x)  z = Add(x, x) }").SerializeToString()


def test_ortvalue(ort):
    array = X.copy()
    value = ort.OrtValue.ortvalue_from_numpy(array)
    assert (value.shape(), value.data_type(), value.element_type()) == ([2, 2], "tensor(float)", onnx.TensorProto.FLOAT)
    assert (value.device_name(), value.is_tensor(), value.has_value()) == ("cpu", True, True)
    assert value.data_ptr() == array.ctypes.data
    value.update_inplace(X + 1)
    np.testing.assert_array_equal([array, value.numpy(), np.from_dlpack(value)], [X + 1] * 3)
    assert ort.OrtValue.ortvalue_from_shape_and_type([0, 3], np.int64).numpy().shape == (0, 3)

    session = ort.InferenceSession(MODEL)
    np.testing.assert_array_equal(session.run(["y"], {"x": value})[0], -array)
    np.testing.assert_array_equal(session.run_with_ort_values(["y"], {"x": value})[0].numpy(), -array)


@pytest.mark.parametrize("element_type", [np.float32, onnx.TensorProto.FLOAT])
def test_raw_buffers(ort, element_type):
    session, x, z = ort.InferenceSession(MODEL), X.copy(), np.zeros_like(X)
    binding = session.io_binding()
    binding.bind_input("x", "cpu", 0, element_type, x.shape, x.ctypes.data)
    binding.bind_output("z", "cpu", 0, element_type, z.shape, z.ctypes.data)
    binding.bind_output("y")
    for scale in 1, 3:
        x[...] = X * scale
        binding.synchronize_inputs()
        session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        np.testing.assert_array_equal(z, x + x)
        np.testing.assert_array_equal(binding.copy_outputs_to_cpu(), [x + x, -x])


def test_an_output_may_share_its_buffer_with_an_input(ort):
    session, value = ort.InferenceSession(MODEL), ort.OrtValue.ortvalue_from_numpy(X.copy())
    binding = ort.IOBinding(session)
    binding.bind_output("z")
    binding.clear_binding_outputs()
    binding.bind_ortvalue_input("x", value)
    binding.bind_ortvalue_output("y", value)
    session.run_with_iobinding(binding)
    np.testing.assert_array_equal(value.numpy(), -X)
    assert [output.data_ptr() for output in binding.get_outputs()] == [value.data_ptr()]


def test_bad_buffers():
    session, small = clika_core.ort.InferenceSession(MODEL), np.zeros((1, 2), np.float32)
    binding = session.io_binding()
    with pytest.raises(InvalidArgument, match="null pointer"):
        binding.bind_input("x", "cpu", 0, np.float32, [2, 2], 0)
    binding.bind_input("x", "cpu", 0, np.float32, [0, 2], 0)
    binding.bind_cpu_input("x", X)
    binding.bind_output("y", "cpu", 0, np.float32, small.shape, small.ctypes.data)
    with pytest.raises(InvalidArgument, match="'y' does not fit"):
        session.run_with_iobinding(binding)
    assert not small.any()


def test_values_stay_on_their_device():
    ort = clika_core.ort
    with fake_device() as device:
        session = ort.InferenceSession(MODEL, providers=["FakeExecutionProvider"])
        binding, value = session.io_binding(), ort.OrtValue.ortvalue_from_numpy(X, "fake", 0)
        binding.bind_output("z", "fake")
        (memory,) = session.get_input_memory_infos()
        for _ in range(3):
            binding.bind_ortvalue_input("x", value)
            session.run_with_iobinding(binding)
            (value,) = binding.get_outputs()
        assert (value.device_name(), device.count("upload"), device.count("download")) == ("fake", 1, 0)
        np.testing.assert_array_equal(value.numpy(), 8 * X)
        np.testing.assert_array_equal(session.run(["y"], {"x": value})[0], -8 * X)
        assert ort.OrtValue.ortvalue_from_shape_and_type([1], np.int64, memory_info=memory).device_name() == "fake"


def test_outputs_may_overwrite_each_others_inputs():
    text = "g (float[2, 2] a, float[2, 2] b) => (float[2, 2] c, float[2, 2] d) { c = MatMul(a, b)  d = Transpose(a) }"
    session, a, b = clika_core.ort.InferenceSession(parse(text).SerializeToString()), X.copy(), X + 1
    binding = session.io_binding()
    for name, array in ("a", a), ("b", b):
        binding.bind_cpu_input(name, array)
    for name, array in ("c", a), ("d", b):
        binding.bind_output(name, "cpu", 0, np.float32, array.shape, array.ctypes.data)
    for _ in range(2):
        expected = [a @ b, a.T.copy()]
        session.run_with_iobinding(binding)
        np.testing.assert_array_equal([a, b], expected)


def test_other_ways_to_make_a_value(ort):
    array, session = X.copy(), ort.InferenceSession(MODEL)
    for source in array, array.__dlpack__():
        value = ort.OrtValue.from_dlpack(source)
        assert (value.data_ptr(), value.tensor_size_in_bytes()) == (array.ctypes.data, 16)
        assert (value.is_sparse_tensor(), value.is_tensor_sequence()) == (False, False)
    value = session.create_ortvalue_from_shape_and_type([3], onnx.TensorProto.INT64, "cpu")
    assert (value.shape(), value.data_type(), value.device_name()) == ([3], "tensor(int64)", "cpu")
    assert [(memory.name, memory.device_id) for memory in session.get_output_memory_infos()] == [("Cpu", 0)] * 2


@pytest.mark.parametrize(
    ("kind", "bits", "size", "expected"),
    [("bfloat16", np.uint16([0x3F80, 0xC000]), 4, [1, -2]), ("int4", np.uint8([0xE1, 0]), 1, [1, -2])],
)
def test_a_value_of_a_type_that_numpy_lacks(ort, kind, bits, size, expected):
    value = ort.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, getattr(onnx.TensorProto, kind.upper()))
    assert (value.data_type(), value.tensor_size_in_bytes()) == (f"tensor({kind})", size)
    session = ort.InferenceSession(
        parse(f"g ({kind}[2] x) => (float[2] y) {{ y = Cast<to = 1>(x) }}").SerializeToString()
    )
    assert session.run_with_ort_values(None, {"x": value})[0].numpy().tolist() == expected


def test_bfloat16_goes_out_by_dlpack():
    ort = clika_core.ort
    value = ort.OrtValue.from_dlpack(ort.OrtValue.ortvalue_from_numpy(X.astype(ml_dtypes.bfloat16)))
    assert (value.data_type(), value.numpy().tolist()) == ("tensor(bfloat16)", X.tolist())


def test_vectors_of_values(ort):
    feeds, fetches = (ort.capi.onnxruntime_pybind11_state.OrtValueVector() for _ in range(2))
    value, cpu = ort.OrtValue.ortvalue_from_numpy(X), ort.OrtDevice.make("cpu", 0)._get_c_device()
    feeds.push_back(value._get_c_value())
    ort.InferenceSession(MODEL).run_with_ortvaluevector(ort.RunOptions(), ["x"], feeds, ["z"], fetches, [cpu])
    np.testing.assert_array_equal([result.numpy() for result in fetches], [X + X])
