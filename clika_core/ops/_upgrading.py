"""What an upgrade edits a node with, and the upgrades that several families share.

Four old meanings have no cheap spelling in the newest opset, and become attributes of our own:

- `flatten=1` on Softmax, LogSoftmax and Hardmax: over all axes from `axis` on.
- `batched=1` on Scan: the form of opset 8, with a batch axis and sequence lengths.
- `nearest_mode="ceil_if_shrinking"` on Resize: floor along axes that grow, ceil along those that shrink.
- Outputs 3 and 4 of BatchNormalization in training: the mean and the variance of the batch.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from clika_core._errors import invalid
from clika_core._ir.nodes import Node, Value
from clika_core._plugins.operators import Operator

EVERY_VERSION = 2**63


class Rewrite:
    """What an upgrade gets: a `node` of the version `opset`, to edit in place until it has the newest form.

    `attributes` is the node's own dict. Helper nodes, which must be in their newest form, go `before` and `after` it.
    No type or shape is known yet.
    """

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
        """Replace or add an input. Missing ones before it count as omitted."""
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

    def become(self, op_type: str, *inputs: Value | None, **attributes: Any) -> None:
        """Turn the node into one of ONNX's own. It keeps its outputs, and the attributes that were not taken."""
        self.node.op_type, self.node.domain, self.node.inputs = op_type, "", list(inputs)
        self.attributes.update(attributes)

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


def replaced(upgrades: Mapping[str, Callable[[Rewrite], None]], domain: str = "") -> list[Operator]:
    """The records of operators that turn into others, whatever their version."""
    return [Operator(op_type, domain, upgrades={EVERY_VERSION: upgrade}) for op_type, upgrade in upgrades.items()]


def ints(*values: int) -> Value:
    return Value.of(np.array(values, np.int64))


def axes_to_input(rewrite: Rewrite) -> None:
    if rewrite.attributes.get("axes") == () and rewrite.node.op_type != "Unsqueeze":
        rewrite.take("axes")
    rewrite.move_to_input("axes", 1)


def drop_hints(rewrite: Rewrite) -> None:
    for name in ("is_test", "broadcast", "output_sequence"):
        rewrite.attributes.pop(name, None)


def rename_interpolation(rewrite: Rewrite) -> None:
    if rewrite.attributes.get("mode") in ("bilinear", "bicubic"):
        rewrite.attributes["mode"] = rewrite.attributes["mode"].removeprefix("bi")


def align_second_input(rewrite: Rewrite, axis: int) -> None:
    """Append axes of size 1 to the second input, until it starts at `axis` of the first."""
    shape = rewrite.compute("Shape", rewrite.input(1))
    wanted_rank = rewrite.compute("Shape", rewrite.compute("Shape", rewrite.input(0), start=axis))
    missing = rewrite.compute("Max", rewrite.compute("Sub", wanted_rank, rewrite.compute("Shape", shape)), ints(0))
    ones = rewrite.compute("ConstantOfShape", missing, value=np.ones(1, np.int64))
    aligned = rewrite.compute("Concat", shape, ones, axis=0)
    rewrite.set_input(1, rewrite.compute("Reshape", rewrite.input(1), aligned, allowzero=1))
