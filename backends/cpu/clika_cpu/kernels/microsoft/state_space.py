"""Linear attention and causal convolution as exporters of hybrid language models write them."""

import math

import numpy as np

from clika_core.backend import Array, invalid
from clika_cpu.kernels.activations import sigmoid, softplus
from clika_cpu.kernels.arguments import require_choice, require_rank, require_shape
from clika_cpu.kernels.heads import split_heads
from clika_cpu.kernels.microsoft import microsoft_kernel
from clika_cpu.kernels.microsoft.ragged import captured_counts, spans
from clika_cpu.kernels.numerics import widened
from clika_cpu.kernels.refusals import lacking
from clika_cpu.kernels.state_space import causal_conv_with_state, linear_attention

_CONV_FOR_GPUS = "state_window", "state_length", "state_update_capacity", "input_channels", "input_channel_offset"


@microsoft_kernel("LinearAttention", declines=lacking("state_window"))
def grouped_linear_attention(
    query: Array,
    key: Array,
    value: Array,
    past_state: Array | None = None,
    decay: Array | None = None,
    beta: Array | None = None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    update_rule: str = "gated_delta",
    scale: float = 0.0,
    chunk_size: int = 64,  # a hint that changes no result
    state_window: int = 0,
) -> tuple[Array, ...]:
    """Unlike in ONNX's operator, queries and keys may each have fewer heads than the state."""
    q = split_heads(query, q_num_heads)
    k = split_heads(key, key.shape[-1] // max(1, q.shape[3]))
    q, k = (x.repeat(max(1, kv_num_heads // x.shape[1]), axis=1) for x in (q, k))
    gates = (decay if "gated" in update_rule else None), (beta if "delta" in update_rule else None)
    heads = {"q_num_heads": q.shape[1], "kv_num_heads": kv_num_heads}
    return linear_attention(q, k, value, past_state, *gates, **heads, update_rule=update_rule, scale=scale)[:2]


@microsoft_kernel("LinearAttentionGate")
def linear_attention_gate(a: Array, dt_bias: Array, decay_scale: Array, b: Array | None = None) -> tuple[Array, ...]:
    require_shape("dt_bias", dt_bias, a.shape[-1:])
    require_shape("decay_scale", decay_scale, a.shape[-1:])
    decay = (decay_scale * softplus(widened(a) + dt_bias)).astype(a.dtype, copy=False)
    return (decay,) if b is None else (decay, sigmoid(b))


@microsoft_kernel("GatedDeltaNet")
def gated_delta_net(
    query: Array,
    key: Array | None = None,
    value: Array | None = None,
    offsets: Array | None = None,
    decay: Array | None = None,
    beta: Array | None = None,
    initial_state: Array | None = None,
    a_log: Array | None = None,
    dt_bias: Array | None = None,
    capture_count: Array | None = None,
    is_capturing: Array | None = None,
    *,
    update_rule: str = "gated_delta",
    gate_activation: str = "none",
    gate_lower_bound: float = -5.0,
    beta_activation: str = "none",
    qk_l2_norm: int = 0,
    scale: float = 0.0,
    state_update_capacity: int = 0,
    chunk_size: int = 64,  # a hint that changes no result
) -> tuple[Array, ...]:
    """Tensors are [tokens or batch and tokens, heads, size], and states [batch, heads, value size, key size]."""
    require_choice("beta_activation", beta_activation, ("none", "sigmoid"))
    q, k, v = _unpacked_qkv(query, initial_state) if key is None or value is None else (query, key, value)
    output_shape, (heads, value_size), key_size = v.shape, v.shape[-2:], q.shape[-1]
    q, k, v = (widened(x).reshape(math.prod(x.shape[:-2]), *x.shape[-2:]) for x in (q, k, v))
    if qk_l2_norm:
        q, k = (x / np.sqrt(np.vecdot(x, x)[..., None] + 1e-12) for x in (q, k))
    if offsets is None:
        batch = len(initial_state) if initial_state is not None else math.prod(output_shape[:-3])
        offsets = np.arange(batch + 1) * (len(q) // max(1, batch))
    sequences = spans(offsets, len(q))
    states = np.zeros((len(sequences), heads, value_size, key_size), np.float32)
    if initial_state is not None:
        require_shape("initial_state", initial_state, states.shape)
        states[...] = initial_state

    # The linear and the gated rules write each value whole, and the linear and the delta rules forget nothing.
    log_decay = np.zeros((len(q), heads, 1), np.float32)
    if decay is not None and "gated" in update_rule:
        raw = widened(decay).reshape(len(q), heads, -1)
        log_decay = _log_decay(raw, a_log, dt_bias, gate_activation, gate_lower_bound)
    rate = None
    if beta is not None and "delta" in update_rule:
        rate = widened(beta).reshape(len(q), heads)
        rate = sigmoid(rate) if beta_activation == "sigmoid" else rate

    def advanced(state: Array, span: slice) -> tuple[Array, ...]:
        """The outputs of some tokens, and the state after them."""
        count = span.stop - span.start

        def part(x: Array) -> Array:
            return x[span].reshape(1, count, math.prod(x.shape[1:]))

        y, state = grouped_linear_attention(
            *(part(q), part(k), part(v), state.mT[None], part(log_decay), None if rate is None else part(rate)),
            q_num_heads=q.shape[1],
            kv_num_heads=heads,
            update_rule=update_rule,
            scale=scale,
        )
        return y.reshape(count, heads, value_size), state[0].mT

    wanted = None if is_capturing is not None and not is_capturing.any() else capture_count
    counts = captured_counts(wanted, state_update_capacity, sequences)
    factors = [np.zeros((len(states), state_update_capacity, *x.shape[1:]), np.float32) for x in (log_decay, k, v)]
    y = np.empty_like(v)
    for index, span in enumerate(sequences):
        for slot, token in enumerate(range(span.start, span.start + counts[index])):
            retention, written = np.exp(log_decay[token]), v[token]
            if rate is not None:
                probe = retention * k[token].repeat(heads // k.shape[1], axis=0)
                written = rate[token, :, None] * (written - np.vecdot(states[index], probe[:, None]))
            for factor, part in zip(factors, (retention, k[token], written), strict=True):
                factor[index, slot] = part
            y[token : token + 1], states[index] = advanced(states[index], slice(token, token + 1))
        rest = slice(span.start + counts[index], span.stop)
        y[rest], states[index] = advanced(states[index], rest)
    updates = np.concatenate([factor.reshape(len(states), math.prod(factor.shape[1:])) for factor in factors], axis=1)
    return y.reshape(output_shape).astype(query.dtype, copy=False), states, updates


def _unpacked_qkv(packed: Array, state: Array | None) -> list[Array]:
    if state is None or state.ndim != 4:
        raise invalid("packed queries, keys and values need an initial_state, which tells their sizes")
    _, heads, value_size, key_size = state.shape
    width = (packed.shape[-1] - heads * value_size) // 2
    parts = zip(np.split(packed, [width, 2 * width], axis=-1), (key_size, key_size, value_size), strict=True)
    return [x.reshape(*x.shape[:-1], x.shape[-1] // size, size) for x, size in parts]


def _log_decay(raw: Array, a_log: Array | None, dt_bias: Array | None, activation: str, lower_bound: float) -> Array:
    require_choice("gate_activation", activation, ("none", "softplus", "qwen", "sigmoid", "kda"))
    if activation == "none":
        return raw
    if a_log is None or dt_bias is None:
        raise invalid(f"the gate_activation {activation} needs the inputs a_log and dt_bias")
    speed, shifted = np.exp(a_log)[:, None], raw + dt_bias.reshape(len(a_log), -1)
    return lower_bound * sigmoid(speed * shifted) if activation in ("sigmoid", "kda") else -speed * softplus(shifted)


@microsoft_kernel("CausalConvWithState", declines=lacking(*_CONV_FOR_GPUS))
def causal_conv_in_any_layout(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    past_state: Array | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
    ndim: int = 1,
    channels_last: int = 0,
    state_channels_last: int = -1,
    state_window: int = 0,
    state_length: int = 0,
    state_update_capacity: int = 0,
    input_channels: int = 0,
    input_channel_offset: int = 0,
) -> tuple[Array, Array]:
    require_choice("ndim", ndim, [1])
    require_choice("state_channels_last", state_channels_last, (-1, channels_last))
    if not channels_last:
        return causal_conv_with_state(x, weight, bias, past_state, activation=activation, dilation=dilation)
    require_rank("the input", x, 3)
    samples = x.reshape(*x.shape[:2], len(weight)).mT
    past = None if past_state is None else past_state.reshape(*past_state.shape[:2], len(weight)).mT
    y, state = causal_conv_with_state(samples, weight, bias, past, activation=activation, dilation=dilation)
    return y.mT.reshape(x.shape), state.mT.reshape(len(x), state.shape[2], *x.shape[2:])


@microsoft_kernel("VarlenCausalConvWithState", declines=lacking(inputs={6: "kernel_delta", 7: "previous_mask"}))
def packed_causal_conv(
    x: Array,
    weight: Array,
    offsets: Array,
    bias: Array | None,
    initial_state: Array,
    capture_count: Array | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
    state_update_capacity: int = 0,
    delta_offset: int = 0,  # these two belong to kernel_delta
    group_size: int = 1,
) -> tuple[Array, ...]:
    sequences = spans(offsets, len(x))
    require_shape("initial_state", initial_state, [len(sequences), *initial_state.shape[1:]])
    counts = captured_counts(capture_count, state_update_capacity, sequences)
    y, states = np.empty_like(x), np.empty_like(initial_state)
    updates = np.zeros((len(sequences), state_update_capacity, x.shape[1]), x.dtype)
    for index, span in enumerate(sequences):
        inputs = x[span].T[None], weight, bias, initial_state[index, None]
        outputs, state = causal_conv_with_state(*inputs, activation=activation, dilation=dilation)
        y[span], states[index], updates[index, : counts[index]] = outputs[0].T, state[0], x[span][: counts[index]]
    return y, states, updates
