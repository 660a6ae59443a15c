"""Tells from the operators next to an input or output which way it holds an image."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import onnx_ir as ir

from clika_core._types import Layout

_CHANNELS_FIRST = {
    *("Conv", "ConvTranspose", "ConvInteger", "QLinearConv", "MaxPool", "AveragePool", "LpPool", "LRN"),
    *("GlobalAveragePool", "GlobalMaxPool", "BatchNormalization", "InstanceNormalization", "GroupNormalization"),
    *("DepthToSpace", "SpaceToDepth"),
}
_KEEPS_AXES = {
    *("Add", "Sub", "Mul", "Div", "Cast", "Identity", "Clip", "Relu", "LeakyRelu", "PRelu", "Sigmoid", "Tanh"),
    *("HardSwish", "Softmax", "Pad", "Resize", "Slice", "Concat", "QuantizeLinear", "DequantizeLinear"),
}
Neighbours = Callable[[ir.Value], Iterable[tuple[ir.Node, ir.Value | None]]]


def of_input(value: ir.Value) -> Layout:
    return _search(value, _users, (0, 3, 1, 2))


def of_output(value: ir.Value) -> Layout:
    return _search(value, _sources, (0, 2, 3, 1))


def _users(value: ir.Value) -> Iterable[tuple[ir.Node, ir.Value | None]]:
    return [(node, node.outputs[0]) for node, slot in value.uses() if slot == 0 or node.op_type in _KEEPS_AXES]


def _sources(value: ir.Value) -> Iterable[tuple[ir.Node, ir.Value | None]]:
    node = value.producer()
    return [] if node is None else [(node, source) for source in node.inputs]


def _search(start: ir.Value, neighbours: Neighbours, from_channels_last: tuple[int, ...]) -> Layout:
    if start.shape is not None and len(start.shape) != 4:
        return Layout.UNKNOWN
    queue, seen = [(start, Layout.NCHW)], {start}
    for value, layout in queue:
        for node, beyond in neighbours(value):
            if node.op_type in _CHANNELS_FIRST:
                return layout
            turns = node.op_type == "Transpose" and tuple(node.attributes.get_ints("perm", ())) == from_channels_last
            if beyond and beyond not in seen and (node.op_type in _KEEPS_AXES or (turns and layout is Layout.NCHW)):
                seen.add(beyond)
                queue.append((beyond, Layout.NHWC if turns else layout))
    return Layout.UNKNOWN
