"""Where each node of a finalized graph runs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import attrs

from clika_core._ir.plan import Summary
from clika_core._printable import printable


@attrs.frozen
class NodePlacement:
    """`reason` says why the node fell back, to the CPU or to a slower kernel."""

    name: str
    op_type: str
    device: str
    kernel: str
    reason: str = ""


@attrs.frozen
class Transfer:
    value: str
    source: str
    destination: str


@attrs.frozen
class PlacementReport:
    """One entry for each node, and the copies between devices inside a run. It prints as a table."""

    nodes: Sequence[NodePlacement]
    transfers: Sequence[Transfer]
    #: How many runs of consecutive steps there are, each on one device.
    partitions: int

    def __iter__(self) -> Iterator[NodePlacement]:
        return iter(self.nodes)

    def __str__(self) -> str:
        cells = ([*map(printable, attrs.astuple(node))] for node in self.nodes)
        rows = [["node", "operator", "device", "kernel", "reason"], *cells]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        lines += [f"transfer {printable(move.value)}: {move.source} -> {move.destination}" for move in self.transfers]
        return "\n".join(lines)


def report_of(summary: Summary, nodes: Iterable[tuple[str, str]], device: str) -> PlacementReport:
    """`nodes` has the name and the operator of each node of the model."""
    folded = device, "folded", ""
    placements = [NodePlacement(*node, *summary.placements.get(index, folded)) for index, node in enumerate(nodes)]
    return PlacementReport(placements, [Transfer(*transfer) for transfer in summary.transfers], summary.partitions)
