"""OrtValue: a tensor on some device."""

from __future__ import annotations

import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np

from clika_core._plugins.placement import Device
from clika_core._runtime import dlpack, tensors
from clika_core._types import Array
from clika_core.ort._descriptions import numpy_type, onnx_type, tensor_type_name
from clika_core.ort._errors import InvalidArgument, refuse, translated
from clika_core.ort._providers import OrtMemoryInfo, device_named

_SPARSE = "clika has no sparse values; use a dense array"


class OrtValue:
    """A tensor on some device, or another result of a run: a sequence, a map or an empty optional.

    Make one with a class method. An element type is a numpy type or ONNX's number for one.
    `vendor_id` has no effect.
    """

    def __init__(self, tensor: Any, device: Device) -> None:
        self._tensor = tensor
        self._device = device if tensors.is_on_device(tensor) else device_named("cpu", 0)

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        """On the CPU it shares the memory of a contiguous array. Otherwise it is a copy."""
        return cls(np.asarray(numpy_obj, order="C"), device_named("cpu", 0))._on(device_named(device_type, device_id))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, /, onnx_element_type: int) -> OrtValue:
        """The array's shape and bytes under another element type of the same width, such as bfloat16 for uint16.

        Elements narrower than a byte are unpacked from the array's first bytes, into a copy.
        """
        import onnx_ir as ir

        from clika_core._frontend.files.weights import to_array

        array, wanted = np.asarray(data, order="C"), onnx_type(onnx_element_type)
        if wanted == ir.DataType.STRING or array.dtype.hasobject or array.itemsize != wanted.numpy().itemsize:
            raise InvalidArgument(f"an array of {array.dtype} cannot be read as {wanted.numpy()}")
        if wanted.bitwidth >= 8:
            return cls.ortvalue_from_numpy(array.view(wanted.numpy()))
        packed = array.reshape(-1).view(np.uint8)[: math.ceil(array.size * wanted.bitwidth / 8)]
        return cls.ortvalue_from_numpy(to_array(ir.PackedTensor(packed, wanted, shape=ir.Shape(array.shape))))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
        memory_info: OrtMemoryInfo | None = None,
    ) -> OrtValue:
        """A new tensor of zeros. `memory_info`, if it is given, names the device instead."""
        where = (device_type, device_id) if memory_info is None else (memory_info.name, memory_info.device_id)
        return cls.ortvalue_from_numpy(np.zeros(shape, numpy_type(element_type)), *where)

    @classmethod
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        """Over the memory of another library's tensor, or of a DLPack capsule, on the CPU or a CUDA device."""
        tensor = data if hasattr(data, "__dlpack__") else dlpack.Capsule(data)
        kind, index = tensor.__dlpack_device__()
        device = device_named("cuda" if kind == dlpack.CUDA else "cpu", index)
        with translated():
            return cls(tensors.as_tensor(tensor, "an OrtValue", device), device)

    @classmethod
    def ort_value_from_sparse_tensor(cls, sparse_tensor: Any) -> NoReturn:
        """Raises NotImplemented."""
        refuse("ort_value_from_sparse_tensor", _SPARSE)

    def as_sparse_tensor(self) -> NoReturn:
        """Raises NotImplemented."""
        refuse("as_sparse_tensor", _SPARSE)

    def numpy(self) -> Any:
        """On the CPU, an array over the value's own memory. From another device, a copy."""
        return tensors.to_host(self._tensor, self._device)

    def shape(self) -> list[int]:
        """The sizes of a tensor."""
        return list(self._tensor.shape)

    def element_type(self) -> int:
        """ONNX's number for the type of a tensor's elements."""
        return int(onnx_type(self._tensor.dtype))

    def data_type(self) -> str:
        """The type of a tensor or of a sequence of them, such as `tensor(float)` or `seq(tensor(float))`."""
        if self.is_tensor_sequence():
            return f"seq({tensor_type_name(self._tensor[0].dtype if self._tensor else None)})"
        return tensor_type_name(self._tensor.dtype)

    def tensor_size_in_bytes(self) -> int:
        """The size of a numeric tensor as ONNX stores it, with elements narrower than a byte packed."""
        return math.ceil(math.prod(self.shape()) * onnx_type(self._tensor.dtype).bitwidth / 8)

    def device_name(self) -> str:
        """Such as "cpu" or "cuda"."""
        return self._device.backend

    def is_tensor(self) -> bool:
        """False for a sequence, a map and an empty optional."""
        return hasattr(self._tensor, "shape")

    def is_tensor_sequence(self) -> bool:
        """Whether it is a sequence of tensors."""
        return isinstance(self._tensor, list) and all(hasattr(item, "shape") for item in self._tensor)

    def is_sparse_tensor(self) -> bool:
        """Never: clika makes sparse tensors dense."""
        return False

    def has_value(self) -> bool:
        """False for an empty optional."""
        return self._tensor is not None

    def data_ptr(self) -> int:
        """The address of a tensor on the CPU or a CUDA device. Other devices raise InvalidArgument."""
        if self._device.is_host:
            return self._tensor.ctypes.data
        _require_addresses(self._device)
        return self._tensor.__cuda_array_interface__["data"][0]

    def update_inplace(self, data: Array | OrtValue) -> None:
        """Copy in elements of the same type and shape, from any device. Others raise InvalidArgument."""
        source = data if isinstance(data, OrtValue) else OrtValue.ortvalue_from_numpy(data)
        if (source.data_type(), source.shape()) != (self.data_type(), self.shape()):
            found, wanted = (f"{value.data_type()} of shape {value.shape()}" for value in (source, self))
            raise InvalidArgument(f"cannot copy a {found} into a {wanted}")
        if self._device.is_host:
            if not self._tensor.flags.writeable:
                raise InvalidArgument("the value's memory is read-only")
            self._tensor[...] = source.numpy()
        else:
            self._device.copy(source._on(self._device)._tensor, self._tensor)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return dlpack.export(self._tensor, **options) if self._device.is_host else self._tensor.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._tensor.__dlpack_device__()

    def _get_c_value(self) -> OrtValue:
        """Clients of ONNX Runtime fill an OrtValueVector through this."""
        return self

    def _on(self, device: Device) -> OrtValue:
        if device == self._device:
            return self
        return OrtValue(self.numpy() if device.is_host else tensors.to_device(self.numpy(), device), device)


