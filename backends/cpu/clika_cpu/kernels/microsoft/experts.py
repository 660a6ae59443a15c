"""Mixtures of experts. Each token passes through a few feed-forward networks, and no other's weights are read."""

from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from clika_core.backend import Array, invalid
from clika_cpu.kernels import activations
from clika_cpu.kernels.arguments import require_choice, require_rank, require_shape
from clika_cpu.kernels.microsoft import microsoft_kernel
from clika_cpu.kernels.numerics import widened
from clika_cpu.kernels.refusals import only_attributes
from clika_cpu.kernels.softmax import softmax

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "identity": lambda x: x,
    "relu": activations.relu,
    "relu2": lambda x: np.square(activations.relu(x)),
    "silu": activations.swish,
    "gelu": lambda x: activations.gelu(x, approximate="tanh"),
    "geglu": lambda x: activations.gelu(x, approximate="tanh"),
}
# The sparse mixer of Phi-3.5 ignores the experts that trail its choice by more than this share.
SPARSE_MIXER_MARGIN = 0.02


@attrs.frozen
class Projection:
    """One linear layer of every expert."""

    #: From an expert's number and its tokens to their product with its weights.
    multiply: Callable[[int, Array], Array]
    bias: Array | None

    def __call__(self, expert: int, tokens: Array) -> Array:
        y = self.multiply(expert, tokens)
        if self.bias is None:
            return y
        require_shape("an expert's bias", self.bias[expert], y.shape[1:])
        return y + widened(self.bias[expert])


@attrs.frozen(kw_only=True)
class Mixture:
    """The attributes that MoE and QMoE share."""

    k: int = 1
    normalize_routing_weights: int = 0
    use_sparse_mixer: int = 0
    activation_type: str = "relu"
    activation_alpha: float = 1.0
    activation_beta: float = 0.0
    swiglu_fusion: int = 0
    swiglu_limit: float = np.inf
    swiglu_limit_after_activation: int = 0

    def apply(
        self, x: Array, logits: Array, shares: Array | None, first: Projection, last: Projection, up: Projection | None
    ) -> Array:
        """`logits` choose the experts, and weigh them too unless there are `shares`."""
        require_choice("activation_type", self.activation_type, [*ACTIVATIONS, "swiglu"])
        require_choice("swiglu_fusion", self.swiglu_fusion, (0, 1, 2))
        require_rank("the input", x, 2)
        tokens = widened(x).reshape(-1, x.shape[-1])
        require_shape("router_probs", logits, [len(tokens), logits.shape[-1]])
        chosen, weights = self._routes(widened(logits), shares)
        y = np.zeros_like(tokens)
        for expert in np.unique(chosen).tolist():
            rows, places = np.nonzero(chosen == expert)
            inputs = tokens[rows]
            hidden = self._activated(first(expert, inputs), up(expert, inputs) if up else None)
            y[rows] += weights[rows, places, None] * last(expert, hidden)
        return y.reshape(x.shape).astype(x.dtype, copy=False)

    def _routes(self, logits: Array, shares: Array | None) -> tuple[Array, Array]:
        """Each token's experts and their weights, as [tokens, k]."""
        if not 1 <= self.k <= logits.shape[1]:
            raise invalid(f"k must be between 1 and the {logits.shape[1]} experts, found {self.k}")
        # Of equal logits ONNX Runtime prefers the last.
        chosen = np.argsort(logits, axis=1, kind="stable")[:, ::-1][:, : self.k]
        if self.use_sparse_mixer:
            return chosen, _sparse_mixer_weights(logits, chosen)
        if shares is not None:
            require_shape("router_weights", shares, logits.shape)
        weights = np.take_along_axis(softmax(logits) if shares is None else widened(shares), chosen, axis=1)
        if self.normalize_routing_weights:
            total = weights.sum(axis=1, keepdims=True)
            weights = weights / np.where(total == 0, 1, total)
        return chosen, weights

    def _activated(self, gate: Array, up: Array | None) -> Array:
        if up is None and self.activation_type in ("swiglu", "geglu"):
            gate, up = np.split(gate, 2, axis=1) if self.swiglu_fusion == 2 else (gate[:, ::2], gate[:, 1::2])
        if up is None:
            return ACTIVATIONS[self.activation_type](gate)
        if self.activation_type != "swiglu":
            return ACTIVATIONS[self.activation_type](gate) * up
        limit, alpha = self.swiglu_limit, self.activation_alpha
        if self.swiglu_limit_after_activation:
            opened = np.minimum(activations.swish(gate, alpha=alpha), limit)
        else:
            opened = activations.swish(np.minimum(gate, limit), alpha=alpha)
        return opened * (up.clip(-limit, limit) + self.activation_beta)


