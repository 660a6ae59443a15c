"""What the cases are written with."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import onnx
import onnx.parser
from numpy.random import Generator

from clika_core._types import Array
from clika_core.conformance._comparison import Tolerance

F16, F32, F64, I64 = np.float16, np.float32, np.float64, np.int64
TOLERANCE = Tolerance(relative=1e-3, absolute=1e-5)

_DOMAINS = ("local", "com.microsoft", "ai.onnx.ml")

#: A model, and the inputs and outputs of each data set, in the graph's order.
Example = tuple[onnx.ModelProto, Sequence[tuple[Sequence[Any], Sequence[Any]]]]
Builder = Callable[[Generator], Example]
BUILDERS: dict[str, Builder] = {}
#: Gives several examples of one fault, each with a label.
VariantsBuilder = Callable[[Generator], Iterable[tuple[str, Example]]]
VARIANTS_BUILDERS: dict[str, tuple[VariantsBuilder, Tolerance]] = {}


def case(build: Builder) -> Builder:
    BUILDERS[build.__name__] = build
    return build


def case_with_variants(tolerance: Tolerance = TOLERANCE) -> Callable[[VariantsBuilder], VariantsBuilder]:
    def register(build: VariantsBuilder) -> VariantsBuilder:
        VARIANTS_BUILDERS[build.__name__] = build, tolerance
        return build

    return register


def model(text: str, /, **initializers: Any) -> onnx.ModelProto:
    """Parse a graph in ONNX's text syntax. The keyword `opset` is its opset, and the others its initializers."""
    opset = initializers.pop("opset", 17)
    imports = f'"" : {opset}' + "".join(f', "{domain}" : 1' for domain in _DOMAINS if f"{domain}." in text)
    parsed = onnx.parser.parse_model(f"<ir_version: {9 if opset > 18 else 8}, opset_import: [{imports}]>\n{text}")
    parsed.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(x), n) for n, x in initializers.items())
    return parsed


def grid(rng: Generator, *shape: int) -> Array:
    """Multiples of 1/16 in [-2, 2]: short sums of products are exact in float32."""
    return (rng.integers(-32, 33, shape) / 16).astype(F32)


def ints(*values: int) -> Array:
    return np.array(values, I64)
