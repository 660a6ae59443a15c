"""Compiles tree ensembles: to the loop IR, or else, for string labels and rare post-transforms, with a numpy ending."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import ClassVar

import attrs
import numpy as np

from clika_core import ClikaError
from clika_core.backend import Device, KernelSet, Node, Partition, ProgramImage, Value
from clika_core.loops import Builder, LoopKernel, Tensor, View, dims, expr, where
from clika_cpu.jit.codegen.values import F32, F64
from clika_cpu.jit.image.entries import Entry
from clika_cpu.jit.image.writer import write_image
from clika_cpu.jit.steps.forest import forest_step, refusal
from clika_cpu.jit.target import Target
from clika_cpu.kernels.ml import DOMAIN
from clika_cpu.kernels.ml.forest import Forest, parse_forest
from clika_cpu.kernels.ml.scores import TRANSFORMS, Transform
from clika_cpu.kernels.ml.trees import TREE_OPERATORS, Finisher, finisher
from clika_cpu.loader.ensembles import stored

_LOWERED_TRANSFORMS = [TRANSFORMS[name] for name in ("NONE", "LOGISTIC", "SOFTMAX")]
_parsed: weakref.WeakKeyDictionary[Node, tuple[Forest, Finisher]] = weakref.WeakKeyDictionary()

lowering = KernelSet(domain=DOMAIN, family="kernel")


def _parse(node: Node) -> tuple[Forest, Finisher]:
    if node not in _parsed:
        forest = parse_forest(node.op_type, node.attributes)
        _parsed[node] = forest, finisher(node.op_type, node.attributes, forest)
    return _parsed[node]


def _unwalkable(node: Node) -> str | None:
    x = node.inputs[0]
    if x is None or x.shape is None or x.dtype not in (F32, F64) or x.constant is not None:
        return "no generated kernel for this input"
    try:
        forest, _ = _parse(node)
    except (ClikaError, LookupError, TypeError, ValueError) as error:  # The numpy kernel reports it.
        return str(error)
    return refusal(forest) if dims.at_most(forest.feature_count, x.shape[1]) else "the input may be too narrow"


def unlowerable(node: Node) -> str | None:
    if node.op_type not in TREE_OPERATORS:
        return None
    return _unwalkable(node) or (None if _parse(node)[1].transform in _LOWERED_TRANSFORMS else "its ending needs numpy")


@lowering(*TREE_OPERATORS)
def ensemble(b: Builder, x: Tensor) -> list[Tensor]:
    forest, finish = _parse(b.node)
    del _parsed[b.node]
    rows, shape = b.operand(x, plain=[1], contiguous=1), (x.shape[0], len(finish.base))
    scores = b.accumulate(Trees, shape, F64, x=rows, forest=forest) + b.constant(np.array(finish.base, F64))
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


def declines(node: Node, device: Device) -> str | None:
    is_ours = node.domain == DOMAIN and node.op_type in TREE_OPERATORS and Target.host().is_supported
    return _unwalkable(node) if is_ours else "no generated kernel"


def compile_partition(partition: Partition) -> ProgramImage:
    """An image for `loader.ensembles`, of nodes whose endings need numpy."""
    tensors: list[Value | None] = list(partition.inputs)
    ensembles = []
    steps: list[tuple[str, Sequence[Node]]] = []
    for node in partition.nodes:
        forest, finish = _parse(node)
        del _parsed[node]
        scores = _compile_scores(node, forest, partition)
        ensembles.append(
            {"input": tensors.index(node.inputs[0]), "scores": scores.contents, "finisher": stored(finish)}
        )
        steps += scores.steps
        tensors += [*node.outputs, None][: 1 if finish.labels is None else 2]
    return ProgramImage({"ensembles": ensembles, "outputs": [tensors.index(x) for x in partition.outputs]}, steps)


def _compile_scores(node: Node, forest: Forest, partition: Partition) -> ProgramImage:
    x = node.inputs[0]
    assert x is not None and x.dtype is not None and x.shape is not None
    rows, scores = View.new(x.dtype, x.shape), View.new(F64, (x.shape[0], forest.leaf_weights.shape[1]))
    entry = Entry([forest_step(forest, rows, scores)], [node])
    own = attrs.evolve(partition, inputs=[x], outputs=[Value("scores", F64, scores.shape)])
    return write_image(own, [entry], [rows.buffer, scores.buffer], Target.host())
