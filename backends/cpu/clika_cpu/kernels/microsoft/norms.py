"""Layer norms, fused with the residual or the embeddings before them."""

from typing import Any

import numpy as np

from clika_core.backend import Array, element_type, invalid
from clika_cpu.kernels.arguments import checked_axis, require_broadcast, require_shape, single
from clika_cpu.kernels.microsoft import microsoft_kernel
from clika_cpu.kernels.microsoft.fused import with_bias
from clika_cpu.kernels.normalization import layer_norm, rms_norm
from clika_cpu.kernels.numerics import widened
from clika_cpu.kernels.quantization import dequantize_linear
from clika_cpu.kernels.reductions import average
from clika_cpu.kernels.refusals import require_within
from clika_cpu.kernels.registry import kernel


@kernel("SimplifiedLayerNormalization")  # ONNX Runtime puts it in ONNX's own domain
def simplified_layer_norm(
    x: Array, scale: Array, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1, num_outputs: int = 1
) -> tuple[Array, ...]:
    y = rms_norm(x, scale, axis=axis, epsilon=epsilon, stash_type=stash_type)
    if num_outputs == 1:
        return (y,)
    mean_square = average(np.square(widened(x)), tuple(range(checked_axis(axis, x.ndim), x.ndim)))
    return y, (1 / np.sqrt(mean_square + epsilon)).astype(element_type(stash_type))


def _residual_sum(x: Array, skip: Array, bias: Array | None) -> Array:
    require_broadcast("skip", skip, x.shape)
    return with_bias(widened(x) + widened(skip), bias)


@microsoft_kernel("SkipLayerNormalization")
def skip_layer_norm(
    x: Array, skip: Array, gamma: Array, beta: Array | None = None, bias: Array | None = None, *, epsilon: float = 1e-12
) -> tuple[Array, ...]:
    summed = _residual_sum(x, skip, bias)
    y, mean, inverse = layer_norm(summed, gamma, beta, epsilon=epsilon)
    return y.astype(x.dtype, copy=False), mean, inverse, summed.astype(x.dtype, copy=False)


@microsoft_kernel("SkipSimplifiedLayerNormalization")
def skip_simplified_layer_norm(
    x: Array, skip: Array, gamma: Array, bias: Array | None = None, *, epsilon: float = 1e-12
) -> tuple[Array, ...]:
    summed = _residual_sum(x, skip, bias)
    y, inverse = simplified_layer_norm(summed, gamma, epsilon=epsilon, num_outputs=2)
    return y.astype(x.dtype, copy=False), np.zeros_like(inverse), inverse, summed.astype(x.dtype, copy=False)


@microsoft_kernel("EmbedLayerNormalization", half_weights=(2, 3, 4))
def embed_layer_norm(
    input_ids: Array,
    segment_ids: Array | None,
    words: Array,
    positions: Array,
    segments: Array | None,
    gamma: Array,
    beta: Array,
    mask: Array | None = None,
    position_ids: Array | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,  # tells whether the second output is used
) -> tuple[Array, ...]:
    summed = _rows("input_ids", input_ids, words)
    summed += _rows("position_ids", _in_order(input_ids) if position_ids is None else position_ids, positions)
    if segment_ids is not None:
        if segments is None:
            raise invalid("segment_ids need segment embeddings")
        summed += _rows("segment_ids", segment_ids, segments)
    elif segments is not None:
        summed += _rows("segment_ids", np.zeros(1, np.intp), segments)
    y = layer_norm(summed, gamma, beta, epsilon=epsilon)[0]
    return y.astype(gamma.dtype, copy=False), _lengths(mask, input_ids), summed.astype(gamma.dtype, copy=False)


@microsoft_kernel("QEmbedLayerNormalization")
def quantized_embed_layer_norm(
    input_ids: Array, segment_ids: Array | None, *inputs: Any, epsilon: float = 1e-12
) -> tuple[Array, ...]:
    """`inputs` has the three tables, gamma and beta; the mask; then the scales and the zero points of those five."""
    if len(inputs) != 16:
        raise invalid(f"expected 18 inputs, found {2 + len(inputs)}")
    words, positions, segments, gamma, beta = zip(inputs[:5], inputs[6:11], inputs[11:], strict=True)

    def rows(name: str, ids: Array, table: Array, scale: Array, zero: Array) -> Array:
        return dequantize_linear(_rows(name, ids, table), single("a scale", scale), zero)

    summed = rows("input_ids", input_ids, *words) + rows("position_ids", _in_order(input_ids), *positions)
    if segment_ids is not None:
        summed += rows("segment_ids", segment_ids, *segments)
    y = layer_norm(summed, dequantize_linear(*gamma), dequantize_linear(*beta), epsilon=epsilon)[0]
    return y, _lengths(inputs[5], input_ids)


def _rows(name: str, ids: Array, table: Array) -> Array:
    require_within(name, ids, len(table) - 1)
    return widened(table[ids])


def _in_order(input_ids: Array) -> Array:
    if input_ids.ndim != 2:
        raise invalid(f"input_ids must have shape [batch, tokens], found {list(input_ids.shape)}")
    return np.arange(input_ids.shape[1])


def _lengths(mask: Array | None, input_ids: Array) -> Array:
    mask = np.zeros_like(input_ids) if mask is None else mask
    require_shape("mask", mask, input_ids.shape)
    return (mask == 1).sum(axis=1, dtype=np.int32)
