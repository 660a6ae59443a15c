"""Serves one graph or subgraph: finds the plan whose assumptions a run meets, or makes one."""

from __future__ import annotations

import contextlib
import threading
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from clika_core import _forking
from clika_core._compiler.tracing import Tracer
from clika_core._errors import ClikaError, invalid
from clika_core._ir.dims import TooComplex
from clika_core._ir.graph import FlatGraph, nodes_in_bodies
from clika_core._ir.nodes import Node, Value
from clika_core._ir.observation import Observation, observe
from clika_core._plugins.partitions import StepTime
from clika_core._runtime import tensors
from clika_core._runtime.assembly import Assembly, BodyBinder, Workshop
from clika_core._runtime.plan import Plan, Runner
from clika_core._runtime.steps import Misfit, Miss, Run
from clika_core._types import TensorSpec
from clika_core.ops._context import Context

# Past this many plans, or attempts in one run, the plan that assumes nothing takes over.
MAX_PLANS = 16
MAX_ATTEMPTS = 6
MAX_SIGNATURES = 256

Route = tuple[Runner, Mapping[str, int], Plan]


class PlanningWarning(RuntimeWarning):
    """A backend failed to compile a graph, which runs on plain kernels instead."""


class _NeedsInputs(Exception):
    """Whether the device takes every node depends on the inputs of the first run."""


