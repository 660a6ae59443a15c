"""A softmax or log-softmax that is spelt out, as JAX and TensorFlow export it, becomes the one operator."""

import onnx_ir as ir

from clika_core.transform import Editor, rewrite
from clika_transforms._matching import integers, producer_of


def fuse_softmaxes(model: ir.Model) -> bool:
    return rewrite(model, _fuse, "Div", "Sub")


def _fuse(editor: Editor, node: ir.Node) -> None:
    """With d = x - max(x), the two are exp(d) / sum(exp(d)) and d - log(sum(exp(d)))."""
    is_log = node.op_type == "Sub"
    divisor = _operand(node.inputs[1], "Log") if is_log else node.inputs[1]
    total = producer_of(divisor, "ReduceSum")
    if total is None or (shift := producer_of(_operand(total.inputs[0], "Exp"), "Sub")) is None:
        return
    x, peak = shift.inputs[0], producer_of(shift.inputs[1], "ReduceMax")
    if (
        peak is None
        or peak.inputs[0] is not x
        or node.inputs[0] is not (shift.outputs[0] if is_log else total.inputs[0])
    ):
        return
    rank = len(editor.facts(x).shape or ())
    axis = _kept_axis(peak, rank)
    # Before opset 13 the operators take in every axis from `axis` on.
    if axis is not None and axis == _kept_axis(total, rank) and (editor.opset >= 13 or axis == rank - 1 >= 0):
        editor.change(node, "LogSoftmax" if is_log else "Softmax", [x], axis=axis)


def _operand(value: ir.Value | None, op_type: str) -> ir.Value | None:
    node = producer_of(value, op_type)
    return None if node is None else node.inputs[0]


def _kept_axis(reduction: ir.Node, rank: int) -> int | None:
    """The one axis that is reduced and kept, counted from the front unless the rank is unknown, which 0 stands for."""
    axes = integers(reduction, "axes", 1)
    if axes is None or len(axes) != 1 or reduction.attributes.get_int("keepdims", 1) == 0:
        return None
    return axes[0] + rank if -rank <= axes[0] < 0 else axes[0]
