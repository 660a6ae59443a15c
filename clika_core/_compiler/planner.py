"""The compiler as the runtime sees it: it gives plans for a model's graph and subgraphs, by path."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import onnx_ir as ir

from clika_core._compiler.empty_rows import describe_rows
from clika_core._compiler.flat import Scope
from clika_core._compiler.half.placement import in_float32
from clika_core._compiler.low_bit import join_low_bit_products
from clika_core._compiler.padding.packing import skip_padding
from clika_core._compiler.pipeline import Hints, Job, compile_plan, unrunnable_nodes
from clika_core._compiler.pooling import with_growth
from clika_core._compiler.toolchain import Toolchain
from clika_core._frontend.files.weights import check_weights_unchanged
from clika_core._ir.dims import TooComplex
from clika_core._ir.graph import Path, graphs_by_path, nodes_in_bodies
from clika_core._ir.growth import Growth
from clika_core._ir.plan import NoPlan, Plan


class Planner:
    """`overridden` names the inputs that are fed although they have an initializer. `precedences` is by node index.

    With `all_values`, every value that a node computes follows the model's own outputs.
    """

    def __init__(
        self,
        model: ir.Model,
        toolchain: Toolchain,
        precedences: Mapping[int, int],
        overridden: Collection[str],
        all_values: bool,
        growth: Growth | None = None,
    ) -> None:
        check_weights_unchanged(model)
        self._model, self._toolchain = model, toolchain
        scope = Scope(model.opset_imports, custom=toolchain.plugins.operators())
        graph = scope.convert(model.graph, overridden)
        for node in graph.nodes:
            node.precedence = precedences.get(node.index, 0)
        assigner = toolchain.assigner
        if (mask := toolchain.options.padding_mask) is not None:
            # Only the host can count the real tokens without a wait in mid-run.
            skip_padding(graph, mask, packs=assigner.device.is_host and not all_values)
        if all_values:
            values = (scope.values.get(value) for node in model.graph for value in node.outputs)
            graph.outputs += [value for value in values if value is not None and value.constant is None]
        self.output_names = [value.name for value in graph.outputs]
        self._declared = list(graph.input_specs)
        if assigner.device.is_host:
            join_low_bit_products(graph)
        graph = in_float32(graph, assigner)
        if growth is not None:
            graph = with_growth(graph, growth)
            self._declared = list(graph.input_specs)
        self._graph = graph
        describe_rows(graph, graph.input_specs, assigner.takes_row_shapes)
        self._paths = {body: path for path, body in graphs_by_path(graph)}

    def plan(self, path: Path, hints: Hints) -> Plan | NoPlan:
        """A plan with shapes, for runs like the one that `hints` describe."""
        if not self._toolchain.assigner.wants_shapes:
            return NoPlan.FOR_ANY_INPUTS
        try:
            return compile_plan(self._job(path), hints)
        except TooComplex:
            return NoPlan.FOR_ANY_INPUTS

    def general_plan(self, path: Path) -> Plan:
        """The plan that assumes nothing, and so runs on plain kernels."""
        plan = compile_plan(self._job(path), None)
        assert isinstance(plan, Plan)
        return plan

    def check_bodies(self) -> set[str]:
        """Refuse subgraphs that can never run. Returns their operators that always fall back to the CPU."""
        assigner, inner = self._toolchain.assigner, list(nodes_in_bodies(self._graph))
        if problems := [(node, why) for node in inner if (why := assigner.never_runs(node))]:
            raise assigner.refusal(unrunnable_nodes(self._job(())) + problems)
        return {node.operator for node in inner if assigner.always_falls_back(node)}

    def _job(self, path: Path) -> Job:
        check_weights_unchanged(self._model)
        graph = next(graph for graph, own_path in [*self._paths.items()] if own_path == path)
        # What a file declares for a subgraph's inputs is often stale.
        specs = [None] * len(graph.inputs) if path else self._declared
        return Job(graph, specs, self._paths, self._toolchain)
