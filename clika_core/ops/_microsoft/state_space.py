"""The linear attention and causal convolution of hybrid language models."""

from typing import Any

from clika_core._ir.assumptions import Undecided
from clika_core._ir.loops.builder import Builder
from clika_core._ir.loops.tensor import Tensor
from clika_core._plugins.operators import Operator
from clika_core.ops import _heads as heads
from clika_core.ops._activations import lower_sigmoid, lower_softplus
from clika_core.ops._context import Context, Fact, Inferred, only_floats
from clika_core.ops._microsoft import DOMAIN
from clika_core.ops._upgrading import Rewrite, replaced


def upgrade_causal_conv(rewrite: Rewrite) -> None:
    """The usual form is ONNX's own operator. The others stay for the kernel."""
    attributes = rewrite.attributes
    rare = attributes.keys() - {"activation", "dilation", "ndim"}
    if attributes.get("ndim", 1) == 1 and not any(attributes[name] for name in rare):
        for name in ("ndim", *rare):
            attributes.pop(name, None)
        rewrite.become("CausalConvWithState", *rewrite.node.inputs)


def infer_linear_attention(
    c: Context,
    query: Fact,
    key: Fact,
    value: Fact,
    past_state: Fact | None = None,
    *gates: Fact | None,
    q_num_heads: int,
    kv_num_heads: int,
    state_window: int = 0,
    **_: Any,
) -> Inferred:
    """The kernel checks the other inputs. Each query head gives a result, or each head of the state if it has more."""
    if state_window or query.rank != 3 or value.rank != 3:
        raise Undecided
    batch, _count, tokens, key_size = heads.split_shape(c, query.shape, q_num_heads)
    value_size = heads.split_shape(c, value.shape, kv_num_heads)[3]
    y = batch, tokens, max(q_num_heads, kv_num_heads) * value_size
    state = batch, kv_num_heads, key_size, value_size
    return Inferred([(query.dtype, y), ((past_state or query).dtype, state)])


def infer_linear_attention_gate(
    c: Context, a: Fact, dt_bias: Fact, decay_scale: Fact, beta: Fact | None = None
) -> Inferred:
    only_floats(a, beta)
    only_floats(dt_bias, decay_scale)
    # The parameters are float32 in a half-precision model too.
    if a.rank == 0 or dt_bias.dtype not in (a.dtype, "float32"):
        raise Undecided
    c.require_shape(dt_bias, a.shape[-1:])
    c.require_shape(decay_scale, a.shape[-1:])
    return Inferred([(x.dtype, x.shape) for x in (a, beta) if x is not None])


def lower_linear_attention_gate(
    b: Builder, a: Tensor, dt_bias: Tensor, decay_scale: Tensor, beta: Tensor | None = None
) -> tuple[Tensor, ...]:
    decay = decay_scale.cast(a.dtype) * lower_softplus(b, a + dt_bias.cast(a.dtype))
    return (decay,) if beta is None else (decay, lower_sigmoid(b, beta))


OPERATORS = [
    *replaced({"CausalConvWithState": upgrade_causal_conv}, DOMAIN),
    Operator("LinearAttention", domain=DOMAIN, shape=infer_linear_attention),
    Operator(
        "LinearAttentionGate", domain=DOMAIN, shape=infer_linear_attention_gate, lower=lower_linear_attention_gate
    ),
]
