"""A complete clika backend, for an imaginary float32 accelerator.

Its memory is bytearrays and its arithmetic is numpy; a real backend calls its driver in those places.
"""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx_ir as ir

from clika_core import hookimpl
from clika_core.backend import Array, Backend, Device, Kernel, KernelSet, Node, WeightPacker
from clika_core.transform import Editor, Transform, constant_of, rewrite

#: The version of the hook API that this plugin was written for. clika refuses it under any other.
CLIKA_HOOK_VERSION = 1
LARGEST_ALLOCATION = 1 << 28


class ToyTensor:
    """A block of device memory. clika itself only reads `shape` and `dtype`."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype) -> None:
        size = math.prod(shape) * dtype.itemsize
        if size > LARGEST_ALLOCATION:
            raise MemoryError(f"cannot allocate {size} bytes")  # Callers see RESOURCE_EXHAUSTED.
        self.shape, self.dtype, self._memory = shape, dtype, bytearray(size)

    def mapped(self) -> Array:
        """The memory as the device's own code sees it."""
        return np.ndarray(self.shape, self.dtype, self._memory)


def _stored(array: Array) -> ToyTensor:
    tensor = ToyTensor(array.shape, array.dtype)
    tensor.mapped()[...] = array
    return tensor


class ToyDevice(Device):
    """The four methods that every device needs. It works synchronously, so the default streams will do."""

    def upload(self, array: Array) -> ToyTensor:
        return _stored(array)

    def download(self, tensor: ToyTensor) -> Array:
        return tensor.mapped().copy()

    def adopt(self, tensor: Any) -> ToyTensor | None:
        return tensor if isinstance(tensor, ToyTensor) else None

    def copy(self, tensor: ToyTensor, into: ToyTensor | None = None) -> ToyTensor:
        into = into or ToyTensor(tensor.shape, tensor.dtype)
        into.mapped()[...] = tensor.mapped()
        return into


def _unless_float32(node: Node) -> str | None:
    """The reason is shown in the placement report, or in the error if fallback is off."""
    types = {value.dtype for value in node.inputs if value is not None}
    return None if types == {np.dtype(np.float32)} else "the toy device computes in float32 only"


def _unless_matrices(node: Node) -> str | None:
    if any(value is None or value.shape is None or len(value.shape) < 2 for value in node.inputs):
        return "the toy device multiplies matrices only"
    return _unless_float32(node)


kernel = KernelSet(family="toy", declines=_unless_float32)


@kernel("Add")
def add(a: ToyTensor, b: ToyTensor) -> ToyTensor:
    return _stored(a.mapped() + b.mapped())


@kernel("Mul")
def multiply(a: ToyTensor, b: ToyTensor) -> ToyTensor:
    return _stored(a.mapped() * b.mapped())


@kernel("LeakyRelu")
def leaky_relu(x: ToyTensor, *, alpha: float = 0.01) -> ToyTensor:
    return _stored(np.where(x.mapped() >= 0, x.mapped(), x.mapped() * np.float32(alpha)))


@kernel("Relu")
def relu(x: ToyTensor) -> ToyTensor:
    return _stored(np.maximum(x.mapped(), 0))


def _pack_columns(matrices: Array, device: Device) -> ToyTensor:
    """Each column in one piece. A weight passes through here once, at finalize."""
    return _stored(matrices.swapaxes(-1, -2))


@kernel("MatMul", declines=_unless_matrices, packed={1: "columns"})
def matmul(rows: ToyTensor, columns: ToyTensor) -> ToyTensor:
    return _stored(np.einsum("...ik,...jk->...ij", rows.mapped(), columns.mapped()))


def square_by_multiplying(model: ir.Model) -> bool:
    """Pow(x, 2) becomes Mul(x, x), which the device has. A transform sees every graph, so it gives plain ONNX."""
    return rewrite(model, _replace_square, "Pow")


def _replace_square(editor: Editor, node: ir.Node) -> None:
    base, exponent = node.inputs[0], constant_of(node.inputs[1])
    if exponent is not None and exponent.shape == () and exponent == 2 and editor.facts(base).dtype == np.float32:
        editor.change(node, "Mul", [base, base])


@hookimpl
def clika_backends() -> Iterable[Backend]:
    return [Backend("toy", lambda: [ToyDevice("toy", 0, "an imaginary accelerator")])]


@hookimpl
def clika_kernels(backend: str) -> Iterable[Kernel]:
    return kernel if backend == "toy" else []


@hookimpl
def clika_weight_packers(backend: str) -> Iterable[WeightPacker]:
    return [WeightPacker("columns", _pack_columns)] if backend == "toy" else []


@hookimpl
def clika_transforms() -> Iterable[Transform]:
    return [Transform("square_by_multiplying", square_by_multiplying)]
