"""What a decoder's nodes tell that its configuration does not."""

from collections.abc import Collection

import onnx_ir as ir

#: These scale all the positions of a run together, so a token's result depends on the others in its run.
_READ_A_WHOLE_RUN = frozenset({"DynamicQuantizeLinear", "DynamicQuantizeMatMul"})
_HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_PASS_A_LENGTH_ON = frozenset({"Add", "Cast", "Gather", "Reshape", "Slice", "Squeeze", "Unsqueeze"})
_SHORTEST_CONTEXT = 8


def depends_on_cuts(model: ir.Model, caches: Collection[str]) -> bool:
    """Whether a token's result depends on which other tokens are in its run."""
    readers = (reader for value in model.graph.inputs if value.name in caches for reader in value.consumers())
    # Such a cast rounds the keys of earlier runs, and not those of this one.
    rounds_the_past = any(reader.op_type == "Cast" and reader.attributes.get_int("to") in _HALVES for reader in readers)
    return rounds_the_past or any(node.op_type in _READ_A_WHOLE_RUN for graph in model.graphs() for node in graph)


def switch_length(model: ir.Model) -> int | None:
    """The length of text past which the graph encodes all positions differently, as LongRoPE does."""
    for node in model.graph:
        if node.op_type in ("Greater", "GreaterOrEqual") and _is_a_length(node.inputs[0]):
            bound = None if node.inputs[1] is None else ir.convenience.get_const_tensor(node.inputs[1])
            if bound is not None and bound.size == 1 and _SHORTEST_CONTEXT <= (length := bound.numpy().item()) < 2**31:
                return int(length)
    return None


def vocabulary_size(model: ir.Model, ids: str) -> int | None:
    """The rows of the smallest table that the ids look up."""
    readers = [reader for value in model.graph.inputs if value.name == ids for reader in value.consumers()]
    tables = [reader.inputs[0] for reader in readers if reader.op_type in ("Gather", "GatherBlockQuantized")]
    shapes = [table.const_value.shape.numpy() for table in tables if table and table.const_value is not None]
    return min((shape[0] for shape in shapes if len(shape) == 2), default=None)


def _is_a_length(value: ir.Value | None) -> bool:
    """Whether it comes from the shape or the greatest element of one of the graph's inputs."""
    source = _source(value)
    node = None if source is None else source.producer()
    if node is None or node.op_type not in ("Shape", "ReduceMax"):
        return False
    measured = _source(node.inputs[0])
    return measured is not None and measured.is_graph_input()


def _source(value: ir.Value | None) -> ir.Value | None:
    while value is not None and (node := value.producer()) is not None and node.op_type in _PASS_A_LENGTH_ON:
        value = node.inputs[0]
    return value
