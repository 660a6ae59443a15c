"""What the cases are written with."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
import onnx.parser
from numpy.random import Generator

from clika_core._types import Array

F32, F64, I64 = np.float32, np.float64, np.int64

#: A model, and the inputs and outputs of each data set, in the graph's order.
Example = tuple[onnx.ModelProto, Sequence[tuple[Sequence[Any], Sequence[Any]]]]
Builder = Callable[[Generator], Example]
BUILDERS: dict[str, Builder] = {}


def case(build: Builder) -> Builder:
    BUILDERS[build.__name__] = build
    return build


def model(text: str, /, **initializers: Any) -> onnx.ModelProto:
    """Parse a graph in ONNX's text syntax. The keyword `opset` is its opset, and the others its initializers."""
    opset = initializers.pop("opset", 17)
    imports = f'"" : {opset}' + (', "local" : 1' if "local." in text else "")
    parsed = onnx.parser.parse_model(f"<ir_version: {9 if opset > 18 else 8}, opset_import: [{imports}]>\n{text}")
    parsed.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(x), n) for n, x in initializers.items())
    return parsed


def grid(rng: Generator, *shape: int) -> Array:
    """Multiples of 1/16 in [-2, 2]: short sums of products are exact in float32."""
    return (rng.integers(-32, 33, shape) / 16).astype(F32)


def ints(*values: int) -> Array:
    return np.array(values, I64)
