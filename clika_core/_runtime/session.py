"""Serves one graph or subgraph: finds the plan whose assumptions a run meets, or has one compiled."""

from __future__ import annotations

import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from clika_core import _forking
from clika_core._ir.graph import INPUTS, Path
from clika_core._ir.observation import Observation, observe
from clika_core._ir.plan import KeptPlans, NoPlan, Plan
from clika_core._runtime.admission import NeedsPlainKernels, WrongPlan
from clika_core._runtime.loaded_plan import LoadedPlan, Times
from clika_core._stopping import Grace, holding

MAX_PLANS = 16
#: After so many new plans in one run, the general plan finishes it.
MAX_ATTEMPTS = 6
MAX_ROUTES = 256
#: What is left of each plan's count of uses after an eviction.
FADING = 0.8
#: The most time that a graph may spend, in a row, on compiling plans that evict others. Runs on the general plan
#: earn it back, so inputs that never repeat cost at most twice what plain kernels do.
CHURN_SECONDS = 10.0

Hints = dict[Path, Observation]
Signature = tuple[Any, ...]


class Route:
    """The plan that served inputs of some shapes and types, and the values that they give its symbols."""

    __slots__ = ("_output_forms", "plan", "sizes")

    def __init__(self, plan: LoadedPlan, sizes: Mapping[str, int]) -> None:
        self.plan, self.sizes = plan, sizes
        self._output_forms: list[tuple[Any, Any] | None] | None = None

    def output_forms(self) -> list[tuple[Any, Any] | None]:
        """The shape and type of each output, where those are known before the run."""
        if self._output_forms is None:
            self._output_forms = self.plan.output_forms(self.sizes)
        return self._output_forms


class PlanSource(Protocol):
    """Compiles, loads and stores the plans of one graph."""

    def compile(self, hints: Hints) -> Plan | NoPlan: ...

    def compile_general(self) -> Plan: ...

    def load(self, plan: Plan) -> LoadedPlan: ...

    def keep(self, plans: KeptPlans) -> None: ...


