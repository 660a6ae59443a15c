"""Transposes in a row become one, as does a transpose between reshapes that join and part the leading axes."""

import onnx_ir as ir

from clika_core.transform import Editor, rewrite
from clika_transforms._matching import producer_of


def merge_transposes(model: ir.Model) -> bool:
    return rewrite(model, _merge, "Reshape", "Transpose")


def _merge(editor: Editor, node: ir.Node) -> None:
    if node.op_type == "Reshape":
        _skip_reshapes(editor, node)
    if node.op_type == "Transpose" and (first := producer_of(node.inputs[0], "Transpose")):
        _compose(editor, first, node)


def _compose(editor: Editor, first: ir.Node, second: ir.Node) -> None:
    inner, outer = first.attributes.get_ints("perm"), second.attributes.get_ints("perm")
    axes = list(range(len(inner or outer or ())))
    # Without `perm` the axes are reversed.
    inner, outer = inner or axes[::-1], outer or axes[::-1]
    if sorted(inner) != axes or sorted(outer) != axes:
        return
    order = [inner[axis] for axis in outer]
    if order == axes:
        editor.replace(second, [first.inputs[0]])
    else:
        editor.change(second, "Transpose", [first.inputs[0]], perm=order)


def _skip_reshapes(editor: Editor, last: ir.Node) -> None:
    """PyTorch transposes attention's keys as [batch, heads, n, d] -> [batch * heads, n, d] -> [batch, heads, d, n]."""
    transpose = producer_of(last.inputs[0], "Transpose")
    first = transpose and producer_of(transpose.inputs[0], "Reshape")
    if transpose is None or first is None:
        return
    order = transpose.attributes.get_ints("perm")
    source, joined, result = (editor.facts(value).shape for value in (first.inputs[0], *first.outputs, *last.outputs))
    if not order or order[0] != 0 or source is None or joined is None or sorted(order) != list(range(len(joined))):
        return
    leading = len(source) - len(joined) + 1
    if leading < 1 or source[leading:] != joined[1:]:
        return
    order = [*range(leading), *(axis + leading - 1 for axis in order[1:])]
    if result == tuple(source[axis] for axis in order):
        editor.change(last, "Transpose", [first.inputs[0]], perm=order)