class OrtValueVector(list[OrtValue]):
    """A list of values, for `run_with_ortvaluevector`."""

    push_back = list.append

    def reserve(self, count: int) -> None:
        """Accepted: a list grows by itself."""


def unwrapped(value: Any, device: Device) -> Any:
    """What a graph on `device` takes for one of a caller's inputs."""
    if not isinstance(value, OrtValue):
        return value
    return value._tensor if value._device == device else value.numpy()


def at_address(device: Device, element_type: Any, shape: Sequence[int], address: int) -> OrtValue:
    """A view of the caller's memory, which the caller must keep alive."""
    dtype, sizes = numpy_type(element_type), tuple(map(int, shape))
    if dtype.hasobject or min(sizes, default=0) < 0:
        raise InvalidArgument(f"a buffer needs a numeric type and sizes of 0 or more, found {dtype}{list(sizes)}")
    if not math.prod(sizes):
        return OrtValue.ortvalue_from_numpy(np.empty(sizes, dtype), device.backend, device.index)
    if not address:
        raise InvalidArgument(f"the buffer for {dtype}{list(sizes)} has a null pointer")
    interface = {"version": 3, "shape": sizes, "typestr": dtype.str, "data": (address, False)}
    if device.is_host:
        interface["typestr"] = f"|V{dtype.itemsize}"  # The types of ml_dtypes have no string of their own.
        return OrtValue(np.asarray(SimpleNamespace(__array_interface__=interface)).view(dtype), device)
    _require_addresses(device)
    return OrtValue(device.adopt(SimpleNamespace(__cuda_array_interface__=interface)), device)


def _require_addresses(device: Device) -> None:
    if device.backend != "cuda":
        raise InvalidArgument(f"memory on {device} has no raw pointers: bind an OrtValue instead")
