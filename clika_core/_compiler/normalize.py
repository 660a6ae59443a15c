"""Rewrites old operator versions to their newest form, so that kernels see one form of each.

Four old meanings have no cheap spelling in the newest opset, and become attributes of our own:

- `flatten=1` on Softmax, LogSoftmax and Hardmax: over all axes from `axis` on.
- `batched=1` on Scan: the form of opset 8, with a batch axis and sequence lengths.
- `nearest_mode="ceil_if_shrinking"` on Resize: floor along axes that grow, ceil along those that shrink.
- Outputs 3 and 4 of BatchNormalization in training: the mean and the variance of the batch.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import TensorProto

from clika_core._errors import invalid
from clika_core._ir.nodes import Node, Value


class Rewrite:
    """A node being edited, and the helper nodes that go before and after it."""

    def __init__(self, node: Node, opset: int) -> None:
        self.node = node
        self.opset = opset
        self.attributes = node.attributes
        self.before: list[Node] = []
        self.after: list[Node] = []

    def input(self, index: int) -> Value:
        """A required input."""
        value = self.node.input(index)
        if value is None:
            raise invalid(f"{self.node} lacks input {index}")
        return value

    def take(self, name: str) -> Any:
        """Remove a required attribute, and give its value."""
        if name not in self.attributes:
            raise invalid(f"{self.node} lacks the attribute {name}")
        return self.attributes.pop(name)

    def set_input(self, index: int, value: Value) -> None:
        inputs = self.node.inputs
        inputs += [None] * (index + 1 - len(inputs))
        inputs[index] = value

    def move_to_input(self, name: str, index: int, dtype: type = np.int64) -> None:
        """Turn an attribute, if it is there, into a constant input."""
        if name in self.attributes:
            self.set_input(index, Value.of(np.array(self.take(name), dtype)))

    def compute(self, op_type: str, *inputs: Value, **attributes: Any) -> Value:
        """The result of a helper that runs before the node."""
        result = self._intermediate()
        self.before.append(Node(op_type, list(inputs), [result], attributes))
        return result

    def like_data(self, number: float) -> Value:
        """A float attribute in the type of the first input, which is not known yet."""
        return self.compute("CastLike", Value.of(np.float32(number)), self.input(0))

    def finish_output(self, index: int, op_type: str, *inputs: Value, **attributes: Any) -> None:
        """Pass an output, if it is there, through a helper that runs after the node."""
        outputs = self.node.outputs
        if index < len(outputs) and outputs[index] is not None:
            raw = self._intermediate()
            self.after.append(Node(op_type, [raw, *inputs], [outputs[index]], attributes))
            outputs[index] = raw

    def _intermediate(self) -> Value:
        output = next((value.name for value in self.node.outputs if value is not None), self.node.op_type)
        return Value(f"{output}/{len(self.before) + len(self.after)}")


Rule = Callable[[Rewrite], None]
RULES: dict[str, list[tuple[int, Rule]]] = {}


def normalize(node: Node, opset: int) -> list[Node]:
    """The nodes that compute what `node` means at version `opset` of its domain, into the same output values."""
    if node.domain:
        return [node]
    rewrite = Rewrite(node, opset)
    if opset < 6:
        node.attributes.pop("consumed_inputs", None)
    for version, rule in RULES.get(node.op_type, ()):
        if opset < version:
            rule(rewrite)
    return [*rewrite.before, node, *rewrite.after]


def before(version: int, *op_types: str) -> Callable[[Rule], Rule]:
    """Apply a rule to the operators in opsets below `version`. An operator's rules run in the order written."""

    def register(rule: Rule) -> Rule:
        for op_type in op_types:
            RULES.setdefault(op_type, []).append((version, rule))
        return rule

    return register


def _ints(*values: int) -> Value:
    return Value.of(np.array(values, np.int64))


# Attributes that became inputs.


@before(13, "ReduceSum", "Squeeze", "Unsqueeze")
@before(18, "ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceSumSquare")
@before(18, "ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd")
def _axes(rewrite: Rewrite) -> None:
    if rewrite.attributes.get("axes") == () and rewrite.node.op_type != "Unsqueeze":
        rewrite.take("axes")
    rewrite.move_to_input("axes", 1)


@before(5, "Reshape")
def _reshape(rewrite: Rewrite) -> None:
    rewrite.move_to_input("shape", 1)


