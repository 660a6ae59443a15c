"""The gates of hybrid language models."""

from clika_core._ir.assumptions import Undecided
from clika_core._ir.loops.builder import Builder
from clika_core._ir.loops.tensor import Tensor
from clika_core._plugins.operators import Operator
from clika_core.ops._activations import lower_sigmoid, lower_swish
from clika_core.ops._context import Context, Fact, Inferred, only_floats, result
from clika_core.ops._microsoft import DOMAIN
from clika_core.ops._normalization import lower_rms_normalization


def infer_gated_add(c: Context, x: Fact, y: Fact, gate: Fact, gate_weight: Fact | None = None) -> Inferred:
    only_floats(x, y, gate)
    if x.rank == 0 or gate_weight is not None:
        raise Undecided
    c.require_shape(y, x.shape)
    c.require_shape(gate, (*x.shape[:-1], 1))
    return result(x.dtype, x.shape)


def lower_gated_add(b: Builder, x: Tensor, y: Tensor, gate: Tensor, gate_weight: None = None) -> Tensor:
    return x + y * gate


def infer_gated_rms_norm(
    c: Context, x: Fact, scale: Fact, gate: Fact, *, activation: str = "silu", epsilon: float = 1e-5
) -> Inferred:
    only_floats(x, scale, gate)
    if x.rank == 0 or scale.rank != 1 or activation not in ("silu", "swish", "sigmoid"):
        raise Undecided
    width, depth = c.fix(x.shape[-1]), c.fix(scale.shape[0])
    if 0 in (width, depth) or width % depth:
        raise Undecided
    c.require_shape(gate, x.shape)
    return result(x.dtype, x.shape, heads=(width // depth, depth), activation=activation, epsilon=epsilon)


def lower_gated_rms_norm(
    b: Builder, x: Tensor, scale: Tensor, gate: Tensor, *, heads: tuple[int, int], activation: str, epsilon: float
) -> Tensor:
    """`heads` is the count and the size of the groups along the last axis, each of which is normalized by itself."""
    by_head, gate = (b.store(operand).reshape((*x.shape[:-1], *heads)) for operand in (x, gate))
    normed = lower_rms_normalization(b, by_head, scale, axes=[x.rank], epsilon=epsilon)
    opening = lower_sigmoid(b, gate) if activation == "sigmoid" else lower_swish(b, gate)
    return b.store(normed * opening).reshape(x.shape)


OPERATORS = [
    Operator("GatedAdd", domain=DOMAIN, shape=infer_gated_add, lower=lower_gated_add),
    Operator("GatedRMSNorm", domain=DOMAIN, shape=infer_gated_rms_norm, lower=lower_gated_rms_norm, fuses_as="reduce"),
]
