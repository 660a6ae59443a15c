"""The attention that ONNX Runtime's transformer optimizer writes."""

import itertools
from typing import Any

import attrs

from clika_core._ir.assumptions import Undecided
from clika_core._ir.dims import Dim, Shape
from clika_core._ir.loops.builder import Builder
from clika_core._ir.loops.products import product
from clika_core._ir.loops.tensor import Tensor, where
from clika_core._plugins.operators import Operator
from clika_core.ops import _heads as heads
from clika_core.ops._context import Context, Fact, Inferred, check, only_absent, only_floats, only_integers
from clika_core.ops._linear_algebra import product_shape
from clika_core.ops._microsoft import DOMAIN
from clika_core.ops._microsoft.fused import with_bias
from clika_core.ops._microsoft.integer_products import (
    infer_matmul_integer_to_float,
    lower_matmul_integer_to_float,
    unless_byte_weights,
)
from clika_core.ops._zero_points import weights_of

MASKED_SCORE = -10000.0


def _mask_form(c: Context, mask: Fact, scores: Shape) -> str:
    batch, _, queries, keys = scores
    if mask.rank in (2, 3):
        c.broadcast_to(mask, (batch, keys) if mask.rank == 2 else (batch, queries, keys))
        return "flags"
    if mask.rank == 1 and c.try_equal(mask.shape[0], batch):
        return "ends"
    if mask.rank == 1 and c.try_equal(mask.shape[0], 2 * batch):
        return "ends and starts"
    raise Undecided


def _scoring(
    c: Context,
    scores: Shape,
    mask: Fact | None,
    bias: Fact | None,
    *,
    scale: float = 0.0,
    unidirectional: int = 0,
    mask_filter_value: float = MASKED_SCORE,
    **others: Any,
) -> dict[str, Any]:
    """The keywords that the three attention operators share. Any other attribute must be off."""
    if any(others.values()):
        raise Undecided
    only_integers(mask)
    c.broadcast_to(bias, scores)
    form = None if mask is None or c.sound else _mask_form(c, mask, scores)
    return {"scale": scale or None, "causal": bool(unidirectional), "mask_form": form, "masked": mask_filter_value}


