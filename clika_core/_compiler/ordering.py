"""Orders a trace's nodes so that those of one worker run together, and drops those that nobody needs."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Hashable
from typing import Protocol, TypeVar

from clika_core._compiler.tracing import Trace
from clika_core._ir import dims
from clika_core._ir.dims import Dim, Sym
from clika_core._ir.nodes import Node, Value, sizes_in


class Schedulable(Protocol):
    @property
    def precedence(self) -> int: ...


Work = TypeVar("Work", bound=Schedulable)


def dependencies(trace: Trace) -> dict[Node, set[Node]]:
    """For each live node, in order, the nodes that give it a value or one of its symbols."""
    binders = list(trace.stages)
    producers: dict[Value, Node] = {}
    known: dict[Dim, set[Node]] = {}
    needs: dict[Node, set[Node]] = {}

    def binders_of(dim: Sym) -> set[Node]:
        if dim not in known:
            stages = (binders[trace.context.stages[name]] for name in dims.symbols_of(dim))
            known[dim] = {binder for binder in stages if binder is not None}
        return known[dim]

    for node in trace.nodes:
        read = [value for value in (*node.inputs, *node.captures) if value is not None]
        written = [value for value in node.outputs if value is not None]
        before = {producers[value] for value in read if value in producers}
        if len(binders) > 1:
            sizes = (dim for value in read + written for dim in sizes_in(value) if isinstance(dim, Sym))
            before.update(binder for dim in sizes for binder in binders_of(dim) if binder in needs)
        needs[node] = before
        producers.update(dict.fromkeys(written, node))

    # A binder stays even if its result is unused: the plan may rest on a guard that it checks.
    live = {producers[value] for value in trace.outputs if value in producers} | {node for node in binders if node}
    for node in reversed(trace.nodes):
        if node in live:
            live |= needs[node]
    return {node: before for node, before in needs.items() if node in live}


def schedule(needs: dict[Work, set[Work]], group_of: Callable[[Work], Hashable]) -> list[Work]:
    """The highest precedence first, then graph order. If none has any, a group goes on for as long as it can."""
    nodes = list(needs)
    is_steered = any(node.precedence for node in nodes)
    waiting = {node: len(before) for node, before in needs.items()}
    users: dict[Work, list[int]] = {node: [] for node in nodes}
    ready: dict[Hashable, list[tuple[int, int]]] = {}

    def release(position: int) -> None:
        heapq.heappush(ready.setdefault(group_of(nodes[position]), []), (-nodes[position].precedence, position))

    for position, node in enumerate(nodes):
        for before in needs[node]:
            users[before].append(position)
        if not needs[node]:
            release(position)
    order: list[Work] = []
    current: Hashable = None
    while len(order) < len(nodes):
        candidates = ((queue[0][0], group != current, queue[0][1]) for group, queue in ready.items() if queue)
        node = nodes[min(candidates)[2]]
        heapq.heappop(ready[group_of(node)])
        current = None if is_steered else group_of(node)
        order.append(node)
        for position in users[node]:
            waiting[nodes[position]] -= 1
            if not waiting[nodes[position]]:
                release(position)
    return order
