"""Nodes of one graph with the same operator, inputs, attributes and outputs become one."""

from collections.abc import Hashable

import onnx_ir as ir

from clika_core.transform import Editor, rewrite
from clika_transforms._matching import fingerprint, is_pure

_PLAIN = frozenset(ir.AttributeType[kind] for kind in ("FLOAT", "FLOATS", "INT", "INTS", "STRING", "STRINGS"))


def merge_duplicates(model: ir.Model) -> bool:
    # Attributes are slow to read, so they are compared only between nodes that agree on the rest.
    first_alike: dict[Hashable, ir.Node] = {}
    first_equal: dict[Hashable, ir.Node] = {}

    def merge(editor: Editor, node: ir.Node) -> None:
        alike = first_alike.setdefault((node.op_type, node.inputs, node.domain, node.graph), node)
        if alike is node or not is_pure(node) or node.op_type == "Identity":
            return
        first_equal.setdefault((alike, _details(alike)), alike)
        equal = first_equal.setdefault((alike, _details(node)), node)
        if equal is not node and not any(map(_is_container_output, node.outputs)):
            editor.replace(node, equal.outputs)

    return rewrite(model, merge)


def _details(node: ir.Node) -> Hashable:
    # The outputs count: Split divides its input by their number.
    present = tuple(bool(value.name) for value in node.outputs)
    return present, frozenset((name, _attribute_key(attribute)) for name, attribute in node.attributes.items())


def _attribute_key(attribute: ir.Attr) -> Hashable:
    if attribute.type == ir.AttributeType.TENSOR:
        return fingerprint(attribute.value)
    if attribute.type in _PLAIN:
        return repr(attribute.value)  # which tells 0.0 from -0.0, and 1 from 1.0
    return id(attribute)


def _is_container_output(value: ir.Value) -> bool:
    """Keeping such an output's name may need an Identity, which in older opsets takes tensors only."""
    return value.is_graph_output() and not isinstance(value.type, ir.TensorType | None)