class Session:
    def __init__(self, graph: FlatGraph, specs: Sequence[TensorSpec | None], workshop: Workshop) -> None:
        self.graph, self._specs, self._workshop = graph, specs, workshop
        self.device = workshop.assigner.device
        self._plans: list[Plan] = []
        self._general: Plan | None = None
        self._bodies: dict[FlatGraph, Session] = {}
        #: By the inputs' shapes and types.
        self.routes: dict[tuple[Any, ...], Route] = {}
        self._after_fork()
        _forking.watch(self)

    def _after_fork(self) -> None:
        self._lock = threading.RLock()

    @property
    def plan(self) -> Plan:
        """The plan that served last."""
        return self._plans[0] if self._plans else self._general_plan()

    def prepare(self, samples: Sequence[Any] | None) -> list[Node]:
        """Plan ahead of any run, and refuse what can never run. Returns the nodes that fall back to the CPU."""
        assigner, inner = self._workshop.assigner, list(nodes_in_bodies(self.graph))
        if problems := [(node, why) for node in inner if (why := assigner.never_runs(node))]:
            raise assigner.refusal(self._assemble({}, general=True).problems + problems)
        fallbacks = [node for node in inner if assigner.always_falls_back(node)]
        with contextlib.suppress(_NeedsInputs):
            plan = self._new_plan({} if samples is None else self._sight(samples)) or self._general_plan()
            fallbacks += plan.fallbacks
        return fallbacks

    def run(self, inputs: Sequence[Any], times: list[StepTime] | None, route: Route | None = None) -> list[Any]:
        route = route or self.routes.get(signature(inputs))
        if route is None:
            return self._search(inputs, times, {}, None)
        try:
            return route[0](inputs, route[1], times)
        except Miss as miss:
            return self._search(inputs, times, dict(miss.sightings), route[2])

    def _search(
        self, inputs: Sequence[Any], times: list[StepTime] | None, hints: dict[Value, Observation], failed: Plan | None
    ) -> list[Any]:
        tried, attempts = {failed}, 0
        while attempts < MAX_ATTEMPTS:
            with self._lock:
                plan = next((plan for plan in self._plans if plan not in tried), None)
                if plan is None:
                    attempts += 1
                    plan = self._new_plan(self._sight(inputs) | hints) if len(self._plans) < MAX_PLANS else None
            if plan is None:
                break
            tried.add(plan)
            seen = plan.provisional
            try:
                sizes = (
                    plan.admit(inputs)
                    if seen is None or all(("inputs", i) in seen for i in range(len(inputs)))
                    else None
                )
                if sizes is not None:
                    return self._serve(plan, inputs, sizes, times)
            except Misfit:
                break
            except Miss as miss:
                hints |= miss.sightings
            if seen is not None:
                with self._lock:
                    self._plans = [other for other in self._plans if other is not plan]
        return self._serve(self._general_plan(), inputs, {}, times)

    def _serve(
        self, plan: Plan, inputs: Sequence[Any], sizes: Mapping[str, int], times: list[StepTime] | None
    ) -> list[Any]:
        runner = plan.runner(len(inputs))
        recorded: list[StepTime] | None = None if times is None else []  # An attempt that misses leaves no record.
        outputs = runner(inputs, sizes, recorded)
        if times is not None:
            times += recorded or ()
        with self._lock:
            if len(self.routes) >= MAX_SIGNATURES:
                self.routes.clear()
            self.routes[signature(inputs)] = runner, sizes, plan
            self._plans.sort(key=lambda other: other is not plan)
        return outputs

    @_forking.postponed()
    def _new_plan(self, hints: Mapping[Value, Observation]) -> Plan | None:
        """None leaves the run to the general plan."""
        if not self._workshop.assigner.compiles:
            return None
        context = Context()
        try:
            assembly = self._assemble(hints, context=context)
        except TooComplex:
            return self._give_up()
        except ClikaError:
            # The error is certain only if it rests on no guess.
            if not any(context.stages.values()) and (hints or not context.guards):
                raise
            return None
        if assembly.problems:
            assigner = self._workshop.assigner
            if context.wants_hints and not hints and not any(assigner.never_runs(n) for n, _ in assembly.problems):
                raise _NeedsInputs
            raise assigner.refusal(assembly.problems)
        try:
            plan = assembly.build()
        except (ClikaError, MemoryError):
            raise
        except TooComplex:
            return self._give_up()
        except Exception as error:
            message = f"compiling failed, so plain kernels run instead: {type(error).__name__}: {error}"
            warnings.warn(message, PlanningWarning, stacklevel=2)
            return self._give_up()
        plan.provisional = set(hints) if context.wants_hints else None
        self._plans.insert(0, plan)
        return plan

    def _give_up(self) -> Plan:
        self._plans = [self._general_plan()] * MAX_PLANS
        return self._plans[0]

    def _general_plan(self) -> Plan:
        with self._lock:
            if self._general is None:
                with _forking.postponed():
                    assembly = self._assemble({}, general=True)
                    if assembly.problems:
                        raise self._workshop.assigner.refusal(assembly.problems)
                    self._general = assembly.build()
            return self._general

    def _assemble(
        self, hints: Mapping[Value, Observation], *, general: bool = False, context: Context | None = None
    ) -> Assembly:
        """A function body that the device cannot take in full is no gain: its node falls back, or is refused, whole."""
        self._workshop.check_file()
        whole: set[int] = set()

        def expand(origin: Node, node: Node) -> FlatGraph | None:
            return self._workshop.assigner.expansion(origin, node, to_stay_on_device=node.index not in whole)

        while True:
            regions = self._workshop.assigner.regions
            tracer = Tracer(context or Context(), hints, expand, types_only=general, regions=regions)
            trace = tracer.trace(self.graph, self._specs)
            assembly = Assembly(trace, self._workshop, self._body_binder)
            stranded = {node.index for node in (*assembly.fallbacks, *dict(assembly.problems))} & trace.expanded
            if stranded <= whole:
                return assembly
            whole |= stranded

    def _body_binder(self, body: FlatGraph) -> BodyBinder:
        if body not in self._bodies:
            self._bodies[body] = Session(body, [None] * len(body.inputs), self._workshop)
        session = self._bodies[body]
        return lambda captured, run: Body(session, captured, run)

    def _sight(self, inputs: Sequence[Any]) -> dict[Value, Observation]:
        return {("inputs", i): observe(x) for i, x in enumerate(inputs)}


class Body:
    """A subgraph as a control-flow kernel sees it: a function of its inputs, with the outer values bound."""

    def __init__(self, session: Session, captured: Sequence[Any], run: Run) -> None:
        self._session, self._captured, self._times = session, captured, run.times
        self.input_specs = session.graph.input_specs
        self.output_specs = session.graph.output_specs

    def __call__(self, *inputs: Any) -> list[Any]:
        expected = len(self._session.graph.inputs) - len(self._captured)
        if len(inputs) != expected:
            raise invalid(f"its subgraph takes {expected} inputs, but gets {len(inputs)}")
        arrays = (np.asarray(x) if isinstance(x, np.generic) else x for x in inputs)
        outputs = self._session.run([*arrays, *self._captured], self._times)
        device = self._session.device
        return outputs if device.is_host else tensors.to_host(outputs, device)


def signature(inputs: Sequence[Any]) -> tuple[Any, ...]:
    return tuple([(x.shape, x.dtype) if hasattr(x, "shape") else None for x in inputs])
