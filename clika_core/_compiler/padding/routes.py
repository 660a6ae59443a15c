"""Says, for one node, what becomes of each axis of its inputs."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from clika_core._ir.dims import Dim, Shape
from clika_core._ir.nodes import Node, Value


class Fate(enum.Enum):
    """Of an axis that the result does not have."""

    #: Summed or otherwise reduced, which a mask can make harmless.
    REDUCED = enum.auto()
    #: A few of its places are chosen.
    PICKED = enum.auto()
    MIXED = enum.auto()


class Weighed(NamedTuple):
    """An axis that stays, but whose places depend on each other as in a softmax. A mask can make that harmless."""

    axis: int


#: For each axis of an input: the axis of the results that it becomes, or what else happens to it.
Route: TypeAlias = Sequence[int | Fate | Weighed]

ELEMENTWISE = frozenset(
    """Abs Add And BiasGelu Cast CastLike Ceil Celu Clip Cos Div Dropout Elu Equal Erf Exp Expand FastGelu Floor Gelu
    Greater GreaterOrEqual HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Less LessOrEqual Log Max Mean Min Mish
    Mul Neg Not Or Pow PRelu QuickGelu Reciprocal Relu Round Selu Sigmoid Sign Sin Softplus Softsign Sqrt Sub Sum Swish
    Tan Tanh Where Xor""".split()  # noqa: SIM905
)
RESHAPES = frozenset({"Flatten", "Reshape", "Squeeze", "Unsqueeze"})
#: Each row of the first operand gives one row of the result.
PRODUCTS = frozenset({"FusedMatMul", "Gemm", "MatMul", "MatMulBnb4", "MatMulInteger", "MatMulNBits", "QLinearMatMul"})
NORMS = frozenset(
    {"LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"}
    | {"SkipLayerNormalization", "SkipSimplifiedLayerNormalization"}
)
QUANTIZERS = frozenset({"DequantizeLinear", "QuantizeLinear"})
REDUCTIONS = frozenset(f"Reduce{name}" for name in ("L1", "L2", "LogSumExp", "Max", "Mean", "Min", "Sum", "SumSquare"))
#: The input of each fused attention that takes the mask, and the one that takes a bias for the scores.
FUSED_ATTENTION = {"Attention": (3, 6), "com.microsoft.Attention": (3, 5), "com.microsoft.MultiHeadAttention": (4, 5)}


def routes_of(node: Node, facts: Callable[[Value], Value], positions: Dim) -> list[Route | None] | None:
    """None if nothing is known of the operator. An input without a route is one that positions must not reach."""
    inputs = [value and facts(value) for value in node.inputs]
    result = None if node.outputs[0] is None else facts(node.outputs[0]).shape
    if node.domain not in ("", "com.microsoft") or result is None or any(x and x.shape is None for x in inputs):
        return None
    routes = _Operands(node, inputs, result, positions).routes()
    return None if routes is None else [*routes, *[None] * (len(inputs) - len(routes))]


class _Operands:
    def __init__(self, node: Node, inputs: Sequence[Value | None], result: Shape, positions: Dim) -> None:
        self._node, self._inputs, self._result, self._positions = node, inputs, result, positions
        self._shapes = [(value and value.shape) or () for value in inputs]
        self._rank = len(self._shapes[0])

    def routes(self) -> Sequence[Route | None] | None:
        node, same = self._node, range(self._rank)
        if node.operator in FUSED_ATTENTION:
            return [same]  # The caller checks the mask.
        match node.op_type:
            case name if name in ELEMENTWISE:
                return [self._aligned(shape) for shape in self._shapes]
            case name if name in PRODUCTS:
                return self._product()
            case name if name in NORMS:
                route = self._with(Fate.MIXED, range(self._axis(-1), self._rank))
                return [route, route] if name.startswith("Skip") else [route]
            case name if name in QUANTIZERS or name == "RotaryEmbedding":
                return [same]
            case name if name in REDUCTIONS:
                return self._reduction()
            case "ArgMax" | "ArgMin":
                return [self._without(Fate.REDUCED, [self._axis(0)])]
            case "Softmax" | "LogSoftmax":
                return [self._with(Weighed(self._axis(-1)), [self._axis(-1)])]
            case "LpNormalization" | "TopK" | "Hardmax":
                return [self._with(Fate.MIXED, [self._axis(-1)])]
            case "Transpose":
                order = [*node.attributes.get("perm", same[::-1])]
                return [[order.index(axis) for axis in same]]
            case "Concat":
                return [self._with(Fate.MIXED, [self._axis(0)])] * len(self._shapes)
            case "Split":
                return [self._with(Fate.MIXED, [self._axis(0)])]
            case "Slice":
                return self._slice()
            case "Gather" | "GatherElements" | "GatherND":
                return self._gather()
            case "Einsum":
                return self._einsum()
            case "Conv" if set(self._shapes[1][2:]) == {1} and self._shapes[0][2:] == self._result[2:]:
                return [self._with(Fate.MIXED, [1])]
            case "Conv" | "ConvTranspose" | "AveragePool" | "MaxPool" | "LSTM" | "GRU" | "RNN" | "CumSum":
                return [[Fate.MIXED] * self._rank]
        return None

    def _axis(self, default: int) -> int:
        return int(self._node.attributes.get("axis", default)) % self._rank

    def _integers(self, index: int) -> list[int] | None:
        value = self._inputs[index] if index < len(self._inputs) else None
        return None if value is None or value.constant is None else value.constant.ravel().tolist()

    def _aligned(self, shape: Shape) -> Route:
        return range(len(self._result) - len(shape), len(self._result))

    def _with(self, fate: Fate | Weighed, axes: Sequence[int]) -> Route:
        return [fate if axis in axes else axis for axis in range(self._rank)]

    def _without(self, fate: Fate, axes: Sequence[int]) -> Route:
        """For a result that may or may not keep those axes."""
        if len(self._result) == self._rank:
            return self._with(fate, axes)
        return [fate if axis in axes else axis - sum(other < axis for other in axes) for axis in range(self._rank)]

    def _reduction(self) -> list[Route] | None:
        axes = self._integers(1)
        if axes is None and len(self._inputs) > 1:
            return None
        if not axes and not self._node.attributes.get("noop_with_empty_axes"):
            axes = [*range(self._rank)]
        return [self._without(Fate.REDUCED, [axis % self._rank for axis in axes or ()])]

    def _product(self) -> list[Route] | None:
        node, last = self._node, len(self._result) - 1
        if node.op_type not in ("FusedMatMul", "Gemm", "MatMul"):
            return [self._with(Fate.REDUCED, [self._rank - 1])]
        if node.attributes.get("transBatchA") or node.attributes.get("transBatchB") or self._rank < 2:
            return None
        if len(self._shapes[1]) == 1:
            return [self._without(Fate.REDUCED, [self._rank - 1])]
        left: Route = [last - 1, Fate.REDUCED]
        right: Route = [Fate.REDUCED, last]
        routes: list[Route] = [
            [*self._aligned(shape)[:-2], *own[:: -1 if node.attributes.get(flag) else 1]]
            for shape, own, flag in zip(self._shapes, (left, right), ("transA", "transB"), strict=False)
        ]
        return [*routes, *map(self._aligned, self._shapes[2:])]

    def _slice(self) -> list[Route] | None:
        steps = self._integers(4) if len(self._inputs) > 4 else []
        if steps is None:
            return None
        axes = (self._integers(3) if len(self._inputs) > 3 else None) or range(len(steps))
        reversed_axes = [axis % self._rank for axis, step in zip(axes, steps, strict=False) if step < 0]
        sizes = enumerate(zip(self._shapes[0], self._result, strict=True))
        return [
            [
                axis if old == new and axis not in reversed_axes else Fate.PICKED if new == 1 else Fate.MIXED
                for axis, (old, new) in sizes
            ]
        ]

    def _gather(self) -> list[Route]:
        """As many indices as there are positions would reorder those."""
        indices, kind = self._shapes[1], self._node.op_type
        if kind == "GatherElements":
            return [self._with(Fate.PICKED if indices[self._axis(0)] == 1 else Fate.MIXED, [self._axis(0)])]
        fate = Fate.MIXED if self._positions in indices else Fate.PICKED
        if kind == "GatherND":
            batch, depth = self._node.attributes.get("batch_dims", 0), indices[-1]
            first, end = batch, batch + (depth if isinstance(depth, int) else self._rank)
        else:
            first, end = self._axis(0), self._axis(0) + 1
        shift = len(self._result) - self._rank
        return [[axis if axis < first else fate if axis < end else axis + shift for axis in range(self._rank)]]

    def _einsum(self) -> list[Route] | None:
        operands, arrow, result = self._node.attributes["equation"].replace(" ", "").partition("->")
        if not arrow or "." in operands:
            return None
        return [[result.index(x) if x in result else Fate.REDUCED for x in term] for term in operands.split(",")]
