"""Compiles tree ensembles: to the loop IR. With strings or a rare ending, `framed.py` takes their walk."""

from __future__ import annotations

import weakref
from typing import ClassVar

import attrs
import numpy as np

from clika_core import ClikaError
from clika_core.backend import KernelSet, Node
from clika_core.loops import Builder, LoopKernel, Tensor, View, dims, expr, where
from clika_cpu.jit.codegen.step_function import Step
from clika_cpu.jit.codegen.values import F32, F64
from clika_cpu.jit.steps.forest import forest_step, refusal
from clika_cpu.jit.tree_sets import with_sets
from clika_cpu.kernels.ml import DOMAIN
from clika_cpu.kernels.ml.forest import Forest, parse_forest
from clika_cpu.kernels.ml.scores import TRANSFORMS, Transform
from clika_cpu.kernels.ml.trees import TREE_OPERATORS, Finisher, finisher

_LOWERED_TRANSFORMS = [TRANSFORMS[name] for name in ("NONE", "LOGISTIC", "SOFTMAX")]
_parsed: weakref.WeakKeyDictionary[Node, tuple[Forest, Finisher]] = weakref.WeakKeyDictionary()

lowering = KernelSet(domain=DOMAIN, family="kernel")
heart_lowering = KernelSet(domain="clika", family="kernel")


def _parse(node: Node) -> tuple[Forest, Finisher]:
    if node not in _parsed:
        forest = parse_forest(node.op_type, node.attributes)
        _parsed[node] = with_sets(forest), finisher(node.op_type, node.attributes, forest)
    return _parsed[node]


def take_parsed(node: Node) -> tuple[Forest, Finisher]:
    """For the last use, since a forest is large."""
    _parse(node)
    return _parsed.pop(node)


def unwalkable(node: Node) -> str | None:
    x = node.inputs[0]
    if x is None or x.shape is None or node.resolved is None or x.dtype not in (F32, F64) or x.constant is not None:
        return "no generated kernel for this input"
    try:
        forest, _ = _parse(node)
    except (ClikaError, LookupError, TypeError, ValueError) as error:  # The numpy kernel reports it.
        return str(error)
    return refusal(forest) if dims.at_most(forest.feature_count, x.shape[1]) else "the input may be too narrow"


def unlowerable(node: Node) -> str | None:
    if node.op_type not in TREE_OPERATORS:
        return None
    return unwalkable(node) or (None if _parse(node)[1].transform in _LOWERED_TRANSFORMS else "its ending needs numpy")


@heart_lowering("Walk")
def walk(b: Builder, x: Tensor, *, forest: Forest) -> Tensor:
    shape = x.shape[0], forest.leaf_weights.shape[1]
    return b.accumulate(Trees, shape, F64, x=b.operand(x, plain=[1], contiguous=1), forest=forest)


@lowering(*TREE_OPERATORS)
def ensemble(b: Builder, x: Tensor) -> list[Tensor]:
    forest, finish = take_parsed(b.node)
    scores = walk(b, x, forest=forest) + b.constant(np.array(finish.base, F64))
    shape = scores.shape
    if finish.labels is None:
        return [_transformed(scores, finish.transform)]
    scores = scores.cast(F32)
    if finish.only_column is not None:
        second = scores.cut(1, finish.only_column, 1)
        scores = where(b.positions(shape, 1) > 0, second, 1 - second if finish.is_probability else -second)
    scores = b.store(scores)
    best = where(scores < scores.reduce("max", [1]), shape[1] - 1, b.positions(shape, 1)).reduce("min", [1])
    return [
        b.take(b.constant(finish.labels), {0: best.reshape(shape[:1])}, shape[:1]),
        _transformed(scores, finish.transform),
    ]


def _transformed(scores: Tensor, transform: Transform) -> Tensor:
    def exp(x: Tensor) -> Tensor:
        return attrs.evolve(x, expr=expr("exp", x.dtype, x.expr))

    if transform is TRANSFORMS["SOFTMAX"]:
        powers = exp(scores - scores.reduce("max", [1]))
        return powers / powers.reduce("sum", [1])
    return 1 / (1 + exp(-scores)) if transform is TRANSFORMS["LOGISTIC"] else scores


@attrs.define(eq=False, kw_only=True)
class Trees(LoopKernel):
    """The sums of the leaves that each row of `x` reaches."""

    takes_epilogue: ClassVar[bool] = False
    x: View
    forest: Forest

    def operands(self) -> list[View]:
        return [self.x]

    def step(self) -> Step:
        return forest_step(self.forest, self.x, self.stores[0].target)
