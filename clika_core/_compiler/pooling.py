"""Changes a graph so that it appends to a state's pools, which `_ir/growth.py` describes."""

from __future__ import annotations

import attrs
import numpy as np

from clika_core._compiler import shape_rules
from clika_core._errors import unsupported
from clika_core._ir.graph import FlatGraph
from clika_core._ir.growth import APPENDING, CACHED_PAST, LENGTH, Growth
from clika_core._ir.nodes import Node, Value
from clika_core.ops._caches import Extension, Slot


def with_growth(graph: FlatGraph, growth: Growth) -> FlatGraph:
    """`graph` is in its float32 form, so a cast may lie on either side of a node that appends."""
    producers = {value: node for node in graph.nodes for value in node.outputs if value is not None}
    inputs = {spec.name: (value, spec) for value, spec in zip(graph.inputs, graph.input_specs, strict=True)}
    outputs = {spec.name: value for value, spec in zip(graph.outputs, graph.output_specs, strict=False)}

    def before_cast(value: Value | None) -> Value | None:
        return producers[value].inputs[0] if value in producers and producers[value].op_type == "Cast" else value

    def producer(output: str) -> tuple[Node, int]:
        if (present := before_cast(outputs[output])) not in producers:
            raise unsupported(f"output {output!r} cannot grow in place")
        return producers[present], producers[present].outputs.index(present)

    for node, _ in map(producer, growth.unwindowed):
        node.attributes = {name: x for name, x in node.attributes.items() if name != "sliding_window_cache"}
    if not growth.pools:
        return graph

    length, pools = Value(LENGTH.name), [Value(pool.spec.name) for pool in growth.pools]
    readers: list[Node] = []
    extended: dict[Node, list[tuple[Extension, Value]]] = {}
    for pool, array in zip(growth.pools, pools, strict=True):
        for position, append in enumerate(pool.members):
            (past, spec), (node, output) = inputs.pop(append.input), producer(append.output)
            slot, sources = Slot(position, append.axis, np.dtype(spec.dtype)), [*map(before_cast, node.inputs)]
            if past not in sources or not shape_rules.applies(node):
                raise unsupported(f"output {append.output!r} cannot grow in place")
            extension = Extension(sources.index(past), output, slot, is_widened=past not in node.inputs)
            extended.setdefault(node, []).append((extension, array))
            readers.append(Node(CACHED_PAST, [length, array], [past], {"slot": slot}, "clika", node.name, node.index))

    nodes, new_length = readers, None
    for node in graph.nodes:
        nodes.append(_appending(node, extended[node], length, new_length) if node in extended else node)
        new_length = nodes[-1].outputs[0] if node in extended else new_length
    assert new_length is not None
    pooled = {append.output for pool in growth.pools for append in pool.members}
    kept = [(x, spec) for x, spec in zip(graph.outputs, graph.output_specs, strict=False) if spec.name not in pooled]
    return FlatGraph(
        inputs=[*(value for value, _ in inputs.values()), length, *pools],
        outputs=[*(value for value, _ in kept), new_length],
        nodes=nodes,
        input_specs=[*(spec for _, spec in inputs.values()), LENGTH, *(pool.spec for pool in growth.pools)],
        output_specs=[*(spec for _, spec in kept), LENGTH],
    )


def scouting_body(appending: Node) -> FlatGraph:
    """The node without its appending, for a plan that only finds out the shapes which a kernel before it gives."""
    node, inputs = appending.attributes["node"], [Value("") for _ in appending.inputs]
    length, _, *given = inputs
    operands = [own and value for own, value in zip(node.inputs, given, strict=True)]
    nodes = []
    for position, _, slot, is_widened in appending.attributes["extensions"]:
        operands[position] = past = Value("past")
        held = slot._replace(dtype=np.dtype(np.float32)) if is_widened else slot
        nodes.append(Node(CACHED_PAST, [length, given[position]], [past], {"slot": held}, "clika"))
    return FlatGraph(inputs, [length, *node.outputs], [*nodes, attrs.evolve(node, inputs=operands)])


def _appending(node: Node, extended: list[tuple[Extension, Value]], length: Value, earlier: Value | None) -> Node:
    """Each such node takes the new length from the one before, so that the graph's last output needs them all."""
    pools = {extension.input: pool for extension, pool in extended}
    return attrs.evolve(
        node,
        op_type=APPENDING,
        domain="clika",
        inputs=[length, earlier, *(pools.get(position, value) for position, value in enumerate(node.inputs))],
        outputs=[Value(LENGTH.name), *node.outputs],
        attributes={"node": node, "extensions": tuple(extension for extension, _ in extended)},
    )
