"""A graph's steps, timed over several runs and linked by the values that they pass on."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import attrs
import onnx_ir as ir

from clika_core._cli.console import track
from clika_core._frontend.files.traversal import graphs_within, nodes_within
from clika_core._plugins.placement import Peaks
from clika_core._runtime.model_graph import ModelGraph
from clika_core._runtime.records import StepProfile
from clika_core._types import ExecutionOptions

SPEED_HEADINGS = ("GFLOP/s", "of peak", "GB/s", "of memory")


@attrs.frozen
class TimedStep:
    """All the calls in a run of one kernel for the same nodes."""

    number: int
    kernel: str
    device: str
    nodes: tuple[str, ...]
    operators: tuple[str, ...]
    #: Inside an If, Loop or Scan, whose own step includes its time.
    nested: bool
    calls: int
    seconds: float
    flops: int
    bytes: int
    #: The time that its operations, and its bytes, would take at the device's measured peaks. 0 if that is not known.
    seconds_at_peak: float = 0
    seconds_at_bandwidth: float = 0

    @property
    def gflop_per_second(self) -> float | None:
        return self._rate(self.flops)

    @property
    def gbyte_per_second(self) -> float | None:
        return self._rate(self.bytes)

    @property
    def share_of_peak(self) -> float | None:
        return self.seconds_at_peak / self.seconds if self.seconds_at_peak and self.seconds else None

    @property
    def share_of_bandwidth(self) -> float | None:
        return self.seconds_at_bandwidth / self.seconds if self.seconds_at_bandwidth and self.seconds else None

    def speeds(self) -> list[str]:
        """The cells under `SPEED_HEADINGS`."""
        figures = self.gflop_per_second, self.share_of_peak, self.gbyte_per_second, self.share_of_bandwidth
        formats = (".1f", ".0%") * 2
        return ["" if figure is None else format(figure, form) for figure, form in zip(figures, formats, strict=True)]

    def against(self, peaks: Peaks) -> TimedStep:
        rate = peaks.operations_per_second[peaks.arithmetic_of(self.kernel)]
        return attrs.evolve(
            self, seconds_at_peak=self.flops / rate, seconds_at_bandwidth=self.bytes / peaks.bytes_per_second
        )

    def _rate(self, amount: int) -> float | None:
        return amount / self.seconds / 1e9 if amount and self.seconds else None


def total_seconds(steps: Sequence[TimedStep]) -> float:
    return sum(step.seconds for step in steps if not step.nested)


def combined(steps: Sequence[TimedStep]) -> TimedStep:
    """The first step, with the time and the work of them all."""
    amounts = "calls", "seconds", "flops", "bytes", "seconds_at_peak", "seconds_at_bandwidth"
    totals: dict[str, Any] = {name: sum(getattr(step, name) for step in steps) for name in amounts}
    return attrs.evolve(steps[0], **totals)


def time_steps(graph: ModelGraph, feeds: dict[str, Any], runs: int) -> list[TimedStep]:
    """In the order in which they first finished, each with the median of its times."""
    graph.run(feeds)
    history: dict[tuple[str, tuple[str, ...]], list[list[StepProfile]]] = defaultdict(list)
    for _ in track(range(runs), "Profiling"):
        graph.run(feeds, options=ExecutionOptions(profile=True))
        calls = defaultdict(list)
        for call in graph.executor.profile or ():
            calls[call.kernel, call.nodes].append(call)
        for key, group in calls.items():
            history[key].append(group)
    devices = {node.name: node.device for node in graph.placement_report()}
    inner = {node.name for body in graphs_within(graph.model.graph)[1:] for node in body}
    return [
        TimedStep(
            number=number,
            kernel=kernel,
            device=next((devices[name] for name in nodes if name in devices), str(graph.device)),
            nodes=nodes,
            operators=groups[-1][0].operators,
            nested=not inner.isdisjoint(nodes),
            calls=len(groups[-1]),
            seconds=statistics.median(sum(call.seconds for call in group) for group in groups),
            flops=sum(call.flops for call in groups[-1]),
            bytes=sum(call.bytes for call in groups[-1]),
        )
        for number, ((kernel, nodes), groups) in enumerate(history.items(), 1)
    ]


def sources_of(steps: Sequence[TimedStep], graph: ir.Graph) -> dict[int, set[int]]:
    """For each step that is not nested, by number, the earlier ones whose results it reads."""
    sources: dict[int, set[int]] = {step.number: set() for step in steps if not step.nested}
    computing = defaultdict(list)
    for step in steps:
        for name in () if step.nested else step.nodes:
            computing[name].append(step.number)
    origins: dict[ir.Value | None, set[int]] = {}
    for node in graph:
        found = set().union(*(origins.get(value, ()) for inner in nodes_within(node) for value in inner.inputs))
        # A node without a step is a view, which passes its sources on, or a size, which is known beforehand.
        if node.op_type in ("Shape", "Size") and node.name not in computing:
            found = set()
        for number in computing.get(node.name or "", ()):
            sources[number] |= {source for source in found if source < number}
            # A Concat may count as part of one step, while later ones write its other parts.
            found = {number} | {source for source in found if source > number}
        origins.update(dict.fromkeys(node.outputs, found))
    return sources
