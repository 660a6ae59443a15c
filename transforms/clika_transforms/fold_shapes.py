"""Arithmetic on shapes is done ahead of time where the sizes are fixed, and done once where they are not."""

from collections.abc import Hashable

import onnx_ir as ir

from clika_core.transform import Editor, rewrite
from clika_transforms._matching import SMALL_BYTES, int64s, is_pure


def fold_shapes(model: ir.Model) -> bool:
    first_with_content: dict[Hashable, ir.Value] = {}

    def fold(editor: Editor, node: ir.Node) -> None:
        if is_pure(node) and len(node.outputs) == 1:
            _fold_value(editor, node, first_with_content)
        if node.op_type == "Reshape" and not node.domain and len(node.inputs) == 2:
            _fix_target(editor, node)

    return rewrite(model, fold)


def _fold_value(editor: Editor, node: ir.Node, first_with_content: dict[Hashable, ir.Value]) -> None:
    (output,) = node.outputs
    facts = editor.facts(output)
    if facts.constant is not None:
        if facts.constant.nbytes <= SMALL_BYTES:
            editor.replace(node, [facts.constant])
    elif facts.content is not None:
        first = first_with_content.setdefault((facts.dtype, facts.content.shape, *facts.content.flat), output)
        if first is not output and not output.is_graph_output():
            editor.replace(node, [first])


def _fix_target(editor: Editor, node: ir.Node) -> None:
    """Spell a computed target with constants: 0 for a size that is kept, and -1 for the one that is left."""
    data, computed = node.inputs
    content, shape = editor.facts(computed).content, editor.facts(data).shape or ()
    if content is None or content.ndim != 1:
        return
    sizes = content.tolist()
    if node.attributes.get_int("allowzero", 0) and 0 in sizes:
        return
    kept = [axis < len(shape) and shape[axis] == size for axis, size in enumerate(sizes)]
    target = [size if isinstance(size, int) else 0 if keep else -1 for size, keep in zip(sizes, kept, strict=True)]
    # Beside a size that may be zero, a -1 cannot be worked out: never make such a pair.
    is_new_pair = -1 in target and 0 in target and -1 not in sizes
    if target.count(-1) <= 1 and not is_new_pair:
        editor.change(node, "Reshape", [data, int64s(target)])
