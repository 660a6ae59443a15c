"""A node that gives one of its inputs back unchanged is removed."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from clika_core.backend import Array
from clika_core.transform import Editor, constant_of, rewrite
from clika_transforms._matching import RESHAPES, SMALL_BYTES, input_at, integers, is_used


def remove_no_ops(model: ir.Model) -> bool:
    return rewrite(model, _remove, *_KEEPS_FIRST_INPUT, *_IS_NEUTRAL)


def _remove(editor: Editor, node: ir.Node) -> None:
    if node.op_type in _IS_NEUTRAL:
        kept = _operand_beside_neutral(editor, node)
    else:
        kept = node.inputs[0] if _KEEPS_FIRST_INPUT[node.op_type](editor, node) else None
    if kept is not None:
        editor.replace(node, [kept, *[None] * (len(node.outputs) - 1)])


def _has_one_input(editor: Editor, node: ir.Node) -> bool:
    return len(node.inputs) == 1


def _has_one_output(editor: Editor, node: ir.Node) -> bool:
    return len(node.outputs) == 1


def _keeps_shape(editor: Editor, node: ir.Node) -> bool:
    shape = editor.facts(node.inputs[0]).shape
    return shape is not None and shape == editor.facts(node.outputs[0]).shape


def _keeps_type(editor: Editor, node: ir.Node) -> bool:
    """A cast to an 8-bit float does turn infinities into numbers, even from that same type."""
    before, after = editor.facts(node.inputs[0]).dtype, editor.facts(node.outputs[0]).dtype
    return before is not None and after is not None and before == after and "float8" not in before.name


def _keeps_axes(editor: Editor, node: ir.Node) -> bool:
    order = node.attributes.get_ints("perm")
    return order is not None and list(order) == list(range(len(order)))


def _takes_everything(editor: Editor, node: ir.Node) -> bool:
    steps = integers(node, "steps", 4, default=[])
    return steps is not None and all(step == 1 for step in steps) and _keeps_shape(editor, node)


def _pads_nothing(editor: Editor, node: ir.Node) -> bool:
    pads = integers(node, "pads", 1)
    return pads is not None and not any(pads)


def _drops_nothing(editor: Editor, node: ir.Node) -> bool:
    if editor.opset < 7 or any(map(is_used, node.outputs[1:])):
        return False
    training = input_at(node, 2)
    return training is None or ((mode := constant_of(training)) is not None and not mode.any())


_KEEPS_FIRST_INPUT: dict[str, Callable[[Editor, ir.Node], bool]] = {
    **dict.fromkeys(("Identity", "Concat", "Max", "Mean", "Min", "Sum"), _has_one_input),
    **dict.fromkeys((*RESHAPES, "Expand", "Tile"), _keeps_shape),
    "Cast": _keeps_type,
    "CastLike": _keeps_type,
    "Dropout": _drops_nothing,
    "Pad": _pads_nothing,
    "Slice": _takes_everything,
    "Split": _has_one_output,
    "Transpose": _keeps_axes,
}

# The sign of a float zero counts: -0.0 + 0.0 is 0.0, which a later division would show.
_IS_NEUTRAL: dict[str, Callable[[Array], Array]] = {
    **dict.fromkeys(("And", "Div", "Mul", "Pow"), lambda constant: constant == 1),
    "Or": lambda constant: constant == 0,
    "Add": lambda constant: (constant == 0) & (np.signbit(constant) | (constant.dtype.kind in "iu")),
    "Sub": lambda constant: (constant == 0) & ~np.signbit(constant),
}
_COMMUTATIVE = frozenset({"Add", "And", "Mul", "Or"})


def _operand_beside_neutral(editor: Editor, node: ir.Node) -> ir.Value | None:
    """The x of x * 1 and its like, unless the constant broadcasts it to a larger shape."""
    for index in (1, 0) if node.op_type in _COMMUTATIVE else (1,):
        constant, other = constant_of(node.inputs[index]), node.inputs[1 - index]
        if constant is None or constant.nbytes > SMALL_BYTES or not _IS_NEUTRAL[node.op_type](constant).all():
            continue
        shape = editor.facts(other).shape if constant.ndim else None
        if not constant.ndim or (shape is not None and shape == editor.facts(node.outputs[0]).shape):
            return other
    return None