def _infer_self_attention(
    c: Context,
    projected: Fact,
    mask: Fact | None,
    past: Fact | None,
    score_bias: Fact | None,
    *,
    num_heads: int,
    qkv_hidden_sizes: tuple[int, ...] = (),
    **attributes: Any,
) -> Inferred:
    """Queries, keys and values lie side by side, and the state stacks the keys on the values."""
    only_floats(projected, past, score_bias)
    columns = c.fix(projected.shape[-1])
    widths = qkv_hidden_sizes or (columns // 3,) * 3
    if projected.rank != 3 or len(widths) != 3 or min(widths) < 1 or sum(widths) != columns:
        raise Undecided
    q, k, v = (heads.split_shape(c, (*projected.shape[:2], width), num_heads) for width in widths)
    keys = k[2]
    if past is not None:
        if past.rank != 5 or k != v:
            raise Undecided
        c.require_shape(past, (2, *heads.with_tokens(k, past.shape[3])))
        keys = past.shape[3] + keys
    y, scores = heads.attended_shapes(c, q, k, v, keys)
    shapes = [heads.merged_shape(y), (2, *heads.with_tokens(k, keys))][: 1 + (k == v)]
    resolved = {"count": num_heads, "widths": widths, **_scoring(c, scores, mask, score_bias, **attributes)}
    return Inferred([(projected.dtype, shape) for shape in shapes], resolved)


def infer_attention(
    c: Context,
    x: Fact,
    weights: Fact,
    bias: Fact | None = None,
    mask: Fact | None = None,
    past: Fact | None = None,
    score_bias: Fact | None = None,
    past_length: Fact | None = None,
    **attributes: Any,
) -> Inferred:
    only_absent(past_length)
    only_floats(x, weights, bias)
    check(weights.rank == 2, f"the weights must have rank 2, found rank {weights.rank}")
    c.require_shape(bias, weights.shape[1:])
    projected = attrs.evolve(x, shape=product_shape(c, x.shape, weights.shape))
    return _infer_self_attention(c, projected, mask, past, score_bias, **attributes)


def _unmasked(b: Builder, mask: Tensor, form: str | None, batch: Dim, keys: Dim) -> Tensor:
    if form == "flags":
        return (mask > 0).reshape((mask.shape[0], *[1] * (4 - mask.rank), *mask.shape[1:]))
    bounds, key = b.store(b.checked(mask, keys + 1, from_end=False)), b.positions([keys], 0)
    before_end = key < bounds.cut(0, 0, batch).along(0, 4)
    return before_end if form == "ends" else before_end & (key >= bounds.cut(0, batch, batch).along(0, 4))


def _attend(
    b: Builder,
    qkv: tuple[Tensor, Tensor, Tensor],
    past_tokens: Dim,
    mask: Tensor | None,
    bias: Tensor | None,
    *,
    scale: float | None,
    causal: bool,
    mask_form: str | None,
    masked: float,
) -> Tensor:
    q, k, v = qkv
    queries, keys = q.shape[2], k.shape[2]
    if mask is not None:
        penalty = where(_unmasked(b, mask, mask_form, q.shape[0], keys), 0, b.number(masked, q.dtype))
        bias = penalty if bias is None else bias + penalty
    # A single query sees every key, also when those came whole from a cache outside.
    first_query = where(b.number(queries) > 1, b.number(past_tokens), keys)
    visible = heads.window(first_query, queries, keys, -1, 0 if causal else -1)
    return heads.merged(heads.attend(q, k, v, scale=scale, bias=bias, visible=visible, sees_a_key=True).y)


def _lower_self_attention(
    b: Builder,
    projected: Tensor,
    mask: Tensor | None,
    past: Tensor | None,
    score_bias: Tensor | None,
    *,
    count: int,
    widths: tuple[int, ...],
    **scoring: Any,
) -> tuple[Tensor, ...]:
    projected, starts = b.store(projected), itertools.accumulate(widths, initial=0)
    q, k, v = (heads.split(projected.cut(2, *span), count) for span in zip(starts, widths, strict=False))
    if widths[1] != widths[2]:
        return (_attend(b, (q, k, v), 0, mask, score_bias, **scoring),)
    stacked = projected.cut(2, widths[0], 2 * widths[1]).reshape((*projected.shape[:2], 2, count, k.shape[3]))
    present = heads.after_past(past, stacked.transpose((2, 0, 3, 1, 4)), output=1)
    k, v = (present.cut(0, part, 1).reshape(present.shape[1:]) for part in (0, 1))
    return _attend(b, (q, k, v), 0 if past is None else past.shape[3], mask, score_bias, **scoring), present


def lower_attention(
    b: Builder,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    score_bias: Tensor | None = None,
    past_length: None = None,
    **resolved: Any,
) -> tuple[Tensor, ...]:
    return _lower_self_attention(
        b, with_bias(product(x, weights_of(weights)), bias), mask, past, score_bias, **resolved
    )


def infer_quantized_attention(
    c: Context,
    x: Fact,
    weights: Fact,
    bias: Fact,
    x_scale: Fact,
    weight_scale: Fact,
    mask: Fact | None = None,
    x_zero: Fact | None = None,
    weight_zero: Fact | None = None,
    past: Fact | None = None,
    **attributes: Any,
) -> Inferred:
    ((dtype, shape),) = infer_matmul_integer_to_float(
        c, x, weights, x_scale, weight_scale, x_zero, weight_zero, bias
    ).outputs
    return _infer_self_attention(c, Fact(dtype, shape, x.value), mask, past, None, **attributes)


def lower_quantized_attention(
    b: Builder,
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    mask: Tensor | None = None,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    past: Tensor | None = None,
    **resolved: Any,
) -> tuple[Tensor, ...]:
    projected = lower_matmul_integer_to_float(b, x, weights, x_scale, weight_scale, x_zero, weight_zero, bias)
    return _lower_self_attention(b, projected, mask, past, None, **resolved)


def infer_multi_head_attention(
    c: Context,
    query: Fact,
    key: Fact | None = None,
    value: Fact | None = None,
    bias: Fact | None = None,
    mask: Fact | None = None,
    score_bias: Fact | None = None,
    past_key: Fact | None = None,
    past_value: Fact | None = None,
    *shared_buffer: Fact | None,
    num_heads: int,
    **attributes: Any,
) -> Inferred:
    only_absent(*shared_buffer)
    only_floats(query, key, value, bias, score_bias, past_key, past_value)
    if key is None or value is None or query.rank != 3:
        raise Undecided
    q, k, v = (heads.split_shape(c, x.shape, num_heads) for x in (query, key, value))
    c.require_shape(bias, [num_heads * (q[3] + k[3] + v[3])])
    keys = heads.past_tokens(c, k, v, past_key, past_value) + k[2]
    y, scores = heads.attended_shapes(c, q, k, v, keys)
    shapes = heads.merged_shape(y), heads.with_tokens(k, keys), heads.with_tokens(v, keys)
    resolved = {"count": num_heads, **_scoring(c, scores, mask, score_bias, **attributes)}
    return Inferred([(query.dtype, shape) for shape in shapes], resolved)


def lower_multi_head_attention(
    b: Builder,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    score_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    *_: None,
    count: int,
    **scoring: Any,
) -> tuple[Tensor, ...]:
    parts: list[Tensor] = []
    for x in (query, key, value):
        # Keys and values that come split into heads are from a cache, and have their bias already.
        if bias is not None and x.rank == 3:
            x = x + bias.cut(0, sum(count * part.shape[3] for part in parts), x.shape[2])
        parts.append(heads.split(x, count))
    k, v = heads.after_past(past_key, parts[1], output=1), heads.after_past(past_value, parts[2], output=2)
    past_tokens = 0 if past_key is None else past_key.shape[2]
    return _attend(b, (parts[0], k, v), past_tokens, mask, score_bias, **scoring), k, v


OPERATORS = [
    Operator("Attention", domain=DOMAIN, shape=infer_attention, lower=lower_attention, fuses_as="kernel"),
    Operator(
        "QAttention",
        domain=DOMAIN,
        shape=infer_quantized_attention,
        lower=lower_quantized_attention,
        declines=unless_byte_weights(1),
        fuses_as="kernel",
    ),
    Operator(
        "MultiHeadAttention",
        domain=DOMAIN,
        shape=infer_multi_head_attention,
        lower=lower_multi_head_attention,
        fuses_as="kernel",
    ),
]
