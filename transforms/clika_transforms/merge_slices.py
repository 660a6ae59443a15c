"""Slices in a row, on different axes and with constant bounds, become one."""

from typing import NamedTuple

import onnx_ir as ir

from clika_core.transform import Editor, rewrite
from clika_transforms._matching import int64s, integers, only_user, producer_of


class _Bounds(NamedTuple):
    starts: list[int]
    ends: list[int]
    axes: list[int]
    steps: list[int]


def merge_slices(model: ir.Model) -> bool:
    return rewrite(model, _merge, "Slice")


def _merge(editor: Editor, node: ir.Node) -> None:
    first = producer_of(node.inputs[0], "Slice")
    if first is None or (inner := _bounds(first)) is None or (outer := _bounds(node)) is None:
        return
    merged = _Bounds(*(a + b for a, b in zip(inner, outer, strict=True)))
    axes = merged.axes
    if min(axes) < 0 <= max(axes):  # only the rank tells whether two of them are the same
        if not (shape := editor.facts(first.inputs[0]).shape):
            return
        axes = [axis % len(shape) for axis in axes]
    if len(set(axes)) < len(axes) or only_user(first.outputs[0]) is not node:
        return
    if editor.opset < 10:
        editor.change(node, "Slice", first.inputs, starts=merged.starts, ends=merged.ends, axes=merged.axes)
    else:
        editor.set_inputs(node, [first.inputs[0], *map(int64s, merged)])


def _bounds(node: ir.Node) -> _Bounds | None:
    starts, ends = integers(node, "starts", 1), integers(node, "ends", 2)
    if not starts or not ends:
        return None
    axes = integers(node, "axes", 3, default=list(range(len(starts))))
    steps = integers(node, "steps", 4, default=[1] * len(starts))
    if axes is None or steps is None or not len(starts) == len(ends) == len(axes) == len(steps):
        return None
    return _Bounds(starts, ends, axes, steps)
