"""Conversions between ONNX Runtime's type names and the types of numpy and PyTorch."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

import numpy as np

from clika_core.ort._descriptions import numpy_type, tensor_type_name

if TYPE_CHECKING:
    from clika_core.ort._descriptions import NodeArg
    from clika_core.ort._session import InferenceSession


class TypeHelper:
    """Converts between names such as `tensor(float)` and the types of ONNX, numpy and PyTorch.

    An unknown name raises ValueError. Only a caller who asks for one of PyTorch's types needs PyTorch.
    """

    @staticmethod
    def get_input_type(ort_session: InferenceSession, name: str) -> str:
        return _type_among(ort_session.get_inputs(), name)

    @staticmethod
    def get_output_type(ort_session: InferenceSession, name: str) -> str:
        return _type_among(ort_session.get_outputs(), name)

    @staticmethod
    def get_io_numpy_type_map(ort_session: InferenceSession) -> dict[str, type]:
        ports = ort_session.get_inputs() + ort_session.get_outputs()
        return {port.name: TypeHelper.ort_type_to_numpy_type(port.type) for port in ports}

    @staticmethod
    def ort_type_to_onnx_type(ort_type: str) -> int:
        import onnx_ir as ir

        for dtype in ir.DataType:
            if dtype and tensor_type_name(dtype.numpy()) == ort_type:
                return int(dtype)
        raise ValueError(f"{ort_type} is not a tensor type")

    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> type:
        return numpy_type(TypeHelper.ort_type_to_onnx_type(ort_type)).type

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> Any:
        return TypeHelper.numpy_type_to_torch_type(TypeHelper.ort_type_to_numpy_type(ort_type))

    @staticmethod
    def numpy_type_to_torch_type(numpy_type: Any) -> Any:
        return getattr(importlib.import_module("torch"), np.dtype(numpy_type).name)

    @staticmethod
    def torch_type_to_numpy_type(torch_type: Any) -> type:
        return np.dtype(str(torch_type).removeprefix("torch.")).type


def _type_among(ports: list[NodeArg], name: str) -> str:
    for port in ports:
        if port.name == name:
            return port.type
    raise ValueError(f"there is no {name!r} among {[port.name for port in ports]}")