class Session:
    def __init__(self, source: PlanSource, stored: KeptPlans) -> None:
        self._source = source
        self._plans: list[LoadedPlan] = []
        #: Stored plans, which are loaded when those before them do not fit.
        self._waiting, self._stored_general = [*stored.plans[:MAX_PLANS]], stored.general
        self._general: LoadedPlan | None = None
        self._only_general = stored.only_general
        #: Compiled here, and to be stored once they have served.
        self._unsaved: set[LoadedPlan] = set()
        self._churn_allowance = CHURN_SECONDS
        self._grace = Grace()
        self.routes: dict[Signature, Route] = {}
        self._after_fork()
        _forking.watch(self)

    def _after_fork(self) -> None:
        self._lock = threading.RLock()

    def latest_plan(self) -> Plan:
        """The plan that served last, or else the one that the next run tries first."""
        with self._lock:
            return (self._next_plan(()) or self._general_plan()).plan

    def kept(self) -> KeptPlans:
        with self._lock:
            plans = (*(loaded.plan for loaded in self._plans), *self._waiting)
            return KeptPlans(plans, self._general.plan if self._general else self._stored_general, self._only_general)

    def prepare(self, samples: Sequence[Any] | None) -> Plan | None:
        """Plan ahead of any run, and refuse what can never run. None if that depends on the first run's inputs."""
        outcome = self._next_plan(()) or self._new_plan(_hints_of(samples or ()))
        if outcome is NoPlan.BEFORE_A_RUN:
            return None
        plan = self._general_plan() if isinstance(outcome, NoPlan) else outcome
        self._unsaved.discard(plan)  # It is stored with the model.
        return plan.plan

    def route_for(self, inputs: Sequence[Any]) -> Route | None:
        """None leaves the inputs to a search among the plans."""
        key = signature(inputs)
        return self.routes.get(key) or self.quick_route(inputs, key)

    def quick_route(self, inputs: Sequence[Any], key: Signature) -> Route | None:
        """For arrays that nobody has checked yet: a route by the last plan, if that plan itself checks them in full."""
        plan = next(iter(self._plans), None)
        if plan is None or plan in self._unsaved or not plan.checks_all_of(inputs):
            return None
        try:
            sizes = plan.admit(inputs)
        except NeedsPlainKernels:
            return None
        return None if sizes is None else self._remember(key, Route(plan, sizes))

    def run(self, inputs: Sequence[Any], times: Times, route: Route | None = None, buffers: Any = None) -> list[Any]:
        """Only a known route writes into `buffers`."""
        route = route or self.route_for(inputs)
        if route is None:
            return self._search(inputs, times, {}, None)
        recorded = len(times) if times else 0
        try:
            return route.plan.run(inputs, route.sizes, times, buffers)
        except WrongPlan as wrong:
            hints = dict(wrong.observations)
        if times:
            del times[recorded:]
        return self._search(inputs, times, hints, route.plan)

    def _search(self, inputs: Sequence[Any], times: Times, hints: Hints, failed: LoadedPlan | None) -> list[Any]:
        tried, attempts = {failed}, 0
        while attempts < MAX_ATTEMPTS:
            with holding(self._lock):
                plan: LoadedPlan | NoPlan | None = self._next_plan(tried)
                if plan is None and (len(self._plans) < MAX_PLANS or self._churn_allowance > 0):
                    attempts += 1
                    plan = self._new_plan(_hints_of(inputs) | hints)
            if plan is None:
                return self._serve_while_churning(inputs, times)
            if isinstance(plan, NoPlan):
                break
            tried.add(plan)
            is_provisional = plan.hinted is not None
            try:
                if (sizes := plan.admit(inputs)) is not None:
                    return self._serve(Route(plan, sizes), inputs, times)
            except NeedsPlainKernels:
                break
            except WrongPlan as wrong:
                hints |= wrong.observations
            if is_provisional:
                self._drop(plan)
        return self._serve(Route(self._general_plan(), {}), inputs, times)

    def _serve(self, route: Route, inputs: Sequence[Any], times: Times) -> list[Any]:
        plan = route.plan
        recorded: Times = None if times is None else []  # An attempt that fails leaves no record.
        outputs = plan.run(inputs, route.sizes, recorded)
        if times is not None:
            times += recorded or ()
        with holding(self._lock):
            is_general = plan is self._general
            if is_general or plan in self._plans:
                self._remember(signature(inputs), route)
            self._plans = sorted(self._plans, key=lambda other: other is not plan)
            is_new = plan in self._unsaved
            self._unsaved.discard(plan)
        if is_new:
            self._source.keep(KeptPlans((), plan.plan, self._only_general) if is_general else KeptPlans((plan.plan,)))
        return outputs

    def _serve_while_churning(self, inputs: Sequence[Any], times: Times) -> list[Any]:
        """No route is kept, so that these inputs get a plan of their own once that pays."""
        plan, start = self._general_plan(), time.perf_counter()
        outputs = plan.run(inputs, {}, times)
        self._churn_allowance = min(self._churn_allowance + time.perf_counter() - start, CHURN_SECONDS)
        return outputs

    def _remember(self, key: Signature, route: Route) -> Route:
        if len(self.routes) >= MAX_ROUTES:
            self.routes.clear()
        self.routes[key] = route
        return route

    def _next_plan(self, tried: Any) -> LoadedPlan | None:
        if (plan := next((plan for plan in self._plans if plan not in tried), None)) is None and self._waiting:
            plan = self._source.load(self._waiting[0])
            self._plans, self._waiting = [*self._plans, plan], self._waiting[1:]
        return plan

    @_forking.postponed()
    def _new_plan(self, hints: Hints) -> LoadedPlan | NoPlan:
        start = time.perf_counter()
        with self._grace.attempt():
            outcome = NoPlan.FOR_ANY_INPUTS if self._only_general else self._source.compile(hints)
        if isinstance(outcome, NoPlan):
            self._only_general = outcome is NoPlan.FOR_ANY_INPUTS
            return outcome
        plan = self._source.load(outcome)
        if len(self._plans) >= MAX_PLANS:
            self._evict_least_used()
            self._churn_allowance -= time.perf_counter() - start
        self._plans = [plan, *self._plans]
        self._unsaved.add(plan)
        return plan

    def _evict_least_used(self) -> None:
        """Of equals, the one that served longest ago. Counts fade, so that an old favourite does not stay for ever."""
        self._drop(min(reversed(self._plans), key=lambda plan: plan.uses))
        for plan in self._plans:
            plan.uses *= FADING

    def _drop(self, plan: LoadedPlan) -> None:
        with holding(self._lock):
            self._plans = [other for other in self._plans if other is not plan]
            self.routes = {key: route for key, route in self.routes.copy().items() if route.plan is not plan}
            self._unsaved.discard(plan)

    def _general_plan(self) -> LoadedPlan:
        with holding(self._lock):
            if self._general is None:
                with _forking.postponed(), self._grace.attempt():
                    self._general = self._source.load(self._stored_general or self._source.compile_general())
                if self._stored_general is None:
                    self._unsaved.add(self._general)
            return self._general


def signature(inputs: Sequence[Any]) -> Signature:
    return tuple([(x.shape, x.dtype) if hasattr(x, "shape") else None for x in inputs])


def _hints_of(inputs: Sequence[Any]) -> Hints:
    return {(INPUTS, position): observe(value) for position, value in enumerate(inputs)}
