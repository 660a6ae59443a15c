"""DLPack in host memory, also for the types that numpy's own import and export refuse, such as bfloat16.

numpy still does the exchange. It is told that such elements are unsigned integers of the same width.
"""

from __future__ import annotations

import ctypes
from typing import Any

import ml_dtypes
import numpy as np

from clika_core._types import Array

HOST, CUDA = 1, 2
_UNSIGNED, _FLOAT4 = 1, 17
#: By DLPack's code for the type.
_TYPES_THAT_NUMPY_LACKS: dict[int, np.dtype] = {
    4: np.dtype(ml_dtypes.bfloat16),
    10: np.dtype(ml_dtypes.float8_e4m3fn),
    11: np.dtype(ml_dtypes.float8_e4m3fnuz),
    12: np.dtype(ml_dtypes.float8_e5m2),
    13: np.dtype(ml_dtypes.float8_e5m2fnuz),
    14: np.dtype(ml_dtypes.float8_e8m0fnu),
}
_CODES = {dtype: code for code, dtype in _TYPES_THAT_NUMPY_LACKS.items()}

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Tensor(ctypes.Structure):
    """The start of a DLTensor, up to its element type."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
    )


class _VersionedTensor(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


def _tensor_in(capsule: Any) -> _Tensor:
    name = _capsule_name(capsule)
    if name == b"dltensor":
        return _Tensor.from_address(_capsule_address(capsule, name))
    return _VersionedTensor.from_address(_capsule_address(capsule, b"dltensor_versioned")).tensor


class Capsule:
    """A bare capsule as a producer, which can be consumed once."""

    def __init__(self, capsule: Any) -> None:
        self._capsule = capsule
        self._device = tuple(_tensor_in(capsule).device)

    def __dlpack_device__(self) -> tuple[int, ...]:
        return self._device

    def __dlpack__(self, **options: Any) -> Any:
        return self._capsule


class _Disguised:
    """Another library's tensor, as numpy is to see it. `code` is the true type, once numpy has asked."""

    def __init__(self, tensor: Any) -> None:
        self._tensor, self.code = tensor, _UNSIGNED
        self.__dlpack_device__ = tensor.__dlpack_device__

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._tensor.__dlpack__(**options)
        found = _tensor_in(capsule)
        is_float4_pair = (found.code, found.bits, found.lanes) == (_FLOAT4, 4, 2)
        if is_float4_pair:
            found.bits, found.lanes = 8, 1
        if is_float4_pair or found.code in _TYPES_THAT_NUMPY_LACKS:
            self.code, found.code = found.code, _UNSIGNED
        return capsule


def to_array(tensor: Any) -> Array:
    """An array over a host tensor's own memory, or a copy of a tensor on another device.

    Packed pairs of float4 give a read-only copy, whose last axis is twice as long.
    """
    if hasattr(tensor, "is_neg") and tensor.is_neg():  # PyTorch would export it with the wrong sign.
        raise ValueError("its negation is still pending; call resolve_neg() on it")
    disguised: Any = _Disguised(tensor.detach() if getattr(tensor, "requires_grad", False) else tensor)
    on_host = tensor.__dlpack_device__()[0] == HOST
    array = np.from_dlpack(disguised) if on_host else np.from_dlpack(disguised, device="cpu")
    if disguised.code == _FLOAT4:
        return _unpack_float4(np.atleast_1d(array))
    return array.view(_TYPES_THAT_NUMPY_LACKS.get(disguised.code, array.dtype))


def _unpack_float4(pairs: Array) -> Array:
    elements = np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(*pairs.shape[:-1], 2 * pairs.shape[-1])
    elements.flags.writeable = False  # So that it is refused as the buffer for an output.
    return elements.view(ml_dtypes.float4_e2m1fn)


def export(array: Array, **options: Any) -> Any:
    """What `array.__dlpack__(**options)` gives, or would give if numpy knew the array's type."""
    if array.dtype not in _CODES:
        return array.__dlpack__(**options)
    capsule = array.view(f"u{array.itemsize}").__dlpack__(**options)
    _tensor_in(capsule).code = _CODES[array.dtype]
    return capsule
