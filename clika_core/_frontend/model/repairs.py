"""Mends what exporters and editors get wrong, where ONNX Runtime overlooks it and the meaning is plain."""

import numpy as np
import onnx
import onnx_ir as ir

from clika_core._frontend.files.traversal import graphs_within, subgraphs_of

_Kind = ir.AttributeType
#: A domain that is used but not imported has its newest version.
_NEWEST_OPSETS = {domain: newest for domain, (_, newest) in onnx.defs.C.schema_version_map().items()} | {
    "com.microsoft": 1,
    "com.microsoft.nchwc": 1,
}
#: For each kind of attribute, its proper name on a Constant and the type of its elements.
_CONSTANT_FORMS: dict[ir.AttributeType, tuple[str, type]] = {
    _Kind.INT: ("value_int", np.int64),
    _Kind.INTS: ("value_ints", np.int64),
    _Kind.FLOAT: ("value_float", np.float32),
    _Kind.FLOATS: ("value_floats", np.float32),
}
_FIRST_OPSET_WITH_PLAIN_CONSTANTS = 12
#: The definitions of these let a node have any further attributes.
_OPEN_TO_ANY_ATTRIBUTE = ("LayerNormalization", "SimplifiedLayerNormalization")
_NORMALIZATION_ATTRIBUTES = ("axis", "epsilon", "stash_type")


def repair(model: ir.Model) -> None:
    """Change the model in place. What is beyond repair is left for the checks that follow."""
    opsets = model.opset_imports
    for node in (node for graph in graphs_within(model.graph) for node in graph):
        if node.domain not in opsets and node.domain in _NEWEST_OPSETS:
            opsets[node.domain] = _NEWEST_OPSETS[node.domain]
        for name in [name for name in node.attributes if _is_annotation(node, name)]:
            del node.attributes[name]
        if node.op_type == "Constant" and not node.domain:
            _repair_constant(node, opsets[""])
        for body in subgraphs_of(node):
            _drop_inputs_that_nothing_feeds(body, 0 if node.op_type == "If" else len(node.inputs))


def _is_annotation(node: ir.Node, name: str) -> bool:
    """ONNX keeps the names that start with two underscores for a tool's own notes."""
    if node.op_type in _OPEN_TO_ANY_ATTRIBUTE and not node.domain:
        return name not in _NORMALIZATION_ATTRIBUTES
    return name.startswith("__")


def _repair_constant(node: ir.Node, opset: int) -> None:
    """A Constant has its one value, whatever that attribute's name and the opset, and whatever else the node holds."""
    attributes = list(node.attributes.values())
    values = [attribute for attribute in attributes if "value" in attribute.name] or attributes
    if len(values) != 1 or (found := values[0]).value is None:
        return
    if found.type in _CONSTANT_FORMS:
        proper_name, dtype = _CONSTANT_FORMS[found.type]
        if found.name != proper_name or opset < _FIRST_OPSET_WITH_PLAIN_CONSTANTS:
            found = ir.AttrTensor("value", ir.Tensor(np.array(found.value, dtype)))
    elif found.type is _Kind.TENSOR and found.name != "value":
        found = ir.AttrTensor("value", found.value)
    node.attributes.clear()
    node.attributes.add(found)
    node.resize_inputs(0)


def _drop_inputs_that_nothing_feeds(body: ir.Graph, fed: int) -> None:
    """Some exporters list a subgraph's initializers among its inputs, as IR version 3 required."""
    if len(body.inputs) > fed:
        body.inputs[:] = [value for value in body.inputs if not value.is_initializer()]
