"""Turns the description of an operator into one graph with many calls of it, and the data sets for that graph."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np
import onnx
from numpy.random import Generator

from clika_core._types import Array
from clika_core.conformance._comparison import Tolerance
from clika_core.conformance._outputs import DataSet, ExpectedOutputs

Shape = tuple[int, ...]
#: Makes the elements of one input. Sums of them never cancel inexactly, so a relative tolerance is enough.
Filler = Callable[[Generator, Shape], Array]

#: Far finer than a step of float16 or TF32, which ONNX's own tolerance lets through.
FLOAT32 = Tolerance(relative=2e-5)
_USUAL = {"N": 3, "M": 5, "K": 2, "L": 2}
_MEDIUM = {"N": 67, "M": 131, "K": 3, "L": 4099}
# The same count in another shape, a square, single elements, nothing, whole vectors, and remainders after them.
_SIZES: Sequence[Mapping[str, int]] = (
    _USUAL | {"N": 5, "M": 3},
    {"N": 4, "M": 4, "K": 4, "L": 4},
    {"N": 1, "M": 1, "K": 1, "L": 1},
    {"N": 16, "M": 64, "K": 8, "L": 256},
    _USUAL | {"N": 1031},
    _USUAL | {"M": 4099},
    _USUAL | {"L": 2**20 + 3},
)
_EMPTY_SIZES = (_USUAL | {"N": 0, "L": 0}, _USUAL | {"M": 0}, _USUAL | {"K": 0})


def sixteenths(rng: Generator, shape: Shape) -> Array:
    """Of both signs, with zeros and ties. Their sums and products are exact."""
    return rng.integers(-128, 129, shape) / 16


def precise(scale: float, rng: Generator, shape: Shape) -> Array:
    """Of one sign, and with every bit of the mantissa in use."""
    return rng.uniform(0.5, 1.5, shape) * scale


def non_finite(rng: Generator, shape: Shape) -> Array:
    """Among zeros, for zero times infinity."""
    return rng.choice([np.nan, np.inf, -np.inf, 0, -0.0, 1, -2], shape, p=[0.08, 0.08, 0.08, 0.2, 0.06, 0.25, 0.25])


def full(value: float, rng: Generator, shape: Shape) -> Array:
    return np.full(shape, value)


def integers(bits: int, rng: Generator, shape: Shape) -> Array:
    """Of both signs, and never zero, so that they can divide."""
    return rng.integers(1, 2**bits, shape) * rng.choice([-1, 1], shape)


MODERATE: tuple[Filler, ...] = (functools.partial(precise, 1), functools.partial(precise, -1), sixteenths)
FINITE: tuple[Filler, ...] = (
    *MODERATE,
    *(functools.partial(precise, scale) for scale in (1e36, -1e18, 1e5, 1e-18, -1e-18)),
    *(functools.partial(full, value) for value in (0, 1)),
)
ANY_FLOATS = (*FINITE, non_finite, non_finite)


@attrs.frozen
class Call:
    """One node: the names of its operands, and its attributes."""

    operands: Sequence[str]
    attributes: Mapping[str, Any] = attrs.Factory(dict)


@attrs.frozen
class Subject:
    """An operator on one type. `formula` takes a call's operands, floats as float64, and its attributes."""

    op_type: str
    formula: Callable[..., Any]
    #: The dimensions of each input, which are numbers or the symbols N, M, K and L. L alone gets very large.
    inputs: Mapping[str, Sequence[int | str]]
    calls: Sequence[Call]
    constants: Mapping[str, Array] = attrs.Factory(dict)
    dtype: type = np.float32
    #: Each gives a data set. The first also fills the data sets of other sizes.
    fillers: Sequence[Filler] = ANY_FLOATS
    tolerance: Tolerance = FLOAT32
    takes_empty: bool = True

    def expected_outputs(self) -> ExpectedOutputs:
        rng, plain = np.random.default_rng(0), self.fillers[0]
        data_sets = [self._data_set(rng, _USUAL, filler) for filler in self.fillers]
        for sizes in (*_SIZES, *(_EMPTY_SIZES if self.takes_empty else ())):
            data_sets.append(self._data_set(rng, sizes, plain))
        data_sets += [self._data_set(rng, _MEDIUM, filler) for filler in self.fillers[-2:]]
        concurrent = [self._data_set(rng, sizes, plain) for sizes in (_MEDIUM, _MEDIUM, _MEDIUM, _USUAL, _MEDIUM)]
        return ExpectedOutputs(self._model(data_sets[0]), data_sets, self.tolerance, concurrent)

    def _data_set(self, rng: Generator, sizes: Mapping[str, int], filler: Filler) -> DataSet:
        shapes = {name: tuple(sizes[d] if isinstance(d, str) else d for d in ds) for name, ds in self.inputs.items()}
        inputs: dict[str, Array] = {name: np.asarray(filler(rng, shape), self.dtype) for name, shape in shapes.items()}
        wide = {
            name: x.astype(np.float64) if x.dtype.kind == "f" else x for name, x in {**inputs, **self.constants}.items()
        }
        with np.errstate(all="ignore"):
            exact = [np.asarray(self.formula(*map(wide.get, call.operands), **call.attributes)) for call in self.calls]
            return DataSet(inputs, [y.astype(self.dtype) if y.dtype.kind == "f" else y for y in exact])

    def _model(self, sample: DataSet) -> onnx.ModelProto:
        outputs = [f"{number}: {self.op_type}({', '.join(call.operands)})" for number, call in enumerate(self.calls)]
        graph = onnx.helper.make_graph(
            [
                onnx.helper.make_node(self.op_type, call.operands, [output], **call.attributes)
                for call, output in zip(self.calls, outputs, strict=True)
            ],
            self.op_type,
            [_declared(name, sample.inputs[name], dimensions) for name, dimensions in self.inputs.items()],
            [_declared(name, y, [None] * y.ndim) for name, y in zip(outputs, sample.outputs, strict=True)],
            [onnx.numpy_helper.from_array(array, name) for name, array in self.constants.items()],
        )
        return onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 18)], ir_version=8)


def _declared(name: str, like: Array, dimensions: Sequence[int | str | None]) -> onnx.ValueInfoProto:
    return onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(like.dtype), dimensions)
