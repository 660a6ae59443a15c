"""Weights of 2, 4 or 8 bits with a scale for each block, packed into bytes from the low bits up."""

from collections.abc import Callable

import numpy as np

from clika_core.backend import Array, element_type, invalid
from clika_cpu.kernels.arguments import checked_axis, checked_indices, checked_shape, require_choice, require_shape
from clika_cpu.kernels.linear_algebra import matmul
from clika_cpu.kernels.microsoft import microsoft_kernel
from clika_cpu.kernels.microsoft.fused import with_bias
from clika_cpu.kernels.numerics import widened
from clika_cpu.kernels.refusals import lacking, require_within

# Weights are expanded in panels of about this many, so that the whole matrix never exists as floats.
PANEL_ELEMENTS = 1 << 18


def unpacked(packed: Array, bits: int) -> Array:
    """The fields of the bytes along the last axis, as float32."""
    require_choice("bits", bits, (2, 3, 4, 8))
    if bits == 3:  # these fields cross from one byte into the next
        count = packed.shape[-1] * 8 // 3
        digits = np.unpackbits(packed, axis=-1, count=3 * count, bitorder="little")
        return digits.reshape(*packed.shape[:-1], count, 3) @ np.array([1, 2, 4], np.float32)
    fields = (np.arange(256)[:, None] >> np.arange(0, 8, bits)) % 2**bits
    return fields.astype(np.float32).take(packed, axis=0).reshape(*packed.shape[:-1], packed.shape[-1] * 8 // bits)


def panels(rows: int, depth: int) -> list[slice]:
    """The runs of rows in which to expand a matrix of weights."""
    step = max(1, PANEL_ELEMENTS // max(1, depth))
    return [slice(start, min(rows, start + step)) for start in range(0, rows, step)]


def product_by_panels(x: Array, rows: int, expanded: Callable[[slice], Array]) -> Array:
    """`x` times the transpose of a matrix, of which `expanded` gives a run of rows."""
    y = np.empty(checked_shape([*x.shape[:-1], rows], x.dtype), x.dtype)
    for panel in panels(rows, x.shape[-1]):
        y[..., panel] = matmul(x, expanded(panel).astype(x.dtype, copy=False).T)
    return y


def _rows(name: str, values: Array, rows: int, width: int) -> Array:
    """Older models store these matrices flat."""
    if values.size != rows * width:
        raise invalid(f"{name} must have {rows} x {width} elements, found shape {list(values.shape)}")
    return values.reshape(rows, width)


@microsoft_kernel("MatMulNBits", declines=lacking("weight_prepacked"))
def matmul_nbits(
    a: Array,
    b: Array,
    scales: Array,
    zero_points: Array | None = None,
    g_idx: Array | None = None,
    bias: Array | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,  # the least accuracy allowed, and this kernel gives the most
    weight_prepacked: int = 0,
) -> Array:
    if block_size < 16 or block_size.bit_count() != 1:
        raise invalid(f"block_size must be a power of two from 16, found {block_size}")
    require_shape("A", a, [*a.shape[:-1], K])
    require_choice("bits", bits, (2, 4, 8))
    if not b.size:  # the model has left this projection out
        return with_bias(np.zeros(checked_shape([*a.shape[:-1], N], a.dtype), a.dtype), bias).astype(a.dtype)

    blocks = -(-K // block_size)
    packed, scales = _rows("B", b, N, blocks * block_size * bits // 8), _rows("scales", widened(scales), N, blocks)
    zeros = _block_zero_points(zero_points, N, blocks, bits)
    if g_idx is not None:
        require_within("g_idx", g_idx, blocks - 1)

    def expanded(panel: slice) -> Array:
        weights = unpacked(packed[panel], bits)
        if g_idx is not None:
            return (weights[:, :K] - zeros[panel, g_idx[:K]]) * scales[panel, g_idx[:K]]
        by_block = weights.reshape(len(weights), blocks, block_size)
        by_block -= zeros[panel, :, None]
        by_block *= scales[panel, :, None]
        return weights[:, :K]

    return with_bias(product_by_panels(widened(a), N, expanded), bias).astype(a.dtype, copy=False)


def _block_zero_points(zero_points: Array | None, rows: int, blocks: int, bits: int) -> Array:
    if zero_points is None:
        return np.broadcast_to(np.float32(2 ** (bits - 1)), (rows, blocks))
    if zero_points.dtype == np.uint8:
        return unpacked(_rows("zero_points", zero_points, rows, -(-blocks * bits // 8)), bits)[:, :blocks]
    return _rows("zero_points", widened(zero_points), rows, blocks)


@microsoft_kernel("GatherBlockQuantized")
def gather_block_quantized(
    data: Array,
    indices: Array,
    scales: Array,
    zero_points: Array | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    output_dtype: int = 0,  # not in files: the core asks for float32 from half-precision scales
) -> Array:
    gather_axis, quantize_axis = checked_axis(gather_axis, data.ndim), checked_axis(quantize_axis, data.ndim)
    if in_bytes := data.dtype == np.uint8:
        require_choice("bits", bits, (2, 4, 8))
    shape = [*data.shape[:-1], data.shape[-1] * (8 // bits if in_bytes else 1)]
    if block_size < 0 or shape[gather_axis] != data.shape[gather_axis]:
        raise invalid("block_size must not be negative, and gather_axis must not be the packed axis")
    block_size = block_size or max(1, shape[quantize_axis])
    block_shape = [-(-size // block_size) if axis == quantize_axis else size for axis, size in enumerate(shape)]
    picked = checked_indices(indices, shape[gather_axis]).ravel()

    def gathered(x: Array, positions: Array) -> Array:
        # Unlike `take`, indexing does not first copy the whole of a broadcast table.
        part = x[(slice(None),) * gather_axis + (positions,)]
        return unpacked(part, bits) if x.dtype == np.uint8 else part.astype(np.float32)

    def per_element(parameter: Array) -> Array:
        if quantize_axis == gather_axis:
            return gathered(parameter, picked // block_size)
        spread = gathered(parameter, picked).take(np.arange(shape[quantize_axis]) // block_size, quantize_axis)
        return spread[..., : None if gather_axis == data.ndim - 1 else shape[-1]]

    if scales.ndim != data.ndim or scales.shape[quantize_axis] != block_shape[quantize_axis]:
        raise invalid(f"scales must have shape {block_shape}, found {list(scales.shape)}")
    if zero_points is not None:
        last = -(-block_shape[-1] * bits // 8) if in_bytes else block_shape[-1]
        require_shape("zero_points", zero_points, [*block_shape[:-1], last])
    zeros = (2 ** (bits - 1) if in_bytes else 0) if zero_points is None else per_element(zero_points)
    y = (gathered(data, picked) - zeros) * per_element(np.broadcast_to(scales, block_shape))
    dtype = element_type(output_dtype) if output_dtype else scales.dtype
    return y.reshape((*shape[:gather_axis], *indices.shape, *shape[gather_axis + 1 :])).astype(dtype, copy=False)
