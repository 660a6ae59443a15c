"""Compiles tree ensembles: generated code sums the leaves, and the numpy kernels' last step makes labels of that."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from clika_core import ClikaError
from clika_core.backend import Device, Node, Partition, PartitionCompiler, StepTime, Value
from clika_core.loops import View, dims
from clika_cpu.jit.codegen.values import F32, F64
from clika_cpu.jit.runtime.program import Entry, NativeProgram
from clika_cpu.jit.steps.forest import forest_step, refusal
from clika_cpu.jit.target import Target
from clika_cpu.kernels.ml import DOMAIN
from clika_cpu.kernels.ml.forest import Forest, parse_forest
from clika_cpu.kernels.ml.trees import TREE_OPERATORS, finisher

_parsed: weakref.WeakKeyDictionary[Node, Forest] = weakref.WeakKeyDictionary()


def tree_compiler_for(target: Target, priority: int = 9) -> PartitionCompiler:
    def declines(node: Node, device: Device) -> str | None:
        if node.domain != DOMAIN or node.op_type not in TREE_OPERATORS or not target.is_supported:
            return "no generated kernel"
        x = node.inputs[0]
        if x is None or x.shape is None or x.dtype not in (F32, F64) or x.constant is not None:
            return "no generated kernel for this input"
        try:
            forest = _parsed[node] = _parsed.get(node) or parse_forest(node.op_type, node.attributes)
            finisher(node.op_type, node.attributes, forest)
        except (ClikaError, LookupError, TypeError, ValueError) as error:  # The numpy kernel reports it.
            return str(error)
        return refusal(forest) if dims.at_most(forest.feature_count, x.shape[1]) else "the input may be too narrow"

    return PartitionCompiler("jit", declines, lambda partition: _Ensembles(partition, target), priority)


class _Ensembles:
    def __init__(self, partition: Partition, target: Target) -> None:
        self._inputs, self._outputs = partition.inputs, partition.outputs
        self._parts = [(node, *self._compile(node, partition, target)) for node in partition.nodes]

    @staticmethod
    def _compile(node: Node, partition: Partition, target: Target) -> tuple[NativeProgram, Any]:
        x, forest = node.inputs[0], _parsed.pop(node)
        assert x is not None and x.dtype is not None and x.shape is not None
        rows, scores = View.new(x.dtype, x.shape), View.new(F64, (x.shape[0], forest.leaf_weights.shape[1]))
        entry = Entry([forest_step(forest, rows, scores, partition.options.threads or 1)], [node])
        own = attrs.evolve(partition, inputs=[x], outputs=[Value("scores", F64, scores.shape)])
        program = NativeProgram(own, [entry], [rows.buffer, scores.buffer], target)
        return program, finisher(node.op_type, node.attributes, forest)

    def steps(self) -> Sequence[tuple[str, Sequence[Node]]]:
        return [step for _, program, _ in self._parts for step in program.steps()]

    def __call__(self, inputs: Sequence[Any], sizes: Mapping[str, int], times: list[StepTime] | None) -> list[Any]:
        values: dict[Value | None, Any] = dict(zip(self._inputs, inputs, strict=True))
        for node, program, finish in self._parts:
            x = values[node.inputs[0]]
            with np.errstate(all="ignore"):
                values.update(zip(node.outputs, finish(program([x], sizes, times)[0], x.dtype), strict=False))
        return [values[output] for output in self._outputs]
