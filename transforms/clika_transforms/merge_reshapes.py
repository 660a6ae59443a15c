"""Reshape, Flatten, Squeeze and Unsqueeze nodes in a row become one, or none."""

import onnx_ir as ir

from clika_core.transform import Editor, rewrite
from clika_transforms._matching import RESHAPES, int64s, integers, producer_of


def merge_reshapes(model: ir.Model) -> bool:
    return rewrite(model, _merge, *RESHAPES)


def _merge(editor: Editor, node: ir.Node) -> None:
    first = producer_of(node.inputs[0], *RESHAPES)
    if first is None or editor.opset < 5:
        return
    source = first.inputs[0]
    before, after = editor.facts(source).shape, editor.facts(node.outputs[0]).shape
    if after is not None and before == after:
        editor.replace(node, [source])
    elif first.op_type == node.op_type == "Unsqueeze":
        _merge_unsqueezes(editor, first, node, None if before is None else len(before))
    elif node.op_type == "Reshape" and _ignores_input_shape(node):
        editor.set_inputs(node, [source, node.inputs[1]])
    elif after is not None:
        # With every other size positive, -1 is right for the dynamic one even when that is zero.
        target = [size if isinstance(size, int) else -1 for size in after]
        if 0 not in target and target.count(-1) <= 1:
            editor.change(node, "Reshape", [source, int64s(target)])


def _ignores_input_shape(reshape: ir.Node) -> bool:
    """A 0 in the target copies a size from the input, unless `allowzero` is set."""
    target = integers(reshape, "shape", 1)
    return bool(reshape.attributes.get_int("allowzero", 0)) or (target is not None and 0 not in target)


def _merge_unsqueezes(editor: Editor, first: ir.Node, second: ir.Node, rank: int | None) -> None:
    inner, outer = integers(first, "axes", 1), integers(second, "axes", 1)
    if not inner or not outer:
        return
    if rank is not None:
        inner = [axis + rank + len(inner) if axis < 0 else axis for axis in inner]
        outer = [axis + rank + len(inner) + len(outer) if axis < 0 else axis for axis in outer]
    if min(inner + outer) < 0:
        return
    for added in sorted(outer):
        inner = [axis + (axis >= added) for axis in inner]
    axes = sorted(inner + outer)
    if editor.opset < 13:
        editor.change(second, "Unsqueeze", [first.inputs[0]], axes=axes)
    else:
        editor.set_inputs(second, [first.inputs[0], int64s(axes)])
