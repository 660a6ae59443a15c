"""Layers of language models that carry a state of fixed size in place of a growing cache."""

import numpy as np

from clika_core.backend import Array, invalid, raise_if_stopped
from clika_cpu.kernels.activations import sigmoid
from clika_cpu.kernels.arguments import require_choice, require_shape
from clika_cpu.kernels.heads import merge_heads, split_heads
from clika_cpu.kernels.numerics import widened
from clika_cpu.kernels.registry import kernel

UPDATE_RULES = ("linear", "gated", "delta", "gated_delta")


@kernel("LinearAttention")
def linear_attention(
    query: Array,
    key: Array,
    value: Array,
    past_state: Array | None = None,
    decay: Array | None = None,
    beta: Array | None = None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    v_num_heads: int = 0,
    update_rule: str = "gated_delta",
    scale: float = 0.0,
    chunk_size: int = 64,  # a hint that changes no result
    num_outputs: int = 2,
) -> tuple[Array, ...]:
    require_choice("update_rule", update_rule, UPDATE_RULES)
    if ("gated" in update_rule, "delta" in update_rule) != (decay is not None, beta is not None):
        raise invalid(f"the gated rules take decay and the delta rules beta, and no others do; this is {update_rule!r}")
    q, k, v = _by_state_head(query, key, value, q_num_heads, kv_num_heads, v_num_heads)
    batch, state_heads, tokens, key_size = k.shape
    state = np.zeros((batch, state_heads, key_size, v.shape[3]), np.float32)
    if past_state is not None:
        require_shape("past_state", past_state, state.shape)
        state[...] = past_state
    retention = None if decay is None else np.exp(_gate(decay, k.shape, (state_heads, state_heads * key_size), "decay"))
    rate = None if beta is None else _gate(beta, k.shape, (state_heads, 1), "beta")

    state_type = query.dtype if past_state is None else past_state.dtype
    trajectory = np.empty((batch, tokens if num_outputs > 2 else 0, *state.shape[1:]), state_type)
    y = np.empty((*q.shape[:4], v.shape[3]), np.float32)
    for t in range(tokens):
        raise_if_stopped()
        if retention is not None:
            state *= retention[:, :, t, :, None]
        written = v[:, :, t, None]
        if rate is not None:
            written = rate[:, :, t, None] * (written - k[:, :, t, None] @ state)
        state += k[:, :, t, :, None] * written
        y[:, :, :, t] = q[:, :, :, t] @ state
        if num_outputs > 2:
            trajectory[:, t] = state
    y = y.reshape(batch, state_heads * q.shape[2], tokens, v.shape[3]) * (scale or key_size**-0.5)
    return merge_heads(y).astype(query.dtype), state.astype(state_type), trajectory


def _by_state_head(
    query: Array, key: Array, value: Array, q_heads: int, k_heads: int, v_heads: int
) -> tuple[Array, Array, Array]:
    """Queries [batch, state heads, readers of each, tokens, size]; keys and values without the readers' axis."""
    inputs = (query, q_heads), (key, k_heads), (value, v_heads or k_heads)
    q, k, v = (split_heads(x.astype(np.float32, copy=False), count) for x, count in inputs)
    if (q_heads != k_heads or v_heads % k_heads) if v_heads else q_heads % k_heads:
        raise invalid(f"{q_heads} query, {k_heads} key and {v.shape[1]} value heads cannot be grouped")
    if not q.shape[3]:
        raise invalid("heads must not be empty")
    require_shape("key, split into heads,", k, [len(q), k_heads, *q.shape[2:]])
    require_shape("value, split into heads,", v, [len(q), v.shape[1], q.shape[2], v.shape[3]])
    q, k = (np.repeat(x, v.shape[1] // k_heads, axis=1) for x in (q, k))
    return q.reshape(len(q), v.shape[1], q_heads // k_heads, *q.shape[2:]), k, v


def _gate(gate: Array, key_shape: tuple[int, ...], widths: tuple[int, int], name: str) -> Array:
    """[batch, tokens, width] as [batch, heads or 1, tokens, size or 1]."""
    batch, state_heads, tokens, _ = key_shape
    if gate.shape not in [(batch, tokens, width) for width in widths]:
        raise invalid(f"{name} must be [{batch}, {tokens}, {widths[0]} or {widths[1]}], found {list(gate.shape)}")
    return split_heads(gate.astype(np.float32, copy=False), min(state_heads, gate.shape[2]))


@kernel("CausalConvWithState")
def causal_conv_with_state(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    past_state: Array | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
) -> tuple[Array, Array]:
    require_choice("activation", activation, ("none", "silu", "swish"))
    if x.ndim != 3 or weight.shape[:-1] != (x.shape[1], 1) or min(weight.shape[2], dilation) < 1:
        raise invalid(f"cannot convolve {list(x.shape)} with {list(weight.shape)} by channel at dilation {dilation}")
    batch, channels, length = x.shape
    state_shape = batch, channels, (weight.shape[2] - 1) * dilation
    if past_state is None:
        past_state = np.zeros(state_shape, x.dtype)
    require_shape("past_state", past_state, state_shape)
    history = np.concatenate([past_state, x], axis=2)

    samples, taps = widened(history), widened(weight)
    y = np.zeros(x.shape, samples.dtype)
    for tap in range(weight.shape[2]):
        y += taps[:, :, tap] * samples[:, :, tap * dilation : tap * dilation + length]
    if bias is not None:
        require_shape("bias", bias, [channels])
        y += widened(bias)[:, None]
    return (y if activation == "none" else y * sigmoid(y)).astype(x.dtype, copy=False), history[:, :, length:]
