"""Finds the first value of a model on which two ways of running it disagree."""

import bisect
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import onnx_ir as ir

from clika_core._cli.console import working
from clika_core._cli.options import RuntimeOptions
from clika_core._cli.values import allowed_error, error_of, ir_graph_of, type_of
from clika_core._frontend.files.traversal import nodes_within
from clika_core._onnx_model import OnnxModel


class Fetched(NamedTuple):
    """Values by their names, and the kernel that ran each node by the node's name."""

    values: Mapping[str, Any]
    kernels: Mapping[str, str]


#: Runs the model with the named values as its outputs.
Side = Callable[[Sequence[str]], Fetched]


def fetch(model: OnnxModel, feeds: dict[str, Any], runtime: RuntimeOptions, names: Sequence[str]) -> Fetched:
    with runtime.load(model, outputs=names) as graph, working(f"Running on {graph.device}"):
        values = dict(zip(names, graph.run(feeds), strict=True))
        return Fetched(values, {node.name: node.kernel for node in graph.placement_report()})


@attrs.frozen
class Difference:
    """How far one value is from its reference. `types` and `kernels` have an entry for each side."""

    value: str
    error: float
    parts: bool
    types: tuple[str, ...]
    node: str | None
    operator: str | None
    kernels: tuple[str | None, ...]


@attrs.frozen
class Findings:
    outputs: list[Difference]
    #: The fault, if there is one. Outputs may part without one, by rounding alone.
    first: Difference | None
    #: Whether the fault shows only if the values before it are not fetched.
    only_when_fused: bool = False


@attrs.frozen
class Comparison:
    """The first side is the reference."""

    model: OnnxModel
    sides: Sequence[Side]
    tolerance: float | None
    #: An error that counts as rounding for any value, even if it is past the tolerance.
    drift: float = 0

    @property
    def graph(self) -> ir.Graph:
        return ir_graph_of(self.model)

    @property
    def output_names(self) -> list[str]:
        return [spec.name for spec in self.model.outputs()]

    @functools.cached_property
    def producers(self) -> dict[str, ir.Node]:
        """By the names of the nodes' outputs, in the order of the graph."""
        return {value.name: node for node in self.graph for value in node.outputs if value.name}

    def of(self, names: Sequence[str]) -> list[Difference]:
        """Run both sides with these values as the outputs."""
        reference, other = self.sides
        return self.between(reference(names), other(names), names)

    def between(self, reference: Fetched, other: Fetched, names: Sequence[str]) -> list[Difference]:
        differences = []
        for name in names:
            expected, found, node = reference.values[name], other.values[name], self.producers.get(name)
            label, operator = (None, None) if node is None else (node.name or "", node.op_type)
            error = error_of(found, expected)
            parts = error > max(allowed_error(expected, self.tolerance), self.drift)
            kernels = tuple(side.kernels.get(label or "") for side in (reference, other))
            types = type_of(expected), type_of(found)
            differences.append(Difference(name, error, parts, types, label, operator, kernels))
        return differences

    def findings(self) -> Findings:
        outputs = self.of(self.output_names)
        if self.producers and (first := first_parting(self.of(list(self.producers)))):
            return Findings(outputs, first)
        fused = self.first_fused_parting(outputs)
        return Findings(outputs, fused, only_when_fused=fused is not None)

    def first_fused_parting(self, outputs: list[Difference]) -> Difference | None:
        """Fetching every value keeps nodes from fusing, which can hide a fault. So cut the graph in one place only."""
        if first_parting(outputs) is None:
            return None
        counts = range(1, len(self.graph) + 1)
        parting_within = functools.cache(self._parting_within)
        index = bisect.bisect_left(counts, True, key=lambda count: parting_within(count) is not None)
        return parting_within(counts[index]) if index < len(counts) else first_parting(outputs)

    def _parting_within(self, count: int) -> Difference | None:
        """Among the values that the first `count` nodes hand on."""
        nodes = list(self.graph)
        read = {value for node in nodes[count:] for inner in nodes_within(node) for value in inner.inputs}
        handed = [value for node in nodes[:count] for value in node.outputs if value in read or value.is_graph_output()]
        return first_parting(self.of([value.name or "" for value in handed])) if handed else None


def first_parting(differences: list[Difference]) -> Difference | None:
    return next((difference for difference in differences if difference.parts), None)
