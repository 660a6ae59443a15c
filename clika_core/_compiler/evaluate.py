"""Runs one node on the CPU's kernels, for folding."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from clika_core._compiler.flat import Scope
from clika_core._errors import unsupported
from clika_core._ir.graph import subgraphs
from clika_core._ir.nodes import Node, Value
from clika_core._plugins.calling import call_kernel
from clika_core._plugins.registry import installed

if TYPE_CHECKING:
    import onnx_ir as ir


def evaluate(node: ir.Node, inputs: Sequence[Any], *, opset_imports: Mapping[str, int] | None = None) -> list[Any]:
    """Compute one onnx_ir node with the CPU's numpy kernels, and return a value for each of its outputs.

    `inputs` has an array for each input of the node, and None for an omitted one. The results may be views of them.
    The node means what it does in `opset_imports`, by default those of its graph. A subgraph has none, so pass the
    model's. A node with a subgraph or without a kernel is UNIMPLEMENTED, and bad inputs are INVALID_ARGUMENT.
    """
    scope = Scope(opset_imports or (node.graph.opset_imports if node.graph is not None else {}))
    values: dict[Value | None, Any] = {}
    for source, given in zip(node.inputs, inputs, strict=False):
        if source is not None:
            value = Value.of(given) if isinstance(given, np.ndarray) else Value("")
            scope.values[source], values[value] = value, given
    scope.add(node)
    for part in scope.graph.nodes:
        arguments = [values.get(value, value and value.constant) for value in part.inputs]
        values.update(zip(part.outputs, evaluate_node(part, arguments), strict=False))
    outputs = (scope.values.get(output) for output in node.outputs)
    return [value and values.get(value, value.constant) for value in outputs]


def evaluate_node(node: Node, inputs: Sequence[Any]) -> Sequence[Any]:
    # A graph that plans again must not meet an operator that was registered after it.
    own_kernel = node.custom.kernel if node.custom else None
    for kernel in [own_kernel] if own_kernel else installed().kernels("cpu").get(node.operator, ()):
        if not kernel.packed and not subgraphs(node) and kernel.refusal(node) is None:
            return call_kernel(node, node.outputs, lambda: kernel.bind(node.attributes, len(node.outputs))(*inputs))  # noqa: B023
    raise unsupported(f"{node} cannot be evaluated on its own")
