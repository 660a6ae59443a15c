"""Layer norms, fused with the residual or the embeddings before them."""

import numpy as np

from clika_core.backend import Array, invalid
from clika_cpu.kernels.arguments import checked_axis, require_broadcast, require_shape
from clika_cpu.kernels.microsoft import microsoft_kernel
from clika_cpu.kernels.microsoft.fused import with_bias
from clika_cpu.kernels.normalization import layer_norm, rms_norm
from clika_cpu.kernels.numerics import element_type, widened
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


@microsoft_kernel("EmbedLayerNormalization")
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
    if input_ids.ndim != 2 or (segment_ids is None) != (segments is None):
        raise invalid("input_ids must be [batch, tokens], and segment ids and embeddings must come together")
    position_ids = np.arange(input_ids.shape[1]) if position_ids is None else position_ids
    summed = np.zeros((*input_ids.shape, words.shape[-1]), np.float32)
    lookups = {"input": (input_ids, words), "position": (position_ids, positions), "segment": (segment_ids, segments)}
    for name, (ids, table) in lookups.items():
        if ids is not None and table is not None:
            require_shape(f"the {name} embeddings", table, [len(table), words.shape[-1]])
            require_within(f"{name}_ids", ids, len(table) - 1)
            summed += table[ids]
    mask = np.zeros_like(input_ids) if mask is None else mask
    require_shape("mask", mask, input_ids.shape)
    y = layer_norm(summed, gamma, beta, epsilon=epsilon)[0]
    return y.astype(words.dtype, copy=False), (mask == 1).sum(axis=1, dtype=np.int32), summed.astype(words.dtype)
