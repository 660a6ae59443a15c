"""Gates, and the mixing of parallel residual streams, in recent language models."""

import numpy as np

from clika_core.backend import Array, invalid
from clika_cpu.kernels.activations import sigmoid, swish
from clika_cpu.kernels.arguments import require_choice, require_rank, require_shape, single
from clika_cpu.kernels.microsoft import microsoft_kernel
from clika_cpu.kernels.normalization import rms_norm
from clika_cpu.kernels.numerics import rounds_once, widened


@microsoft_kernel("ScaledSiLU")
@rounds_once
def scaled_silu(x: Array, scale: Array | None = None, *, alpha: float = 1.0) -> Array:
    return swish(np.asarray(x * (alpha if scale is None else single("scale", scale))))


@microsoft_kernel("GatedAdd")
@rounds_once
def gated_add(x: Array, y: Array, gate: Array, gate_weight: Array | None = None) -> Array:
    gate = gate if gate_weight is None else sigmoid(gate @ gate_weight)
    require_shape("Y", y, x.shape)
    require_shape("gate", gate, [*x.shape[:-1], 1])
    return x + y * gate


@microsoft_kernel("GatedRMSNorm")
@rounds_once
def gated_rms_norm(x: Array, scale: Array, gate: Array, *, activation: str = "silu", epsilon: float = 1e-5) -> Array:
    require_choice("activation", activation, ("silu", "swish", "sigmoid"))
    require_shape("gate", gate, x.shape)
    normed = rms_norm(_branches(x, x.shape[-1] // max(1, scale.size)), scale, epsilon=epsilon)
    return normed.reshape(x.shape) * (sigmoid(gate) if activation == "sigmoid" else swish(gate))


@microsoft_kernel("BranchwiseRMSNorm")
@rounds_once
def branchwise_rms_norm(x: Array, scale: Array | None = None, *, num_branches: int = 0, epsilon: float = 1e-5) -> Array:
    branches = _branches(x, num_branches)
    scale = np.ones(1, x.dtype) if scale is None else scale.reshape(-1, branches.shape[-1])
    return rms_norm(branches, scale, epsilon=epsilon).reshape(x.shape)


@microsoft_kernel("HyperConnectionPreMix")
@rounds_once
def pre_mix(streams: Array, gates: Array, *, num_branches: int = 0, reduction_scale: float = 1.0) -> Array:
    branches = _branches(streams, num_branches)
    return (branches * _per_branch(gates, branches)).sum(axis=-2) * reduction_scale


@microsoft_kernel("HyperConnectionPostMix")
@rounds_once
def post_mix(
    streams: Array, block_output: Array, gates: Array, stream_mix: Array | None = None, *, num_branches: int = 0
) -> Array:
    branches = _branches(streams, num_branches)
    require_shape("block_output", block_output, [*branches.shape[:-2], branches.shape[-1]])
    mixed = branches if stream_mix is None else stream_mix.mT @ branches
    return (mixed + _per_branch(gates, branches) * block_output[..., None, :]).reshape(streams.shape)


@microsoft_kernel("EngramGate")
def engram_gate(
    key: Array,
    query: Array,
    value: Array,
    key_scale: Array,
    query_scale: Array,
    output_scale: Array | None = None,
    *,
    epsilon: float = 1e-5,
) -> tuple[Array, ...]:
    require_shape("query", query, key.shape)
    require_shape("value", value, [*key.shape[:-2], key.shape[-1]])
    k, q = (rms_norm(widened(x), widened(s), epsilon=epsilon) for x, s in ((key, key_scale), (query, query_scale)))
    likeness = np.vecdot(k, q)[..., None] * key.shape[-1] ** -0.5
    gated = sigmoid(np.sign(likeness) * np.sqrt(np.maximum(np.abs(likeness), 1e-6))) * widened(value)[..., None, :]
    normed = [] if output_scale is None else [rms_norm(gated, widened(output_scale), epsilon=epsilon)]
    return tuple(y.astype(key.dtype, copy=False) for y in (gated, *normed))


def _branches(x: Array, count: int) -> Array:
    """[..., branches, size]. With a count of 0 the input has that shape already."""
    require_rank("the input", x, 1 if count else 2)
    if count < 0 or (count and x.shape[-1] % count):
        raise invalid(f"a last axis of {x.shape[-1]} cannot be split into {count} branches")
    return x.reshape(*x.shape[:-1], count, x.shape[-1] // count) if count else x


def _per_branch(gates: Array, branches: Array) -> Array:
    """Gates for whole branches or for each of their elements, shaped to multiply them."""
    return gates.reshape(branches.shape if gates.size == branches.size else (*branches.shape[:-1], 1))
