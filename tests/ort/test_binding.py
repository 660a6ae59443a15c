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
        for _ in range(3):
            binding.bind_ortvalue_input("x", value)
            session.run_with_iobinding(binding)
            (value,) = binding.get_outputs()
        assert (value.device_name(), device.count("upload"), device.count("download")) == ("fake", 1, 0)
        np.testing.assert_array_equal(value.numpy(), 8 * X)
        np.testing.assert_array_equal(session.run(["y"], {"x": value})[0], -8 * X)