@before(10, "Slice")
def _slice(rewrite: Rewrite) -> None:
    for index, name in enumerate(("starts", "ends", "axes"), 1):
        rewrite.move_to_input(name, index)


@before(13, "Split")
def _split(rewrite: Rewrite) -> None:
    if rewrite.node.input(1) is not None:  # opset 1 takes the lengths in the type of the data
        rewrite.set_input(1, rewrite.compute("Cast", rewrite.input(1), to=TensorProto.INT64))
    if lengths := rewrite.attributes.pop("split", None):
        rewrite.set_input(1, _ints(*lengths))


@before(10, "TopK")
def _top_k(rewrite: Rewrite) -> None:
    rewrite.set_input(1, _ints(rewrite.take("k")))


@before(11, "Pad")
def _pad(rewrite: Rewrite) -> None:
    rewrite.move_to_input("paddings" if rewrite.opset < 2 else "pads", 1)
    if value := rewrite.attributes.pop("value", 0.0):
        rewrite.set_input(2, rewrite.like_data(value))


@before(11, "Clip")
def _clip(rewrite: Rewrite) -> None:
    largest = float(np.finfo(np.float32).max) if rewrite.opset >= 6 else np.inf
    rewrite.set_input(1, rewrite.like_data(rewrite.attributes.pop("min", -largest)))
    rewrite.set_input(2, rewrite.like_data(rewrite.attributes.pop("max", largest)))


@before(12, "Dropout")
def _dropout(rewrite: Rewrite) -> None:
    rewrite.move_to_input("ratio", 1, np.float32)
    if rewrite.opset < 10:
        rewrite.finish_output(1, "CastLike", rewrite.input(0))


@before(20, "DFT")
def _dft(rewrite: Rewrite) -> None:
    rewrite.attributes.setdefault("axis", 1)
    rewrite.move_to_input("axis", 2)


# Attributes that were dropped, renamed or given other defaults.


@before(7, "BatchNormalization", "Dropout", "Gemm", "GRU", "LSTM", "RNN")
def _drop_hints(rewrite: Rewrite) -> None:
    for name in ("is_test", "broadcast", "output_sequence"):
        rewrite.attributes.pop(name, None)


@before(6, "Cast")
def _cast(rewrite: Rewrite) -> None:
    name = rewrite.take("to")
    codes = dict(TensorProto.DataType.items())
    if name not in codes:
        raise invalid(f"{rewrite.node}: {name!r} is not the name of an ONNX element type")
    rewrite.attributes["to"] = codes[name]


@before(4, "Concat")
def _concat(rewrite: Rewrite) -> None:
    rewrite.attributes.setdefault("axis", 1)


@before(6, "Selu")
def _selu(rewrite: Rewrite) -> None:
    rewrite.attributes.setdefault("alpha", 1.6732)
    rewrite.attributes.setdefault("gamma", 1.0507)


@before(29, "HammingWindow")
def _hamming_window(rewrite: Rewrite) -> None:
    rewrite.attributes.update(alpha=25 / 46, beta=21 / 46)


@before(13, "Softmax", "LogSoftmax", "Hardmax")
def _softmax(rewrite: Rewrite) -> None:
    if rewrite.attributes.setdefault("axis", 1) != -1:
        rewrite.attributes["flatten"] = 1


@before(16, "RoiAlign")
def _roi_align(rewrite: Rewrite) -> None:
    rewrite.attributes.setdefault("coordinate_transformation_mode", "output_half_pixel")


@before(20, "GridSample")
@before(7, "Upsample")
def _interpolation_names(rewrite: Rewrite) -> None:
    if rewrite.attributes.get("mode") in ("bilinear", "bicubic"):
        rewrite.attributes["mode"] = rewrite.attributes["mode"].removeprefix("bi")


@before(9, "Scan")
def _scan(rewrite: Rewrite) -> None:
    rewrite.attributes["batched"] = 1


# Operators that were replaced, or whose inputs changed their meaning.

EVERY_VERSION = 2**63


@before(EVERY_VERSION, "Scatter")
def _scatter(rewrite: Rewrite) -> None:
    rewrite.node.op_type = "ScatterElements"


