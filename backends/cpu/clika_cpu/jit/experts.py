"""MoE and QMoE: the tokens are sorted by expert, and each layer is one grouped product over the chosen experts."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np

from clika_core.backend import Array, KernelSet, Node
from clika_core.loops import Builder, Dim, LoopKernel, Tensor, View, dims, where
from clika_core.ops import clamp, equal, exp, maximum, minimum
from clika_cpu.jit.codegen.values import F32, F64, U8
from clika_cpu.jit.low_bit.lowering import INT8_LEVEL, LowBitMatMul
from clika_cpu.jit.low_bit.weights import BlockMatrix
from clika_cpu.jit.steps.routing import MAX_EXPERTS, Routes, Segments, route
from clika_cpu.kernels.microsoft.experts import SPARSE_MIXER_MARGIN, Mixture
from clika_cpu.kernels.microsoft.quantized_experts import QUANTIZATION_ATTRIBUTES

#: A decoded block must fit in scratch memory.
LARGEST_BLOCK = 8192
#: Of QMoE's inputs, the first layer's zero points, and the weights that replace the softmax.
ZEROS_INPUT, SHARES_INPUT = 11, 14

lowering = KernelSet(domain="com.microsoft", family="kernel")


def _swish(x: Tensor, alpha: Tensor | float = 1.0) -> Tensor:
    return x * (1 / (1 + exp(-(x * alpha))))


def _gelu(x: Tensor) -> Tensor:
    return _swish(x, (x * x * 0.044715 + 1) * math.sqrt(8 / math.pi))


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "relu": lambda x: maximum(x, 0),
    "relu2": lambda x: maximum(x, 0) * maximum(x, 0),
    "silu": _swish,
    "gelu": _gelu,
    "geglu": _gelu,
}


@attrs.define(eq=False, kw_only=True)
class ExpertMatMul(LoopKernel):
    """`a` is [rows, depth], `weights` is [depth, experts * columns], and the shape is [1, rows, columns]."""

    a: View
    weights: Array
    segments: Segments

    @property
    def flops(self) -> Dim:
        return 2 * dims.product(self.shape) * self.a.shape[1]

    def operands(self) -> list[View]:
        return [self.a, self.segments.table]


class _Layer(NamedTuple):
    """The weights have a row for each column of each expert."""

    weights: Array | BlockMatrix
    columns: int
    bias_input: int


class _Unusual(Exception):
    """The node is left to the numpy kernel, which also says what is wrong with an invalid one."""


def _require(condition: object, what: str) -> None:
    if not condition:
        raise _Unusual(f"a generated kernel needs {what}")


def _constant(node: Node, position: int) -> Array:
    value = node.input(position)
    _require(value is not None and value.constant is not None, "constant weights")
    assert value is not None and value.constant is not None
    return value.constant


def _shape(node: Node, position: int) -> Sequence[Dim] | None:
    return None if (value := node.input(position)) is None else value.shape


def _mixture(node: Node) -> Mixture:
    known = attrs.fields_dict(Mixture)
    return Mixture(**{name: value for name, value in node.attributes.items() if name in known})


def _float_layer(node: Node, number: int, experts: int, depth: int) -> _Layer:
    weights = _constant(node, 2 + 2 * number)
    is_whole = weights.shape[:1] == (experts,) and weights.size and weights.size % (experts * depth) == 0
    _require(is_whole and weights.dtype.name in ("float32", "float16", "bfloat16"), "a matrix for each expert")
    return _Layer(weights.reshape(-1, depth), weights.size // (experts * depth), 3 + 2 * number)


def _integer_layer(node: Node, number: int, experts: int, depth: int) -> _Layer:
    codes, scales = _constant(node, 2 + 3 * number), _constant(node, 3 + 3 * number)
    bits = node.attributes.get(f"fc{number + 1}_expert_weight_bits") or node.attributes.get("expert_weight_bits", 4)
    _require(codes.dtype == U8 and bits in (2, 4, 8), "codes of 2, 4 or 8 bits")
    _require(scales.ndim in (2, 3) and scales.size and len(scales) == experts, "scales for each expert")
    _require(scales.dtype.name in ("float32", "float16", "bfloat16"), "scales of 16 or 32 bits")
    columns, blocks = scales.shape[1], math.prod(scales.shape[2:])
    _require(depth % (16 * blocks) == 0 and depth // blocks <= LARGEST_BLOCK, "blocks that are a multiple of 16")
    fits = codes.shape[:1] == (experts,) and codes.size * 8 == experts * columns * depth * bits
    _require(fits, "a matrix for each expert")
    zeros = None if node.input(ZEROS_INPUT + number) is None else _constant(node, ZEROS_INPUT + number)
    if zeros is not None:
        _require(zeros.dtype == U8 and zeros.shape == (experts, columns, -(-blocks * bits // 8)), "zero points in rows")
    return _Layer(BlockMatrix.of(experts * columns, codes, scales, zeros, bits), columns, 4 + 3 * number)


def _layers(node: Node) -> tuple[_Layer, _Layer, _Layer | None]:
    """The first layer, the last, and the one that the first gates."""
    mixture, x, logits = _mixture(node), _shape(node, 0), _shape(node, 1)
    assert x is not None and logits is not None
    hidden, experts = x[-1], logits[-1]
    _require(isinstance(hidden, int) and isinstance(experts, int), "fixed sizes")
    hidden, experts = dims.static(hidden), dims.static(experts)
    _require(hidden and 1 <= mixture.k <= experts <= MAX_EXPERTS, "k within the number of experts")
    read, up_input = (_float_layer, 6) if node.op_type == "MoE" else (_integer_layer, 8)
    first = read(node, 0, experts, hidden)
    up = None if node.input(up_input) is None else read(node, 2, experts, hidden)
    parts = 2 if up is None and mixture.activation_type in ("swiglu", "geglu") else 1
    _require(first.columns % parts == 0 and (up or first).columns == first.columns, "a gate for each value")
    last = read(node, 1, experts, first.columns // parts)
    _require(last.columns == hidden, "results as wide as the input")
    for layer in filter(None, (first, last, up)):
        _require(_shape(node, layer.bias_input) in (None, (experts, layer.columns)), "a bias for each column")
    return first, last, up


def _declines(node: Node) -> str | None:
    mixture, own = _mixture(node), node.attributes.keys() - attrs.fields_dict(Mixture).keys()
    plain = (node.attributes.get("quant_type", "int"), node.attributes.get("weights_prepacked") == 1) == ("int", False)
    try:
        _require(own <= set(QUANTIZATION_ATTRIBUTES if node.op_type == "QMoE" else ()), "known attributes")
        _require(plain and not any(node.inputs[SHARES_INPUT + 1 :]), "integer or float weights in rows")
        _require(all(value is None or value.dtype != F64 for value in node.inputs), "floats of 16 or 32 bits")
        _require(mixture.activation_type in (*ACTIVATIONS, "swiglu"), "a known activation")
        _require(mixture.swiglu_fusion in (0, 1, 2), "a known layout of the gate")
        _require(_shape(node, SHARES_INPUT) in (None, _shape(node, 1)), "a share for each logit")
        _layers(node)
    except _Unusual as reason:
        return str(reason)
    return None


@lowering("MoE", "QMoE", declines=_declines)
def mixture_of_experts(b: Builder, *inputs: Tensor | None, **attributes: Any) -> Tensor:
    node = attrs.evolve(b.node, attributes=attributes)
    given = dict(enumerate(inputs))
    x, logits, mixture = inputs[0], inputs[1], _mixture(node)
    assert x is not None and logits is not None
    (tokens, experts), hidden, logits = logits.shape, x.shape[-1], b.store(logits.cast(F32))
    routes = route(b, logits, mixture.k)
    segments = Segments(routes.segments, dims.static(experts))

    def project(layer: _Layer, rows: Tensor) -> Tensor:
        shape, fields = (rows.shape[0], layer.columns), {"a": b.operand(rows, plain=[0, 1], contiguous=1)}
        if isinstance(layer.weights, BlockMatrix):
            in_int8 = attributes.get("accuracy_level") == INT8_LEVEL
            y = b.accumulate(
                LowBitMatMul, shape, F32, matrix=layer.weights, in_int8=in_int8, segments=segments, **fields
            )
        else:
            y = b.accumulate(ExpertMatMul, (1, *shape), F32, weights=layer.weights.T, segments=segments, **fields)
        bias, y = given.get(layer.bias_input), y.reshape(shape)
        return y if bias is None else y + _rows_at(bias.cast(F32), routes.slot_experts)

    first, last, up = _layers(node)
    rows = _rows_at(x.cast(F32).reshape((tokens, hidden)), routes.slot_tokens)
    results = project(last, _activated(mixture, project(first, rows), None if up is None else project(up, rows)))
    weights = b.store(_routing_weights(mixture, logits, given.get(SHARES_INPUT), routes))
    chosen = _rows_at(results, routes.slots).reshape((tokens, mixture.k, hidden))
    # The terms are written out, since the order of a reduction may depend on the sizes.
    terms = chosen * weights.reshape((tokens, mixture.k, 1))
    total = terms.cut(1, 0, 1)
    for choice in range(1, mixture.k):
        total = b.shallow(total + terms.cut(1, choice, 1))
    return total.reshape(x.shape)


def _rows_at(table: Tensor, positions: View) -> Tensor:
    b, count = table.builder, dims.product(positions.shape)
    return b.take(table, {0: b.read(positions, positions.shape).reshape((count, 1))}, (count, table.shape[1]))


def _activated(mixture: Mixture, gate: Tensor, up: Tensor | None) -> Tensor:
    if up is None and mixture.activation_type in ("swiglu", "geglu"):
        half = gate.shape[1] // 2
        second, step = (half, 1) if mixture.swiglu_fusion == 2 else (1, 2)
        gate, up = gate.cut(1, 0, half, step), gate.cut(1, second, half, step)
    if up is None:
        return ACTIVATIONS[mixture.activation_type](gate)
    if mixture.activation_type != "swiglu":
        return ACTIVATIONS[mixture.activation_type](gate) * up
    limit, alpha = mixture.swiglu_limit, mixture.activation_alpha
    if mixture.swiglu_limit_after_activation:
        opened = minimum(_swish(gate, alpha), limit)
    else:
        opened = _swish(minimum(gate, limit), alpha)
    return opened * (clamp(up, -limit, limit) + mixture.activation_beta)


def _routing_weights(mixture: Mixture, logits: Tensor, shares: Tensor | None, routes: Routes) -> Tensor:
    """[tokens, choices]"""
    b, shape = logits.builder, routes.experts.shape
    chosen = b.read(routes.experts, shape)
    if mixture.use_sparse_mixer:
        return _sparse_mixer_weights(logits, chosen)
    weights = b.store(b.take(b.store(_softmax(logits) if shares is None else shares.cast(F32)), {1: chosen}, shape))
    if not mixture.normalize_routing_weights:
        return weights
    total = weights.reduce("sum", [1])
    return weights / where(equal(total, 0), 1, total)


def _sparse_mixer_weights(logits: Tensor, chosen: Tensor) -> Tensor:
    b, free, weights = logits.builder, logits, []
    for choice in range(dims.static(chosen.shape[1])):
        expert = chosen.cut(1, choice, 1)
        best = b.store(b.take(logits, {1: expert}, expert.shape))
        trails = best - logits > maximum(abs(logits), best) * SPARSE_MIXER_MARGIN
        weights.append(b.take(b.store(_softmax(b.store(where(trails, -np.inf, free)))), {1: expert}, expert.shape))
        free = b.store(where(equal(b.positions(logits.shape, 1), expert), -np.inf, free))
    return b.concatenate(weights, 1)


def _softmax(x: Tensor) -> Tensor:
    powers = exp(x - x.reduce("max", [1]))
    return powers / powers.reduce("sum", [1])