def _sparse_mixer_weights(logits: Array, chosen: Array) -> Array:
    """Each choice's probability among the experts that are still free and come close to it."""
    rows, free = np.arange(len(logits)), logits.copy()
    weights = np.empty(chosen.shape, logits.dtype)
    for place, experts in enumerate(chosen.T):
        best = logits[rows, experts, None]
        trails = best - logits > SPARSE_MIXER_MARGIN * np.maximum(np.abs(logits), best)
        weights[:, place] = softmax(np.where(trails, -np.inf, free))[rows, experts]
        free[rows, experts] = -np.inf
    return weights


def require_experts(logits: Array, *weights: Array | None) -> None:
    for part in weights:
        if part is not None and part.shape[:1] != logits.shape[-1:]:
            raise invalid(f"router_probs {list(logits.shape)} and weights {list(part.shape)} differ in their experts")


@microsoft_kernel("MoE", declines=only_attributes(*attrs.fields_dict(Mixture)), half_weights=(2, 4, 6))
def mixture_of_experts(
    x: Array,
    logits: Array,
    fc1: Array,
    fc1_bias: Array | None,
    fc2: Array,
    fc2_bias: Array | None = None,
    fc3: Array | None = None,
    fc3_bias: Array | None = None,
    **shared: Any,
) -> Array:
    def projection(weights: Array, bias: Array | None) -> Projection:
        # The order in memory is [outputs, inputs], even in older files that declare the two sizes swapped.
        return Projection(lambda expert, x: x @ widened(weights[expert]).reshape(-1, x.shape[1]).T, bias)

    require_experts(logits, fc1, fc1_bias, fc2, fc2_bias, fc3, fc3_bias)
    up = None if fc3 is None else projection(fc3, fc3_bias)
    return Mixture(**shared).apply(x, logits, None, projection(fc1, fc1_bias), projection(fc2, fc2_bias), up)


@microsoft_kernel("MoEGroupRouter")
def group_router(
    logits: Array,
    expert_bias: Array,
    projection_weight: Array | None = None,
    *,
    top_k: int,
    n_group: int = 1,
    topk_group: int = 1,
    group_topk: int = 2,
    router_sentinel: float = -10000.0,
) -> tuple[Array, ...]:
    """Chooses the best groups of experts, then the best experts within those."""
    rows = widened(logits).reshape(-1, logits.shape[-1])
    shares = activations.sigmoid(rows if projection_weight is None else rows @ widened(projection_weight).T)
    tokens, experts = shares.shape
    require_shape("expert_bias", expert_bias, [experts])
    if min(top_k, n_group, topk_group, group_topk) < 1 or experts % n_group:
        raise invalid(f"cannot choose {top_k} of {experts} experts from {topk_group} of {n_group} groups")
    scores = shares + expert_bias
    by_group = scores.reshape(tokens, n_group, experts // n_group)
    in_best_group = _among_best(np.sort(by_group)[..., -group_topk:].sum(axis=2), topk_group)
    candidates = np.where(in_best_group[..., None], by_group, -np.inf).reshape(scores.shape)
    is_chosen = _among_best(candidates, top_k) & (candidates > -np.inf)
    routed = np.where(is_chosen, np.log(np.maximum(shares, 1e-20)), router_sentinel)
    return routed.astype(logits.dtype), scores, shares


def _among_best(scores: Array, count: int) -> Array:
    return np.argsort(-scores, axis=1, kind="stable").argsort(axis=1) < count