@before(7, "Upsample")
def _upsample_image(rewrite: Rewrite) -> None:
    rewrite.attributes["scales"] = (1, 1, rewrite.take("height_scale"), rewrite.take("width_scale"))


@before(EVERY_VERSION, "Upsample")
@before(11, "Resize")
def _resize(rewrite: Rewrite) -> None:
    rewrite.move_to_input("scales", 1, np.float32)
    node, scales = rewrite.node, rewrite.input(1)
    grows = node.op_type == "Upsample" or (scales.constant is not None and np.all(scales.constant >= 1))
    node.op_type, node.inputs = "Resize", [rewrite.input(0), None, scales]
    rewrite.attributes["coordinate_transformation_mode"] = "asymmetric"
    if rewrite.attributes.get("mode", "nearest") == "nearest":
        rewrite.attributes["nearest_mode"] = "floor" if grows else "ceil_if_shrinking"


@before(6, "Tile")
def _tile(rewrite: Rewrite) -> None:
    """One count and its axis become a count for every axis."""
    tiles = rewrite.compute("Reshape", rewrite.compute("Cast", rewrite.input(1), to=TensorProto.INT64), _ints(1))
    rank = rewrite.compute("Size", rewrite.compute("Shape", rewrite.input(0)))
    counts = rewrite.compute("OneHot", rewrite.input(2), rank, rewrite.compute("Concat", _ints(1), tiles, axis=0))
    rewrite.node.inputs[1:] = [rewrite.compute("Reshape", counts, _ints(-1))]


def _align_second_input(rewrite: Rewrite, axis: int) -> None:
    """Append axes of size 1 to the second input, until it starts at `axis` of the first."""
    shape = rewrite.compute("Shape", rewrite.input(1))
    wanted_rank = rewrite.compute("Shape", rewrite.compute("Shape", rewrite.input(0), start=axis))
    missing = rewrite.compute("Max", rewrite.compute("Sub", wanted_rank, rewrite.compute("Shape", shape)), _ints(0))
    ones = rewrite.compute("ConstantOfShape", missing, value=np.ones(1, np.int64))
    aligned = rewrite.compute("Concat", shape, ones, axis=0)
    rewrite.set_input(1, rewrite.compute("Reshape", rewrite.input(1), aligned, allowzero=1))


@before(7, "Add", "And", "Div", "Equal", "Greater", "Less", "Mul", "Or", "Pow", "Sub", "Xor")
def _broadcast_from_axis(rewrite: Rewrite) -> None:
    axis = rewrite.attributes.pop("axis", None)
    if rewrite.attributes.pop("broadcast", 0) and axis is not None:
        _align_second_input(rewrite, axis)


@before(7, "PRelu")
def _slope_per_channel(rewrite: Rewrite) -> None:
    _align_second_input(rewrite, 1)


@before(9, "BatchNormalization")
def _statistics_per_element(rewrite: Rewrite) -> None:
    """With `spatial=0` each element of an image is a channel of its own."""
    if rewrite.attributes.pop("spatial", 1):
        return
    x, *parameters = (rewrite.input(index) for index in range(5))
    rewrite.finish_output(0, "Reshape", rewrite.compute("Shape", x), allowzero=1)
    for index in range(1, len(rewrite.node.outputs)):
        rewrite.finish_output(index, "Reshape", rewrite.compute("Shape", parameters[0]), allowzero=1)
    flat = [rewrite.compute("Reshape", parameter, _ints(-1)) for parameter in parameters]
    rewrite.node.inputs = [rewrite.compute("Flatten", x), *flat]


@before(14, "BatchNormalization")
def _training_by_outputs(rewrite: Rewrite) -> None:
    if any(output is not None for output in rewrite.node.outputs[1:]):
        rewrite.attributes["training_mode"] = 1


@before(21, "GroupNormalization")
def _parameters_per_group(rewrite: Rewrite) -> None:
    """The scale and the bias of each group are repeated for its channels."""
    channels = rewrite.compute("Shape", rewrite.input(0), start=1, end=2)
    for index in (1, 2):
        repeats = rewrite.compute("Div", channels, rewrite.compute("Shape", rewrite.input(index)))
        table = rewrite.compute("Expand", rewrite.compute("Unsqueeze", rewrite.input(index), _ints(1)), repeats)
        rewrite.set_input(index, rewrite.compute("Reshape", table, _ints(-1)))
