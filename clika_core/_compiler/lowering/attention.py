"""Recognises attention by what its kernels compute, whichever operators spelled it."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from clika_core._ir.loops.expressions import REDUCTIONS, Expr, NotAView, expr, load, rewrite, walk
from clika_core._ir.loops.kernels import Attention, Loop, LoopKernel, MatMul
from clika_core._ir.loops.tensor import is_half
from clika_core._ir.loops.views import Buffer

# A tile of queries and results must fit in fast memory.
MAX_DEPTH = 512


def attention_of(second: MatMul, private: Mapping[Buffer, LoopKernel], with_sinks: bool) -> Attention | None:
    """The attention that ends in `second`. `private` has the writers of the buffers that one kernel alone reads."""
    softmax = private.get(second.a.buffer)
    if not isinstance(softmax, Loop) or softmax.collapsed or softmax.reduced != (len(softmax.shape) - 1,):
        return None
    if sum(view.buffer is second.a.buffer for view in second.reads()) > 1 or softmax.shape[-1] != second.a.shape[2]:
        return None
    try:
        (store,) = softmax.reshaped(second.a.shape).stores
    except NotAView:
        return None
    probabilities, nan_to_zero = _without_nan_guard(_unrounded(store.value))
    scores, sink = _softmax_input(_unrounded(probabilities))
    if scores is None or store.target != second.a or (sink is not None and not with_sinks):
        return None
    parts = walk([scores])
    if any(part.op in REDUCTIONS or (part.op == "load" and part.args) for part in parts):
        return None
    for part in parts:
        first = private.get(part.payload.buffer) if part.op == "load" else None
        if isinstance(first, MatMul) and (score := _with_product(scores, first, second)):
            return Attention(
                shape=second.shape,
                stores=second.stores,
                nodes=tuple(dict.fromkeys((*first.nodes, *softmax.nodes, *second.nodes))),
                q=first.a,
                k=first.b.through(first.b.strides.transpose((0, 2, 1))),
                v=second.b,
                score=score,
                nan_to_zero=nan_to_zero,
                sink=sink,
            )
    return None


def _with_product(scores: Expr, first: MatMul, second: MatMul) -> Expr | None:
    """The scores in terms of `first`'s accumulator."""
    (store,) = first.stores
    operands = (first.a, first.b, second.b)
    if first.shape != second.a.shape or any(x.dtype != np.float32 or x.strides.stride(1) is None for x in operands):
        return None
    if not all(isinstance(depth, int) and 0 < depth <= MAX_DEPTH for depth in (first.a.shape[2], second.shape[2])):
        return None
    score = rewrite(scores, lambda part: store.value if part is load(store.target) else part)
    still_reads = any(part.op == "load" and part.payload.buffer is store.target.buffer for part in walk([score]))
    return None if still_reads or score.dtype != np.float32 else score


def _unrounded(value: Expr) -> Expr:
    """Exporters cast the probabilities back to half precision. The fused kernel never holds them, so cannot round."""
    while value.op == "cast" and value.dtype == np.float32 and is_half((narrow := value.args[0]).dtype):
        if narrow.op != "cast" or narrow.args[0].dtype != np.float32:
            break
        value = narrow.args[0]
    return value


def _without_nan_guard(value: Expr) -> tuple[Expr, bool]:
    if value.op == "select":
        condition, fill, kept = value.args
        is_nan = expr("not", condition.dtype, expr("eq", condition.dtype, kept, kept))
        if condition is is_nan and fill.op == "const" and fill.payload == 0:
            return kept, True
    return value, False


def _softmax_input(value: Expr) -> tuple[Expr | None, Expr | None]:
    """`x`, if the value is exp(x - max(x)) / sum(exp(x - max(x))), and any sink that takes part in the max and sum."""
    if value.op != "div" or value.args[0].op != "exp" or value.args[0].args[0].op != "sub":
        return None, None
    powers, total = value.args
    x, peak = powers.args[0].args
    own_total, own_peak = expr("reduce_sum", x.dtype, powers), expr("reduce_max", x.dtype, x)
    if total is own_total and peak is own_peak:
        return x, None
    if peak.op == "max" and peak.args[0] is own_peak:
        sink = peak.args[1]
        leaves = (part.strides for part in walk([sink]) if part.strides is not None)
        is_one_per_row = not any(strides.varies(2) for strides in leaves) and sink.op in ("load", "const", "cast")
        if is_one_per_row and total is expr(
            "add", x.dtype, own_total, expr("exp", x.dtype, expr("sub", x.dtype, sink, peak))
        ):
            return x, sink
    return None, None
