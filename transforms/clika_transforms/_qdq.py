"""Places QuantizeLinear and DequantizeLinear nodes around the layers that can compute in 8 bits."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from clika_core.backend import Array
from clika_core.transform import Editor, constant_of
from clika_transforms._matching import input_at, only_user

Ranges = Mapping[str, tuple[float, float]]

#: These pick or move elements, so their result keeps its input's scale and nothing is rounded twice.
_SELECTING = frozenset({"Flatten", "MaxPool", "Reshape", "Squeeze", "Transpose", "Unsqueeze"})
#: These join the layers: they work in 8 bits when all their inputs already are.
_JOINING = frozenset({"Add", "AveragePool", "Concat", "GlobalAveragePool"})
#: Keeps the product of two scales, which is a bias's, a normal float32.
_SMALLEST_SCALE = 2.0**-60


class _Grid(NamedTuple):
    """The 256 numbers that an activation is rounded to. Zero is one of them, so that padding is exact."""

    scale: np.float32
    zero_point: np.uint8

    @classmethod
    def spanning(cls, low: float, high: float) -> "_Grid":
        low, high = min(float(low), 0.0), max(float(high), 0.0)
        scale = max((high - low) / 255, _SMALLEST_SCALE) if high > low else 1.0
        return cls(np.float32(scale), np.uint8(round(-low / scale)))


class Quantizer:
    """A rule for `rewrite`, good for one pass over the main graph."""

    def __init__(self, ranges: Ranges) -> None:
        self._ranges = ranges
        # The results of 8-bit layers, which every reader gets rounded.
        self._grids: dict[ir.Value, _Grid] = {}
        self._rounded: dict[ir.Value, ir.Value] = {}

    def is_layer(self, node: ir.Node) -> bool:
        """Whether a node is a Conv, Gemm or MatMul with constant float32 weights and a recorded input."""
        if node.domain or node.op_type not in ("Conv", "Gemm", "MatMul") or self._grid(node.inputs[0]) is None:
            return False
        weights = constant_of(node.inputs[1])
        if weights is None or weights.dtype != np.float32 or (weights.ndim > 2) != (node.op_type == "Conv"):
            return False
        is_plain = node.attributes.get_float("alpha", 1.0) == node.attributes.get_float("beta", 1.0) == 1
        return is_plain and weights.ndim >= 2 and weights.size > 0 and bool(np.isfinite(weights).all())

    def __call__(self, editor: Editor, node: ir.Node) -> None:
        if node.graph is not editor.model.graph:
            return
        given = list(node.inputs)
        inputs = [self._round(editor, node, value) if value in self._grids else value for value in given]
        if self.is_layer(node):
            inputs[:3] = self._layer_inputs(editor, node)
            # A product's result usually goes on through float arithmetic, so only a layer that reads it rounds it.
            if node.op_type == "Conv":
                self._mark_result(node)
        elif not node.domain and len(node.outputs) == 1:
            if node.op_type in _JOINING and all(value in self._grids for value in given):
                self._mark_result(node)
            elif node.op_type in _SELECTING and given[0] in self._grids and not node.outputs[0].is_graph_output():
                self._grids[node.outputs[0]] = self._grids[given[0]]
        if inputs != given:
            editor.set_inputs(node, inputs)

    def _grid(self, value: ir.Value | None) -> _Grid | None:
        if value in self._grids:
            return self._grids[value]
        bounds = self._ranges.get(value.name or "") if value is not None else None
        return _Grid.spanning(*bounds) if bounds is not None and all(map(math.isfinite, bounds)) else None

    def _mark_result(self, node: ir.Node) -> None:
        """Round after a Relu or Clip that follows, whose range is narrower. The graph's outputs are not rounded."""
        result = node.outputs[0]
        user = only_user(result)
        if user is not None and user.op_type in ("Clip", "Relu") and not user.domain and user.inputs[0] is result:
            result = user.outputs[0]
        if not result.is_graph_output() and (grid := self._grid(result)) is not None:
            self._grids[result] = grid

    def _round(self, editor: Editor, reader: ir.Node, value: ir.Value | None) -> ir.Value:
        grid = self._grid(value)
        assert value is not None and grid is not None
        if value not in self._rounded:
            quantized = editor.insert(reader, "QuantizeLinear", [value, *grid])
            self._rounded[value] = editor.insert(reader, "DequantizeLinear", [quantized, *grid])
        return self._rounded[value]

    def _layer_inputs(self, editor: Editor, node: ir.Node) -> list[ir.Value | None]:
        grid, weights, bias = self._grid(node.inputs[0]), constant_of(node.inputs[1]), constant_of(input_at(node, 2))
        assert grid is not None and weights is not None
        axis = 0 if node.op_type == "Conv" or node.attributes.get_int("transB", 0) != 0 else 1
        others = tuple(other for other in range(weights.ndim) if other != axis)
        scales = np.maximum(np.abs(weights).max(others) / 127, _SMALLEST_SCALE)
        if bias is not None and (bias.shape != scales.shape or not np.isfinite(bias).all()):
            bias = None
        if bias is not None:
            # A channel with next to no weights gets a coarser scale, or its bias would overflow the 32-bit sum.
            scales = np.maximum(scales, np.abs(bias) / grid.scale / 2**30)
        inputs = [self._round(editor, node, node.inputs[0]), *node.inputs[1:]]
        steps = np.moveaxis(_round_weights(np.moveaxis(weights / np.expand_dims(scales, others), axis, 0)), 0, axis)
        inputs[1] = _dequantized(editor, node, steps.astype(np.int8, order="C"), scales, axis)
        if bias is not None:
            scales = scales * grid.scale
            inputs[2] = _dequantized(
                editor, node, np.rint(bias / scales.astype(np.float64)).astype(np.int32), scales, 0
            )
        return inputs


def _round_weights(exact: Array) -> Array:
    """Round [channels, ...] so that the errors cancel within each window, and within each channel.

    A layer's inputs are alike across a window and, after a Relu, all positive. So it is the sum of the errors that
    reaches the result, and rounding to nearest would let that grow with the number of weights.
    """
    windows = exact.reshape(*exact.shape[:2], -1)
    sums = windows.sum(-1)
    steps = _round_to_total(windows, _round_to_total(sums, np.rint(sums.sum(-1))))
    return steps.reshape(exact.shape).clip(-127, 127)


def _round_to_total(exact: Array, totals: Array) -> Array:
    """Integers that add up to `totals` along the last axis: the largest fractions go up, and the others down."""
    floors = np.floor(exact)
    ranks = np.argsort(np.argsort(floors - exact))
    return floors + (ranks < (totals - floors.sum(-1))[..., None])


def _dequantized(editor: Editor, reader: ir.Node, steps: Array, scales: Array, axis: int) -> ir.Value:
    return editor.insert(reader, "DequantizeLinear", [steps, scales, np.zeros(len(scales), steps.dtype)], axis=axis)
