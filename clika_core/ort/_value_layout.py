"""GroupQueryAttention's caches of values with their last two axes swapped, as the layout "BNHS" has them."""

import onnx_ir as ir

from clika_core._frontend.files.traversal import describe, graphs_within
from clika_core.ort._errors import Fail
from clika_core.ort._keys import VALUE_LAYOUT

_PAST_VALUE, _PRESENT_VALUE = 4, 2
_SWAP = (0, 1, 3, 2)


def transpose_value_caches(model: ir.Model) -> None:
    """Put a Transpose between each such node and the caches that are the graph's own inputs and outputs."""
    graph = model.graph
    nodes = [node for inner in graphs_within(graph) for node in inner if node.op_type == "GroupQueryAttention"]
    for node in nodes:
        if node.graph is not graph or node.attributes.get_int("kv_cache_bit_width") == 4:
            raise Fail(f"{VALUE_LAYOUT} cannot apply to {describe(node)}: it is in a subgraph, or its cache is packed")
        for past in node.inputs[_PAST_VALUE : _PAST_VALUE + 1]:
            if past is not None and past.is_graph_input():
                _swap_declared_axes(past, is_private=len(past.uses()) == 1 and not past.is_initializer())
                node.prepend(turn := ir.node("Transpose", [past], {"perm": _SWAP}))
                node.replace_input_with(_PAST_VALUE, turn.outputs[0])
        for present in node.outputs[_PRESENT_VALUE : _PRESENT_VALUE + 1]:
            if present.is_graph_output():
                _swap_declared_axes(present, is_private=not present.uses())
                port = ir.Value(name=present.name, type=present.type, shape=present.shape)
                present.name, present.shape = f"{present.name}_bnsh", None
                node.append(ir.node("Transpose", [present], {"perm": _SWAP}, outputs=[port]))
                graph.outputs[:] = [port if output is present else output for output in graph.outputs]


def _swap_declared_axes(cache: ir.Value, *, is_private: bool) -> None:
    if not is_private or (cache.shape is not None and len(cache.shape) != len(_SWAP)):
        raise Fail(f"{VALUE_LAYOUT} cannot apply to {cache.name!r}: it has other uses, a default, or a rank besides 4")
    if cache.shape is not None:
        cache.shape = ir.Shape([cache.shape[axis] for axis in _SWAP])
