"""ONNX Runtime's operators on quantized tensors, most of which mean: dequantize, compute, quantize."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from clika_core._ir.loops.builder import Builder
from clika_core._ir.loops.tensor import Tensor, apply
from clika_core.ops._lowerings import activations, pooling, quantized, reductions
from clika_core.ops._lowerings.indexing import rows_at
from clika_core.ops._lowerings.registry import lowering

for _entry in [entry for entry in lowering if entry.operator in ("QuantizeLinear", "DequantizeLinear")]:
    lowering(_entry.op_type, domain="com.microsoft", declines=_entry.declines)(_entry.function)


def _through_floats(inner: Callable[..., Tensor], b: Builder, /, *inputs: Any, **resolved: Any) -> Tensor:
    """`inputs` has each tensor with its scale and zero point, then the output's."""
    end = len(inputs) // 3 * 3
    reals = [quantized.dequantize_linear(b, *inputs[i : i + 3], axis=None, block=0) for i in range(0, end, 3)]
    return quantized.quantize_linear(b, inner(b, *reals, **resolved), *inputs[end:], axis=None, block=0)


#: By operator, its lowering on floats and its family.
_OPERATORS: dict[str, tuple[Callable[..., Tensor], str]] = {
    "QLinearAdd": (lambda b, x, y: x + y, "map"),
    "QLinearMul": (lambda b, x, y: x * y, "map"),
    "QLinearSigmoid": (activations.sigmoid, "map"),
    "QLinearLeakyRelu": (activations.leaky_relu, "map"),
    "QLinearSoftmax": (reductions.softmax, "reduce"),
    "QLinearGlobalAveragePool": (reductions.reduce_mean, "reduce"),
    "QLinearAveragePool": (pooling.average_pool, "kernel"),
}
for _op_type, (_inner, _family) in _OPERATORS.items():
    lowering(_op_type, domain="com.microsoft", family=_family)(functools.partial(_through_floats, _inner))


@lowering("QLinearConcat", domain="com.microsoft", family="kernel")
def concat(b: Builder, scale: Tensor, zero: Tensor, *inputs: Tensor, axis: int) -> Tensor:
    parts = [_through_floats(lambda b, x: x, b, *inputs[i : i + 3], scale, zero) for i in range(0, len(inputs), 3)]
    return b.concatenate(parts, axis)


@lowering("GatherBlockQuantized", domain="com.microsoft", family="kernel")
def gather_block_quantized(
    b: Builder, data: Tensor, indices: Tensor, scales: Tensor, zeros: Tensor | None = None, *, bits: int, block: int
) -> Tensor:
    def picked(table: Tensor) -> Tensor:
        return b.store(rows_at(table, indices, from_end=True))

    def per_element(x: Tensor) -> Tensor:
        return x.repeat([*[1] * indices.rank, block], each=True).cut(-1, 0, b.shape[-1])

    centre = 2 ** (bits - 1) if zeros is None else per_element(_fields(picked(zeros), bits).cut(-1, 0, scales.shape[1]))
    return (b.store(_fields(picked(data), bits)) - centre) * per_element(picked(scales).cast(np.float32))


def _fields(packed: Tensor, bits: int) -> Tensor:
    """The numbers in the bytes along the last axis, from the low bits up, as float32."""
    count = 8 // bits
    shifts = packed.builder.positions([count], 0, step=bits).cast(np.uint8)
    fields = apply("shr", packed.reshape((*packed.shape, 1)), shifts) & (2**bits - 1)
    return fields.cast(np.float32).reshape((*packed.shape[:-1], packed.shape[-1] * count))
