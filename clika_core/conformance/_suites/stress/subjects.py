"""The operators of the stress suite, each with its formula and the ways in which it is called.

Every graph calls its operator at least twice on one shape, which shows a kernel that reuses its result's buffer.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from clika_core._types import Array
from clika_core.conformance._comparison import Tolerance
from clika_core.conformance._suites.stress.building import FINITE, MODERATE, Call, Subject, integers, precise

SUBJECTS: dict[str, Subject] = {}
_APPROXIMATED = Tolerance(relative=1e-4, absolute=1e-6)
_HALF: dict[str, Any] = {"dtype": np.float16, "fillers": MODERATE, "tolerance": Tolerance(2e-3, 1e-3)}
_MATRICES = {"a": ("N", "M"), "b": ("N", "M")}


def _add(subject: Subject, form: str = "") -> None:
    SUBJECTS["_".join(filter(None, [subject.op_type.lower(), form, np.dtype(subject.dtype).name]))] = subject


def _calls(operands: str, **attributes: Any) -> list[Call]:
    """From text such as "a b, b a"."""
    return [Call(names.split(), attributes) for names in operands.split(",")]


def _weights(shape: tuple[int, ...], dtype: type) -> dict[str, Array]:
    """Two that differ in one element only, and a negative one. The floats need 14 bits, and so are no float16."""
    first = np.random.default_rng(0).integers(1, 4, shape) * (1 + 2**-12)
    second = first.copy()
    second.flat[second.size // 2] *= 2
    return {"w": first.astype(dtype), "w_twin": second.astype(dtype), "w_negative": (-first).astype(dtype)}


def _unary(op_type: str, formula: Callable[..., Any], *settings: Mapping[str, Any], **fields: Any) -> None:
    inputs = _MATRICES | {"scalar": (), "long": ("L",), "deep": (2, "K", 1, 3, "K", 2)}
    calls = _calls("a, b, scalar, long, deep") + [Call(["a"], attributes) for attributes in settings]
    _add(Subject(op_type, formula, inputs, calls, **fields))


def _binary(op_type: str, formula: Callable[..., Any], dtype: type = np.float32, **fields: Any) -> None:
    inputs = _MATRICES | {"row": ("M",), "column": ("N", 1), "block": ("K", 1, "M"), "scalar": (), "one": (1, 1, 1)}
    inputs |= {"long": ("L",), "narrow": ("N", 7), "deep": (2, 1, "K", 1, 1, "M"), "other_deep": (2, 1, 2, 1, 1)}
    calls = _calls("a b, b a, a a, a row, column a, row column, block column, scalar a, scalar scalar, a one")
    calls += _calls("deep other_deep, long scalar, narrow w, narrow w_twin, w_negative narrow")
    _add(Subject(op_type, formula, inputs, calls, _weights((7,), dtype), dtype, **fields))


def _integer_binary(op_type: str, formula: Callable[..., Any], bits: int = 62) -> None:
    """The large values are past 2**53, where float64 stops counting."""
    _binary(op_type, formula, np.int64, fillers=[functools.partial(integers, width) for width in (4, 2, bits)])


def _reduction(op_type: str, function: Callable[..., Any], **fields: Any) -> None:
    def formula(x: Array, axes: Array | None = None, *, keepdims: int = 1) -> Any:
        return function(x, None if axes is None else tuple(axes), keepdims=bool(keepdims))

    axes = {"last": np.array([-1]), "first": np.array([0]), "outer": np.array([-1, -3])}
    calls = _calls("a last, b last, block outer, vector") + _calls("a first, block first", keepdims=0)
    _add(Subject(op_type, formula, _MATRICES | {"block": ("K", "N", "M"), "vector": ("M",)}, calls, axes, **fields))


def _along_axes(op_type: str, formula: Callable[..., Any], operands: str = "block", **fields: Any) -> None:
    calls = _calls(operands.replace("block", "twin"), axis=-1)
    calls += [Call(operands.split(), {"axis": axis}) for axis in (-1, -2, 0)]
    _add(Subject(op_type, formula, {"block": ("K", "N", "M"), "twin": ("K", "N", "M")}, calls, **fields))


def _products(**fields: Any) -> None:
    inputs: dict[str, tuple[int | str, ...]] = {"a": ("N", "M"), "a_twin": ("N", "M"), "narrow": ("N", 7)}
    inputs |= {"b": ("M", "K"), "b_twin": ("M", "K"), "wide": ("M", "N"), "flat": (7, "M")}
    calls = _calls("a b, a_twin b, a b_twin, a wide, narrow w, narrow w_twin, narrow w_negative, w flat")
    _add(Subject("MatMul", np.matmul, inputs, calls, _weights((7, 7), fields.get("dtype", np.float32)), **fields))


def _power(name: str, exponent: Any) -> None:
    """A constant exponent invites a rewrite. Each has a graph of its own, so that a device may take only some."""
    constants = {"exponent": np.array(exponent, np.float32)}
    inputs, calls = {"a": ("N", 2), "b": ("N", 2)}, _calls("a exponent, b exponent")
    _add(Subject("Pow", np.power, inputs, calls, constants, fillers=MODERATE, tolerance=_APPROXIMATED), name)


def _subnormals(op_type: str, formula: Callable[..., Any], operands: str, scale: float) -> None:
    """A case of its own, so that a device which flushes them to zero can list just that as a gap."""
    fillers = [functools.partial(precise, scale)]
    _add(Subject(op_type, formula, _MATRICES, _calls(operands), fillers=fillers), "subnormal")


def _leaky_relu(x: Array, *, alpha: float = 0.01) -> Array:
    return np.where(x < 0, alpha * x, x)


def _elu(x: Array, *, alpha: float = 1) -> Array:
    return np.where(x < 0, alpha * np.expm1(x), x)


def _softmax(x: Array, *, axis: int) -> Array:
    powers = np.exp(x - x.max(axis, keepdims=True, initial=-np.inf))
    return powers / powers.sum(axis, keepdims=True)


def _divide_toward_zero(a: Array, b: Array) -> Array:
    return np.sign(a) * np.sign(b) * (np.abs(a) // np.abs(b))


def _gemm(
    a: Array, b: Array, c: Array, *, alpha: float = 1, beta: float = 1, transA: int = 0, transB: int = 0
) -> Array:
    return alpha * ((a.T if transA else a) @ (b.T if transB else b)) + beta * c


_unary("Identity", np.positive)
_unary("Neg", np.negative)
_unary("Abs", np.abs)
_unary("Floor", np.floor)
_unary("Round", np.rint)
_unary("Sqrt", np.sqrt)
_unary("Relu", lambda x: np.maximum(x, 0))
_unary("LeakyRelu", _leaky_relu, {"alpha": 0.0}, {"alpha": 0.3}, {"alpha": 2.5}, {"alpha": -0.5})
_unary("Elu", _elu, {"alpha": 0.0}, {"alpha": 2.5}, tolerance=_APPROXIMATED)
_unary("Exp", np.exp, tolerance=_APPROXIMATED)
_unary("Log", np.log, tolerance=_APPROXIMATED)
_unary("Tanh", np.tanh, tolerance=_APPROXIMATED)
_unary("Sigmoid", lambda x: 1 / (1 + np.exp(-x)), tolerance=_APPROXIMATED)
_unary("Erf", np.vectorize(math.erf, [np.float64]), tolerance=_APPROXIMATED)

_binary("Add", np.add)
_binary("Sub", np.subtract)
_binary("Mul", np.multiply)
_binary("Div", np.divide)
_binary("Greater", np.greater)
_binary("Max", np.maximum, fillers=FINITE)  # The specification does not say what a maximum makes of NaN.
_binary("Add", np.add, **_HALF)
_integer_binary("Add", np.add)
_integer_binary("Mul", np.multiply, bits=31)
_integer_binary("Div", _divide_toward_zero)
_integer_binary("Mod", np.mod)

_subnormals("Relu", lambda x: np.maximum(x, 0), "a, b", 1e-40)
_subnormals("Add", np.add, "a b, a a", 1e-40)
_subnormals("Mul", np.multiply, "a b, a a", 1e-20)

_power("square", 2)
_power("cube", 3)
_power("inverse_square", -2)
_power("fraction", 2.5)
_power("by_column", [2, 3])
_power("more_axes", [[[2]]])

_reduction("ReduceSum", np.sum)
_reduction("ReduceSum", np.sum, **_HALF)
_reduction("ReduceMean", np.mean, takes_empty=False, **_HALF)
_reduction("ReduceMax", np.max, fillers=FINITE, takes_empty=False)
_along_axes("Softmax", _softmax, fillers=FINITE, tolerance=_APPROXIMATED)
_along_axes("ArgMax", lambda x, axis: np.argmax(x, axis, keepdims=True), fillers=FINITE, takes_empty=False)
_along_axes("Concat", lambda *parts, axis: np.concatenate(parts, axis), "block twin block")

_products()
_products(**_HALF)
_add(
    Subject(
        "MatMul",
        np.matmul,
        {"a": ("K", "N", 7), "b": ("K", 7, "M"), "outer": (2, 2, 1, "N", 7), "one": (1, 7, "M"), "plain": ("N", 7)},
        _calls("a b, a one, outer b, plain b, a w, a w_twin"),
        _weights((2, 1, 7, 3), np.float32),
    ),
    "batches",
)
_add(
    Subject(
        "MatMul",
        np.matmul,
        {"u": ("M",), "v": ("M",), "a": ("K", "N", "M"), "b": ("K", "M", "N")},
        _calls("u v, v v, a v, u b"),
    ),
    "vectors",
)
_add(
    Subject(
        "Gemm",
        _gemm,
        {"a": ("N", "M"), "b": ("M", "K"), "a_t": ("M", "N"), "b_t": ("K", "M"), "row": ("K",), "column": ("N", 1)},
        [
            *_calls("a b row, a b column"),
            *_calls("a_t b row", transA=1, alpha=0.5),
            *_calls("a b_t column", transB=1, beta=2.0),
        ],
        fillers=(MODERATE[0], MODERATE[2]),
    )
)
