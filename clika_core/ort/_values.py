"""OrtValue: a tensor on some device."""

from __future__ import annotations

import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnx_ir as ir

from clika_core._plugins.placement import Device
from clika_core._runtime import tensors
from clika_core._types import Array
from clika_core.ort._descriptions import element_type as dtype_of
from clika_core.ort._descriptions import type_name
from clika_core.ort._errors import InvalidArgument
from clika_core.ort._providers import device_named


class OrtValue:
    """Make one with `ortvalue_from_numpy` or `ortvalue_from_shape_and_type`."""

    def __init__(self, tensor: Any, device: Device) -> None:
        self._tensor = tensor
        self._device = device if tensors.is_on_device(tensor) else device_named("cpu", 0)

    @classmethod
    def ortvalue_from_numpy(cls, numpy_obj: Array, /, device_type: str = "cpu", device_id: int = 0) -> OrtValue:
        """On the CPU it shares the memory of a contiguous array."""
        return cls(np.asarray(numpy_obj, order="C"), device_named("cpu", 0))._on(device_named(device_type, device_id))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        return cls.ortvalue_from_numpy(np.zeros(shape, dtype_of(element_type)), device_type, device_id)

    def numpy(self) -> Any:
        return tensors.to_host(self._tensor, self._device)

    def shape(self) -> list[int]:
        return list(self._tensor.shape)

    def element_type(self) -> int:
        return int(ir.DataType.from_numpy(self._tensor.dtype))

    def data_type(self) -> str:
        return type_name(ir.TensorType(ir.DataType(self.element_type())))

    def device_name(self) -> str:
        return self._device.backend

    def is_tensor(self) -> bool:
        return hasattr(self._tensor, "shape")

    def has_value(self) -> bool:
        return self._tensor is not None

    def data_ptr(self) -> int:
        if self._device.is_host:
            return self._tensor.ctypes.data
        _require_addresses(self._device)
        return self._tensor.__cuda_array_interface__["data"][0]

    def update_inplace(self, data: Array | OrtValue) -> None:
        """Copy in elements of the same type and shape."""
        source = data if isinstance(data, OrtValue) else OrtValue.ortvalue_from_numpy(data)
        if (source.data_type(), source.shape()) != (self.data_type(), self.shape()):
            found, wanted = (f"{value.data_type()} of shape {value.shape()}" for value in (source, self))
            raise InvalidArgument(f"cannot copy a {found} into a {wanted}")
        if self._device.is_host:
            self._tensor[...] = source.numpy()
        else:
            self._device.copy(source._on(self._device)._tensor, self._tensor)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self._tensor.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._tensor.__dlpack_device__()

    def _on(self, device: Device) -> OrtValue:
        if device == self._device:
            return self
        return OrtValue(self.numpy() if device.is_host else tensors.to_device(self.numpy(), device), device)


def unwrapped(value: Any, device: Device) -> Any:
    """What a graph on `device` takes for one of a caller's inputs."""
    if not isinstance(value, OrtValue):
        return value
    return value._tensor if value._device == device else value.numpy()


def at_address(device: Device, element_type: Any, shape: Sequence[int], address: int) -> OrtValue:
    """A view of the caller's memory, which the caller must keep alive."""
    dtype, sizes = dtype_of(element_type), tuple(map(int, shape))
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
