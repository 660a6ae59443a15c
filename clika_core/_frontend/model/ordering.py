"""Puts nodes into an order in which they can run."""

import heapq

import onnx_ir as ir

from clika_core._errors import invalid
from clika_core._frontend.files.traversal import check_nesting, describe, subgraphs_of


def sort_nodes(graph: ir.Graph, depth: int = 0) -> set[ir.Node]:
    """Sort a graph and its subgraphs, keeping an order that is already valid. Returns the outer nodes it reads from."""
    check_nesting(depth)
    position = {node: index for index, node in enumerate(graph)}
    outer: set[ir.Node] = set()
    needs: list[list[int]] = []
    for node in graph:
        producers = [
            producer for value in node.inputs if value is not None and (producer := value.producer()) is not None
        ]
        for inner in subgraphs_of(node):
            producers += sort_nodes(inner, depth + 1)
        needs.append([position[producer] for producer in producers if producer in position])
        if len(needs[-1]) < len(producers):
            outer.update(producer for producer in producers if producer not in position)
    if any(max(earlier) >= index for index, earlier in enumerate(needs) if earlier):
        graph.extend(_in_order(list(graph), needs))  # Appending a node that is already there moves it.
    return outer


def _in_order(nodes: list[ir.Node], needs: list[list[int]]) -> list[ir.Node]:
    readers: list[list[int]] = [[] for _ in nodes]
    for index, producers in enumerate(needs):
        for producer in producers:
            readers[producer].append(index)
    waiting = [len(producers) for producers in needs]
    ready = [index for index, count in enumerate(waiting) if count == 0]
    order = []
    while ready:
        index = heapq.heappop(ready)
        order.append(nodes[index])
        for reader in readers[index]:
            waiting[reader] -= 1
            if waiting[reader] == 0:
                heapq.heappush(ready, reader)
    if len(order) < len(nodes):
        cycle = [describe(nodes[index]) for index in _find_cycle(needs, waiting)]
        raise invalid(f"the graph has a cycle, through {', '.join(cycle[:5])}{', ...' if len(cycle) > 5 else ''}")
    return order


def _find_cycle(needs: list[list[int]], waiting: list[int]) -> list[int]:
    """Every node that still waits does so for another such node, so that following them leads round a cycle."""
    path: dict[int, int] = {}
    index = next(index for index, count in enumerate(waiting) if count)
    while index not in path:
        path[index] = len(path)
        index = next(producer for producer in needs[index] if waiting[producer])
    return list(path)[path[index] :][::-1]
