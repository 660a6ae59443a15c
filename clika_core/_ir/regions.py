"""Regions: If, Loop and Scan nodes whose bodies have known shapes, and so can be compiled with their neighbours.

A region's node has no subgraphs. Its inputs are all the outer values that it reads, and are named here by position.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import attrs

from clika_core._ir.dims import Dim
from clika_core._ir.nodes import Node, Value

#: The key of a node's `resolved` under which its region lies.
REGION = "region"


@attrs.frozen
class Body:
    """Nodes in execution order, all of whose values have a known type and symbolic shape."""

    nodes: Sequence[Node]
    outputs: Sequence[Value]
    #: The values that stand for inputs of the region's node, with the position of each.
    captured: Mapping[Value, int]


@attrs.frozen
class Choice:
    """An If. Its first input is the condition."""

    then: Body
    otherwise: Body


@attrs.frozen
class Along:
    """The axis on which a tensor has one row for each trip."""

    axis: int = 0
    backwards: bool = False


@attrs.frozen
class Repetition:
    """A Loop or a Scan.

    The body gives the next carried values, then a row for each of `stacked`, then whether to go on if it `may_exit`.
    The node gives the last carried values, then the stacks of rows.
    """

    body: Body
    #: Values of the body, each with the position of the input that it starts from or is a row of.
    carried: Mapping[Value, int]
    scanned: Mapping[Value, tuple[int, Along]]
    stacked: Sequence[Along]
    #: The number of trips, if it is known before the first one. If not, the stacks grow as they fill.
    trips: Dim | None
    counter: Value | None = None
    #: The positions of the inputs with the most trips to take, and with whether to take the first.
    limit: int | None = None
    condition: int | None = None
    may_exit: bool = False


def region_of(node: Node) -> Choice | Repetition | None:
    region = node.resolved.get(REGION) if node.resolved else None
    return region if isinstance(region, Choice | Repetition) else None


def growing_stacks(node: Node) -> Sequence[Value | None]:
    """The outputs whose shapes are only the room that they start with."""
    region = region_of(node)
    return node.outputs[len(region.carried) :] if isinstance(region, Repetition) and region.trips is None else ()
