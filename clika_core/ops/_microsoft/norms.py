"""Normalizations, fused with a residual sum or with embeddings."""

from typing import Any

import attrs
import numpy as np

from clika_core._ir.assumptions import Undecided
from clika_core._ir.loops.builder import Builder
from clika_core._ir.loops.tensor import Tensor, equal, sqrt
from clika_core._plugins.operators import Operator
from clika_core.ops._context import Context, Fact, Inferred, only_floats, only_integers
from clika_core.ops._declining import unless_float
from clika_core.ops._indexing import rows_at
from clika_core.ops._microsoft import DOMAIN
from clika_core.ops._microsoft.fused import with_bias
from clika_core.ops._microsoft.qlinear import dequantized
from clika_core.ops._normalization import infer_rms_normalization, lower_layer_normalization, lower_rms_normalization
from clika_core.ops._quantization import lower_dequantize_linear
from clika_core.ops._reductions import mean

FLOAT32, INT32 = np.dtype(np.float32), np.dtype(np.int32)


def infer_skip_layer_normalization(
    c: Context, x: Fact, skip: Fact, *vectors: Fact | None, epsilon: float = 1e-12
) -> Inferred:
    only_floats(x, skip, *vectors)
    if x.rank == 0 or x.dtype == np.float64 or not vectors or vectors[0] is None:
        raise Undecided
    c.broadcast_to(skip, x.shape)
    for vector in vectors:
        c.require_shape(vector, x.shape[-1:])
    statistic = (FLOAT32, (*x.shape[:-1], 1))
    return Inferred([(x.dtype, x.shape), statistic, statistic, (x.dtype, x.shape)], {"epsilon": epsilon})


def lower_skip_layer_normalization(
    b: Builder,
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float,
) -> tuple[Tensor, ...]:
    summed = b.store(with_bias(x + skip, bias))
    return *lower_layer_normalization(b, summed, gamma, beta, axes=[x.rank - 1], epsilon=epsilon), summed


def lower_skip_rms_normalization(
    b: Builder, x: Tensor, skip: Tensor, gamma: Tensor, bias: Tensor | None = None, *, epsilon: float
) -> tuple[Tensor, ...]:
    summed = b.store(with_bias(x + skip, bias))
    inverse = 1 / sqrt(mean(summed * summed, [x.rank - 1]) + epsilon)
    return summed * inverse * gamma, b.number(0), inverse, summed


def infer_embed_layer_normalization(
    c: Context,
    ids: Fact,
    segment_ids: Fact | None,
    words: Fact,
    positions: Fact,
    segments: Fact | None,
    gamma: Fact,
    beta: Fact,
    mask: Fact | None = None,
    position_ids: Fact | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> Inferred:
    only_floats(words, positions, segments, gamma, beta)
    only_integers(ids, segment_ids, mask, position_ids)
    tables = [table for table in (words, positions, segments) if table is not None]
    if ids.rank != 2 or any(table.rank != 2 for table in tables) or (segment_ids is not None and segments is None):
        raise Undecided
    if not c.sound and not all(c.try_at_most(1, table.shape[0]) for table in tables):
        raise Undecided
    for table in tables:
        c.require_shape(table, (table.shape[0], words.shape[1]))
    for vector in (gamma, beta):
        c.require_shape(vector, words.shape[1:])
    for others in (segment_ids, position_ids):
        c.broadcast_to(others, ids.shape)
    c.require_shape(mask, ids.shape)
    if position_ids is None:
        c.require_at_most(ids.shape[1], positions.shape[0], "there are more tokens than position embeddings")
    embedded = (words.dtype, (*ids.shape, words.shape[1]))
    return Inferred([embedded, (INT32, ids.shape[:1]), embedded], {"epsilon": epsilon})


def lower_embed_layer_normalization(
    b: Builder,
    ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    positions: Tensor,
    segments: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    epsilon: float,
) -> tuple[Tensor, ...]:
    summed = rows_at(words, ids)
    summed += positions.cut(0, 0, ids.shape[1]) if position_ids is None else rows_at(positions, position_ids)
    if segments is not None:
        summed += segments.cut(0, 0, 1) if segment_ids is None else rows_at(segments, segment_ids)
    summed = b.store(summed)
    lengths = b.number(0) if mask is None else equal(mask, 1).cast(np.int32).reduce("sum", [1]).reshape(ids.shape[:1])
    return lower_layer_normalization(b, summed, gamma, beta, axes=[2], epsilon=epsilon)[0], lengths, summed


def infer_quantized_embed_layer_normalization(
    c: Context, ids: Fact, segment_ids: Fact | None, *inputs: Any, epsilon: float = 1e-12
) -> Inferred:
    """`inputs` has the three tables, gamma and beta; the mask; then the scales and the zero points of those five."""
    if len(inputs) != 16:
        raise Undecided
    reals: list[Any] = [
        x and dequantized(c, x, scale, zero)
        for x, scale, zero in zip(inputs[:5], inputs[6:11], inputs[11:], strict=True)
    ]
    inferred = infer_embed_layer_normalization(c, ids, segment_ids, *reals, *inputs[5:6], epsilon=epsilon)
    return attrs.evolve(inferred, outputs=inferred.outputs[:2])


def lower_quantized_embed_layer_normalization(
    b: Builder, ids: Tensor, segment_ids: Tensor | None, *inputs: Any, epsilon: float
) -> tuple[Tensor, ...]:
    reals: list[Any] = [
        x and lower_dequantize_linear(b, x, scale, zero, axis=None, block=0)
        for x, scale, zero in zip(inputs[:5], inputs[6:11], inputs[11:], strict=True)
    ]
    return lower_embed_layer_normalization(b, ids, segment_ids, *reals, *inputs[5:6], epsilon=epsilon)


OPERATORS = [
    Operator(
        "SimplifiedLayerNormalization",
        shape=infer_rms_normalization,
        lower=lower_rms_normalization,
        declines=unless_float,
        fuses_as="reduce",
    ),
    Operator(
        "SkipLayerNormalization",
        domain=DOMAIN,
        shape=infer_skip_layer_normalization,
        lower=lower_skip_layer_normalization,
        fuses_as="kernel",
    ),
    Operator(
        "SkipSimplifiedLayerNormalization",
        domain=DOMAIN,
        shape=infer_skip_layer_normalization,
        lower=lower_skip_rms_normalization,
        fuses_as="kernel",
    ),
    Operator(
        "EmbedLayerNormalization",
        domain=DOMAIN,
        shape=infer_embed_layer_normalization,
        lower=lower_embed_layer_normalization,
        fuses_as="kernel",
    ),
    Operator(
        "QEmbedLayerNormalization",
        domain=DOMAIN,
        shape=infer_quantized_embed_layer_normalization,
        lower=lower_quantized_embed_layer_normalization,
        fuses_as="kernel",
    ),
]
