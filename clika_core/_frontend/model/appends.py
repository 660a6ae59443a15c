"""Finds the outputs of a graph that are one of its inputs with more at the end, as a decoder's caches are."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from clika_core._ir.growth import Append

#: By domain and type, for the position of each growing output, that of the input which it extends.
_CACHES = {
    ("", "Concat"): {0: 0},
    ("", "Attention"): {1: 4, 2: 5},
    ("com.microsoft", "GroupQueryAttention"): {1: 3, 2: 4},
    ("com.microsoft", "MultiHeadAttention"): {1: 6, 2: 7},
    ("com.microsoft", "Attention"): {1: 4},
}


def appends_in(graph: ir.Graph) -> list[Append]:
    inputs = set(graph.inputs)
    return [append for output in graph.outputs for append in _appends(output, output, inputs)]


def _appends(output: ir.Value, value: ir.Value, inputs: set[ir.Value]) -> Iterator[Append]:
    """`value` is the output, or what it is in a branch."""
    present = _origin(value)
    node, position = present.producer(), present.index() or 0
    if node is None:
        return
    if (node.domain, node.op_type) == ("", "If"):
        for branch in (a.as_graph() for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH):
            for result in branch.outputs[position : position + 1]:
                yield from _appends(output, result, inputs)
    source = _CACHES.get((node.domain, node.op_type), {}).get(position, len(node.inputs))
    given = node.inputs[source] if source < len(node.inputs) else None
    if given is None or (past := _origin(given)) not in inputs or not past.shape:
        return
    axis = _integer(node, "axis") if node.op_type == "Concat" else -2
    is_direct = present is output and past is given and past.const_value is None
    site = next(x.name for x in node.outputs if x.name) if is_direct else None
    is_windowed = bool(_integer(node, "sliding_window_cache"))
    yield Append(past.name or "", output.name or "", axis % len(past.shape), site, is_windowed, _head_size(node))


def _origin(value: ir.Value) -> ir.Value:
    while (node := value.producer()) and not node.domain and node.op_type in ("Identity", "Cast") and node.inputs:
        if (source := node.inputs[0]) is None:
            break
        value = source
    return value


def _head_size(node: ir.Node) -> int | None:
    """ONNX Runtime's model builder leaves it open in the caches that it declares."""
    if node.op_type != "GroupQueryAttention" or _integer(node, "kv_cache_bit_width"):
        return None
    query, key = node.inputs[:2]
    heads = _integer(node, "num_heads") + (2 * _integer(node, "kv_num_heads") if key is None else 0)
    width = query.shape[-1] if query is not None and query.shape else None
    return width // heads if isinstance(width, int) and width > 0 and heads > 0 else None


def _integer(node: ir.Node, name: str) -> int:
    attribute = node.attributes.get(name)
    return attribute.value if attribute is not None and attribute.type == ir.AttributeType.INT else 0
