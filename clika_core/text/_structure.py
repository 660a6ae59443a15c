"""What a decoder's nodes tell that its configuration does not."""

import math

import onnx_ir as ir

#: These scale all the positions of a run together, so a token's result depends on the others in its run.
_QUANTIZERS_OF_A_WHOLE_RUN = frozenset({"DynamicQuantizeLinear", "DynamicQuantizeMatMul"})
_PASS_A_LENGTH_ON = frozenset({"Add", "Cast", "Gather", "Reshape", "Slice", "Squeeze", "Unsqueeze"})
_SHORTEST_CONTEXT = 8


def quantizes_whole_runs(model: ir.Model) -> bool:
    return any(node.op_type in _QUANTIZERS_OF_A_WHOLE_RUN for graph in model.graphs() for node in graph)


def switch_length(model: ir.Model) -> int | None:
    """The length of text past which the graph encodes all positions differently, as LongRoPE does."""
    for node in model.graph:
        if node.op_type in ("Greater", "GreaterOrEqual") and _is_a_length(node.inputs[0]):
            bound = node.inputs[1] and ir.convenience.get_const_tensor(node.inputs[1])
            if bound is not None and bound.size == 1 and _SHORTEST_CONTEXT <= (length := bound.numpy().item()) < 2**31:
                return int(length)
    return None


def head_size(model: ir.Model, cache: str) -> int | None:
    """The size of the heads of the GroupQueryAttention that reads a cache, from the product that follows it."""
    (value,) = (value for value in model.graph.inputs if value.name == cache)
    for attention in value.consumers():
        if attention.op_type == "GroupQueryAttention":
            for reader in attention.outputs[0].consumers():
                if width := _input_width(reader):
                    return width // attention.attributes["num_heads"].as_int()
    return None


def vocabulary_size(model: ir.Model, ids: str) -> int | None:
    """The rows of the smallest table that the ids look up."""
    readers = [reader for value in model.graph.inputs if value.name == ids for reader in value.consumers()]
    tables = [reader.inputs[0] for reader in readers if reader.op_type in ("Gather", "GatherBlockQuantized")]
    shapes = [table.const_value.shape.numpy() for table in tables if table and table.const_value is not None]
    return min((shape[0] for shape in shapes if math.prod(shape)), default=None)


def _is_a_length(value: ir.Value | None) -> bool:
    while value is not None and (node := value.producer()) is not None:
        if node.op_type not in _PASS_A_LENGTH_ON:
            return node.op_type == "Shape" or (node.op_type == "ReduceMax" and _reads_an_input(node))
        value = node.inputs[0]
    return False


def _reads_an_input(node: ir.Node) -> bool:
    value = node.inputs[0]
    while value is not None and (producer := value.producer()) is not None and producer.op_type in _PASS_A_LENGTH_ON:
        value = producer.inputs[0]
    return value is not None and value.is_graph_input()


def _input_width(product: ir.Node) -> int | None:
    if product.op_type == "MatMul" and (weights := product.inputs[1]) and weights.const_value is not None:
        return weights.const_value.shape.numpy()[0]
    return product.attributes.get_int("K") if product.op_type == "MatMulNBits" else None
