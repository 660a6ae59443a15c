"""Decides who computes each node: a kernel or a partition compiler, on the device or on the CPU."""

from __future__ import annotations

import copy
from collections.abc import Mapping

import attrs

from clika_core._compiler import schemas
from clika_core._compiler.regions.draft import MAX_BODY_BYTES, RegionTarget
from clika_core._compiler.shape_rules import rule_of
from clika_core._errors import ClikaError, unsupported
from clika_core._ir.graph import FlatGraph
from clika_core._ir.growth import APPENDING
from clika_core._ir.nodes import Node
from clika_core._ir.regions import region_of
from clika_core._plugins.kernels import Kernel
from clika_core._plugins.partitions import PartitionCompiler
from clika_core._plugins.placement import Device
from clika_core._plugins.registry import Registry
from clika_core._types import CompileOptions


@attrs.frozen
class Assignment:
    """`reason` says why the node is not where it would be best off. Without a `worker`, it cannot run at all."""

    device: Device
    worker: Kernel | PartitionCompiler | None
    reason: str = ""
    #: Whether a compiler took it first, and failed.
    is_vetoed: bool = False


class Assigner:
    """Holds what the plugins offered at finalize, so that a later plan fires no hook."""

    def __init__(self, registry: Registry, device: Device, options: CompileOptions) -> None:
        self.device = device
        self.host = registry.devices("cpu")[0]
        self.falls_back = options.cpu_fallback and device != self.host
        places = dict.fromkeys((device, self.host))
        self._kernels = {place: registry.kernels(place.backend) for place in places}
        self._compilers = {
            place: registry.compilers(place.backend) if options.jit or place != self.host else [] for place in places
        }
        self._memory_limit = options.memory_limit
        self._bodies: dict[tuple[object, ...], FlatGraph | None] = {}
        #: By a node's index and the name of a compiler that failed on it, the reason.
        self.vetoes: Mapping[tuple[int, str], str] = {}
        kernels = (kernel for overloads in self._kernels[self.host].values() for kernel in overloads)
        #: Whether anyone has a use for shapes: to compile, to hold a limit, or to check a plugin's kernels.
        self.wants_shapes = (
            any(self._compilers.values())
            or device != self.host
            or options.memory_limit is not None
            or not all(map(registry.is_built_in, kernels))
        )

    def vetoing(self, vetoes: Mapping[tuple[int, str], str]) -> Assigner:
        """An assigner that keeps these nodes from these compilers too."""
        stricter = copy.copy(self)
        stricter.vetoes = {**self.vetoes, **vetoes}
        return stricter

    @property
    def regions(self) -> RegionTarget | None:
        """The device's first compiler that asks for regions. A body that may never run gets half of a memory limit."""
        compilers = [compiler for compiler in self._compilers[self.device] if compiler.regions]
        if not compilers:
            return None
        first = max(compilers, key=lambda compiler: compiler.priority)
        room = MAX_BODY_BYTES if self._memory_limit is None else min(self._memory_limit // 2, MAX_BODY_BYTES)
        return RegionTarget(
            lambda node: self._on(self.device, node).worker is first, room, half_weights=first.half_weights
        )

    def assign(self, node: Node) -> Assignment:
        first = self._on(self.device, node)
        # The host would append to its own copy of a state's caches.
        if first.worker is not None or not self.falls_back or node.operator == f"clika.{APPENDING}":
            return first
        second = self._on(self.host, node)
        return second if second.worker is None else attrs.evolve(first, device=second.device, worker=second.worker)

    def expansion(self, origin: Node, node: Node, *, to_stay_on_device: bool = True) -> FlatGraph | None:
        """The function body of a node that the device, or else the CPU too, cannot compute as it is."""
        places = (self.device,) if to_stay_on_device else (self.device, self.host)
        if not schemas.has_function_body(node) or any(self._on(place, node).worker for place in places):
            return None
        key = (origin, *(value and (value.dtype, value.shape) for value in node.inputs))
        if key not in self._bodies:
            self._bodies[key] = schemas.function_body(node)
        return self._bodies[key]

    def takes_row_shapes(self, node: Node) -> bool:
        """Whether the kernel for a Loop or Scan has the keywords that describe its rows."""
        worker = self.assign(node).worker
        return isinstance(worker, Kernel) and "row_shapes" in worker.keywords

    def never_runs(self, node: Node) -> str | None:
        """Why nobody would take the node whatever its inputs turn out to be, if that is so."""
        return self._refusal_by_all(node, (self.device, self.host) if self.falls_back else (self.device,))

    def always_falls_back(self, node: Node) -> bool:
        return self.falls_back and self._refusal_by_all(node, (self.device,)) is not None

    def _refusal_by_all(self, node: Node, places: tuple[Device, ...]) -> str | None:
        kernels = [kernel for place in places for kernel in self._kernels[place].get(node.operator, ())]
        reasons = [kernel.refusal(node) for kernel in kernels]
        may_compile = rule_of(node) is not None and self.device != self.host and self._compilers[self.device]
        if None in reasons or may_compile or (not kernels and schemas.has_function_body(node)):
            return None
        return reasons[-1] if reasons else "no kernel"

    def refusal(self, problems: list[tuple[Node, str]]) -> ClikaError:
        """One error for all the nodes that nobody takes."""
        groups: dict[tuple[str, str], list[Node]] = {}
        for node, reason in problems:
            groups.setdefault((node.operator, reason), []).append(node)
        listed = "; ".join(
            f"{operator} ({reason}, at node {nodes[0].name!r}{f' and {len(nodes) - 1} more' if nodes[1:] else ''})"
            for (operator, reason), nodes in sorted(groups.items())
        )
        alone = self.device != self.host and not self.falls_back
        return unsupported(f"unsupported on {self.device}{' with cpu_fallback off' if alone else ''}: {listed}")

    def _on(self, device: Device, node: Node) -> Assignment:
        workers: list[Kernel | PartitionCompiler] = [*self._kernels[device].get(node.operator, ())]
        reasons: list[str] = []
        veto = ""
        for worker in sorted(workers + self._compilers[device], key=lambda worker: -worker.priority):
            if isinstance(worker, Kernel):
                reason = worker.refusal(node)
            elif (node.index, worker.name) in self.vetoes:
                reason = veto = self.vetoes[node.index, worker.name]
            elif region_of(node) and not worker.regions:
                continue
            elif node.resolved is None and not (worker.unshaped and _inputs_are_known(node)):
                reason = "no kernel" if not workers else "its shapes are not known before the run"
            else:
                reason = worker.declines(node, device)
            if reason is None:
                return Assignment(device, worker, veto or (reasons[0] if reasons else ""), bool(veto))
            reasons.append(reason)
        return Assignment(device, None, veto or (reasons[-1] if reasons else "no kernel"), bool(veto))


def _inputs_are_known(node: Node) -> bool:
    return all(value is None or (value.dtype is not None and value.shape is not None) for value in node.inputs)
