"""Arithmetic, comparison, logic and bit operators."""

import functools
from collections.abc import Callable

import numpy as np

from clika_core.backend import Array
from clika_cpu.kernels.arguments import require_choice, require_same_type, single
from clika_cpu.kernels.erf import erf
from clika_cpu.kernels.numerics import is_integer, rounds_once, truncated_quotient, widened
from clika_cpu.kernels.registry import kernel

UNARY: dict[str, Callable[[Array], Array]] = {
    "Abs": np.abs,
    "Acos": np.arccos,
    "Acosh": np.arccosh,
    "Asin": np.arcsin,
    "Asinh": np.arcsinh,
    "Atan": np.arctan,
    "Atanh": np.arctanh,
    "BitwiseNot": np.invert,
    "Ceil": np.ceil,
    "Cos": np.cos,
    "Cosh": np.cosh,
    "Erf": erf,
    "Exp": np.exp,
    "Expm1": np.expm1,
    "Floor": np.floor,
    "Log": np.log,
    "Log1p": np.log1p,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Reciprocal": np.reciprocal,
    "Round": np.rint,
    "Sign": np.sign,
    "Sin": np.sin,
    "Sinh": np.sinh,
    "Sqrt": np.sqrt,
    "Tan": np.tan,
    "Tanh": np.tanh,
}
BINARY: dict[str, np.ufunc] = {
    "Add": np.add,
    "And": np.logical_and,
    "BitwiseAnd": np.bitwise_and,
    "BitwiseOr": np.bitwise_or,
    "BitwiseXor": np.bitwise_xor,
    "Equal": np.equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Mul": np.multiply,
    "Or": np.logical_or,
    "Sub": np.subtract,
    "Xor": np.logical_xor,
}
VARIADIC: dict[str, np.ufunc] = {"Max": np.maximum, "Min": np.minimum, "Sum": np.add}


def _unary(function: Callable[[Array], Array], x: Array) -> Array:
    return function(widened(x)).astype(x.dtype, copy=False)


def _binary(ufunc: np.ufunc, a: Array, b: Array) -> Array:
    require_same_type(a, b)
    return ufunc(a, b)


def _variadic(ufunc: np.ufunc, first: Array, *others: Array) -> Array:
    require_same_type(first, *others)
    return functools.reduce(ufunc, map(widened, others), widened(first)).astype(first.dtype, copy=False)


def _register(
    apply: Callable[..., Array], functions: dict[str, Callable[[Array], Array]] | dict[str, np.ufunc]
) -> None:
    for op_type, function in functions.items():
        kernel(op_type)(functools.partial(apply, function))


_register(_unary, UNARY)
_register(_binary, BINARY)
_register(_variadic, VARIADIC)


@kernel("Mean")
@rounds_once
def mean(*inputs: Array) -> Array:
    return _variadic(np.add, *inputs) / len(inputs)


@kernel("Div")
def div(a: Array, b: Array) -> Array:
    require_same_type(a, b)
    return truncated_quotient(a, b) if is_integer(a.dtype) else a / b


@kernel("Mod")
@rounds_once
def mod(a: Array, b: Array, *, fmod: int = 0) -> Array:
    require_choice("fmod", fmod, (0, 1))
    return _binary(np.fmod if fmod else np.remainder, a, b)


@kernel("Pow")
@rounds_once
def power(base: Array, exponent: Array) -> Array:
    if exponent.ndim == 0 and exponent == 2:
        return base * base
    if not (is_integer(base.dtype) and is_integer(exponent.dtype)):
        return np.power(base, exponent)
    # Unsigned powers wrap to the same bits, and keep the parity of a negative exponent, which is all that ±1 needs.
    wrapped = np.power(base.astype(np.uint64), exponent.astype(np.uint64))
    return np.where((exponent < 0) & (np.abs(base) != 1), 0, wrapped)


@kernel("BitShift")
def bit_shift(x: Array, y: Array, *, direction: str) -> Array:
    require_choice("direction", direction, ("LEFT", "RIGHT"))
    return _binary(np.left_shift if direction == "LEFT" else np.right_shift, x, y)


@kernel("Clip")
@rounds_once
def clip(x: Array, low: Array | None = None, high: Array | None = None) -> Array:
    require_same_type(x, low, high)
    x = x if low is None else np.maximum(x, single("min", low))
    return x if high is None else np.minimum(x, single("max", high))


@kernel("IsNaN")
def is_nan(x: Array) -> Array:
    return np.isnan(widened(x))


@kernel("IsInf")
def is_inf(x: Array, *, detect_negative: int = 1, detect_positive: int = 1) -> Array:
    x = widened(x)
    return np.isinf(x) & np.where(x < 0, bool(detect_negative), bool(detect_positive))


@kernel("Where")
def where(condition: Array, x: Array, y: Array) -> Array:
    require_same_type(x, y)
    return np.where(condition, x, y)
