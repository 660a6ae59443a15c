"""A finalized graph on one device."""

from __future__ import annotations

import contextlib
import copy
import functools
import threading
import warnings
from collections.abc import Mapping
from typing import Any

import attrs
import onnx_ir as ir
from numpy import ndarray

from clika_core import _forking
from clika_core._compiler.assignment import Assigner
from clika_core._compiler.empty_rows import describe_rows
from clika_core._compiler.flat import Scope
from clika_core._compiler.half.placement import in_float32
from clika_core._compiler.low_bit import join_low_bit_products
from clika_core._errors import invalid
from clika_core._frontend.files.weights import check_weights_unchanged
from clika_core._ir.nodes import Node
from clika_core._plugins.partitions import StepTime
from clika_core._plugins.placement import Device, Stream
from clika_core._plugins.registry import installed
from clika_core._runtime import budget, records, tensors
from clika_core._runtime.assembly import Workshop
from clika_core._runtime.feeds import Interface
from clika_core._runtime.reports import NodePlacement, PlacementReport
from clika_core._runtime.session import Session
from clika_core._runtime.threads import available_cpus
from clika_core._runtime.weights import WeightStore
from clika_core._types import CompileOptions, ExecutionOptions

MAX_VARIANTS = 8


class Engine:
    """The plans of one model on one device, and the way of a run through them."""

    def __init__(
        self, model: ir.Model, options: CompileOptions, device: Device, stream: Stream | None, ranks: Mapping[int, int]
    ) -> None:
        registry = installed()
        assigner = Assigner(registry, device, options)
        weights = {place: WeightStore(place, registry.packers(place.backend)) for place in (device, assigner.host)}
        options = attrs.evolve(options, threads=options.threads or available_cpus())
        self._model = model
        self._workshop = Workshop(assigner, options, weights, functools.partial(check_weights_unchanged, model))
        self.device, self.stream = device, stream
        self.interface = Interface(model.graph)
        self._names = self.interface.input_names
        self._plain = device == assigner.host and all(s.kind == "tensor" for s in self.interface.inputs)
        self._plain &= all(spec.dtype != object for spec in self.interface.inputs) and not options.memory_limit
        self.local = threading.local()
        self._after_fork()
        _forking.watch(self)
        if fallbacks := sorted({node.operator for node in self.rank(ranks)}):
            warnings.warn(f"{device} lacks {', '.join(fallbacks)}: these run on the CPU", RuntimeWarning, stacklevel=4)

    def _after_fork(self) -> None:
        #: One entry for each call in progress.
        self.running: list[None] = []

    def on_stream(self, stream: Stream | None) -> Engine:
        """The same plans and weights, serving on another stream of the device."""
        twin = copy.copy(self)
        twin.stream = stream
        twin._after_fork()
        _forking.watch(twin)
        return twin

    def release(self, successor: Engine | None) -> None:
        """Free the weights now, unless the successor shares them: a compiler's leftover cycles may refer to them."""
        if successor is None or successor._workshop is not self._workshop:
            for store in self._workshop.weights.values():
                store.clear()

    def rank(self, ranks: Mapping[int, int]) -> list[Node]:
        """Plan anew, with these ranks. Returns the nodes that fall back to the CPU."""
        session = self._new_session(frozenset(), False, ranks)
        samples = self._workshop.options.sample_inputs
        with self.device.activate(self.stream):
            given = None if samples is None else self.interface.accept(samples, self.device)
            fallbacks = session.prepare(None if given is None else [given[name] for name in self._names])
        self._session, self.ranks = session, dict(ranks)
        self._variants: dict[tuple[frozenset[str], bool], Session] = {}
        return fallbacks

    def run(self, inputs: Any, bound: Any, options: ExecutionOptions | None) -> list[Any]:
        if self._plain and bound is None and options is None:
            # Arrays of shapes and types that were served before need no second check, and new ones only a quick one.
            given = [*map(inputs.get, self._names)] if type(inputs) is dict else inputs
            if type(given) is list and len(given) == len(inputs):
                session = self._session
                key = tuple([(x.shape, x.dtype) if type(x) is ndarray else None for x in given])
                if (route := session.routes.get(key)) is not None or self.interface.fits(key):
                    return session.run(given, None, route)
        limit = self._workshop.options.memory_limit
        with self.device.activate(self.stream), budget.limited(limit) if limit else contextlib.nullcontext():
            return self._run_checked(inputs, bound, options)

    def _run_checked(self, inputs: Any, bound: Any, options: ExecutionOptions | None) -> list[Any]:
        named = self.interface.accept(inputs, self.device)
        given = list(named.values())
        stays = any(map(tensors.is_on_device, given))
        place = functools.partial(tensors.to_device if stays else tensors.to_host, device=self.device)
        if bound is not None:
            # An input that had to be converted is a copy, and the caller's own array must not be written either.
            originals = inputs.values() if isinstance(inputs, Mapping) else inputs
            read = given + [x for x in originals if isinstance(x, ndarray) and not x.dtype.isnative]
            bound = tensors.BoundOutputs(self.interface.buffers(bound), self.interface.output_names, read, self.device)
        overridden = frozenset(self.interface.defaulted.intersection(named))
        if options is None:
            results = self._variant(overridden, False).run(given, None)
        else:
            results = self._run_recorded(named, overridden, options)
        return place(results) if bound is None else bound.fill(results, place)

    def _run_recorded(self, named: dict[str, Any], overridden: frozenset[str], options: ExecutionOptions) -> list[Any]:
        if not isinstance(options, ExecutionOptions):
            raise invalid(f"options must be ExecutionOptions, found {type(options).__name__}")
        session = self._variant(overridden, bool(options.dump_minmax))
        times: list[StepTime] | None = [] if options.profile or options.trace else None
        outer, self.local.options = getattr(self.local, "options", None), options
        try:
            results = session.run(list(named.values()), times)
        finally:
            self.local.options = outer
        if options.profile:
            self.local.profile = records.profile_of(times or ())
        if options.trace:
            self.local.trace = records.trace_of(times or ())
            records.write(self.local.trace, options.trace)
        if options.dump_minmax:
            values = named | {value.name: x for value, x in zip(session.graph.outputs, results, strict=True)}
            self.local.minmax = records.ranges_of({n: tensors.to_host(x, self.device) for n, x in values.items()})
            records.write(self.local.minmax, options.dump_minmax)
        return results[: len(self.interface.outputs)]

    def _variant(self, overridden: frozenset[str], all_values: bool) -> Session:
        if not overridden and not all_values:
            return self._session
        key = overridden, all_values
        if (session := self._variants.get(key)) is None:
            if len(self._variants) >= MAX_VARIANTS:
                self._variants.clear()
            session = self._variants[key] = self._new_session(overridden, all_values, self.ranks)
        return session

    def _new_session(self, overridden: frozenset[str], all_values: bool, ranks: Mapping[int, int]) -> Session:
        scope = Scope(self._model.opset_imports)
        graph = scope.convert(self._model.graph, overridden)
        for node in graph.nodes:
            node.precedence = ranks.get(node.index, 0)
        if all_values:
            values = (scope.values.get(value) for node in self._model.graph for value in node.outputs)
            graph.outputs += [value for value in values if value is not None and value.constant is None]
        if self.device.is_host:
            join_low_bit_products(graph)
        graph = in_float32(graph, self._workshop.assigner)
        describe_rows(graph, graph.input_specs, self._workshop.assigner.takes_row_shapes)
        return Session(graph, [self.interface.declared[value.name] for value in graph.inputs], self._workshop)

    def placement_report(self) -> PlacementReport:
        with self.device.activate(self.stream):
            plan = self._session.plan
        nodes = []
        for index, node in enumerate(self._model.graph):
            placed = plan.placements.get(index) or NodePlacement("", "", str(self.device), "folded")
            nodes.append(attrs.evolve(placed, name=node.name or "", op_type=node.op_type))
        return PlacementReport(nodes, plan.transfers, plan.partitions)
