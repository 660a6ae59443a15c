"""Arithmetic, comparisons, logic and casts."""

import functools
from typing import Any

import numpy as np

from clika_core._ir.loops.builder import Builder
from clika_core._ir.loops.tensor import Tensor, apply, equal, is_nan, maximum, minimum, sqrt, where
from clika_core._ir.nodes import Node
from clika_core.ops._lowerings.registry import lowering, unless_float, unless_integer, unless_number

_BINARY = {"Sum": "add", "And": "and", "Or": "or", "Xor": "xor", "Equal": "eq", "Less": "lt", "LessOrEqual": "le"}
# Whole powers up to this are multiplied out.
SMALL_POWER = 4


@lowering("Sqrt", "Exp", "Log", "Erf", "Floor", "Ceil", "Round", "Sin", "Cos", "Tan", declines=unless_float)
@lowering("Asin", "Acos", "Atan", "Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh", "Log1p", declines=unless_float)
@lowering("Abs", "Neg", declines=unless_number)
def function(b: Builder, x: Tensor) -> Tensor:
    return apply(b.node.op_type.lower(), x)


@lowering("Add", "Sub", "Mul", "Div", "Min", "Max", "Sum", "Less", "LessOrEqual", declines=unless_number)
@lowering("And", "Or", "Xor", "BitwiseAnd", "BitwiseOr", "BitwiseXor", declines=unless_integer)
@lowering("Equal")
def binary(b: Builder, *inputs: Tensor) -> Tensor:
    name = b.node.op_type.removeprefix("Bitwise")
    op = _BINARY.get(name, name.lower())
    return functools.reduce(lambda total, x: apply(op, b.shallow(total), x), inputs)


@lowering("Mean", declines=unless_float)
def mean(b: Builder, *inputs: Tensor) -> Tensor:
    return functools.reduce(lambda total, x: b.shallow(total) + x, inputs) / len(inputs)


@lowering("Greater", "GreaterOrEqual", declines=unless_number)
def greater(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    return x > y if b.node.op_type == "Greater" else x >= y


@lowering("Not", "BitwiseNot", declines=unless_integer)
def invert(b: Builder, x: Tensor) -> Tensor:
    return ~x


@lowering("Reciprocal", declines=unless_float)
def reciprocal(b: Builder, x: Tensor) -> Tensor:
    return 1 / x


@lowering("Sign", declines=unless_number)
def sign(b: Builder, x: Tensor) -> Tensor:
    return where(x > 0, 1, x if x.dtype.kind == "u" else where(x < 0, -1, x))


def _unknown_mod(node: Node) -> str | None:
    return unless_number(node) or (None if node.attributes.get("fmod", 0) in (0, 1) else "invalid fmod")


@lowering("Mod", declines=_unknown_mod)
def mod(b: Builder, x: Tensor, y: Tensor, *, fmod: int = 0) -> Tensor:
    rest = apply("rem", x, y)
    if fmod or x.dtype.kind == "u":
        return rest
    return where(~equal(rest, 0) & ((rest < 0) ^ (y < 0)), rest + y, rest)


def _unknown_shift(node: Node) -> str | None:
    is_known = node.attributes.get("direction") in ("LEFT", "RIGHT")
    return unless_number(node) or unless_integer(node) or (None if is_known else "unknown direction")


@lowering("BitShift", declines=_unknown_shift)
def bit_shift(b: Builder, x: Tensor, y: Tensor, *, direction: str) -> Tensor:
    """A count that is negative or past the width shifts every bit out."""
    last = 8 * x.dtype.itemsize - 1
    count = y & last
    emptied = apply("shr", x, last) if direction == "RIGHT" and x.dtype.kind == "i" else 0
    return where(equal(count, y), apply("shl" if direction == "LEFT" else "shr", x, count), emptied)


@lowering("Pow", declines=unless_number)
def power(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    exponent = y.expr.payload if y.expr.op == "const" else np.nan
    if exponent in range(1, SMALL_POWER + 1):
        return functools.reduce(Tensor.__mul__, [x] * int(exponent))
    if x.dtype.kind in "iu" and y.dtype.kind in "iu":
        return _whole_power(b, x, y)
    if exponent == 0.5 and x.dtype.kind == "f":
        return where(equal(x, -np.inf), np.inf, sqrt(x))
    wide = x.dtype if y.dtype == x.dtype else np.dtype(np.float64)
    return apply("pow", x.cast(wide), y.cast(wide))


def raised(x: Tensor, exponent: float) -> Tensor:
    """For floats that are not negative. Square roots are much quicker than the general power."""
    return sqrt(x) * sqrt(sqrt(x)) if exponent == 0.75 else power(x.builder, x, x.builder.number(exponent, x.dtype))


def _whole_power(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    """By squaring, which wraps as multiplying does. A negative exponent leaves nothing of any base but 1 and -1."""
    is_known = y.expr.op == "const" and y.expr.payload >= 0
    x, y, total = b.store(x), y if is_known else b.store(y), b.number(1, x.dtype)
    square = x
    for bit in range(y.expr.payload.bit_length() if is_known else 8 * y.dtype.itemsize):
        is_set = b.number(y.expr.payload >> bit & 1, bool) if is_known else (apply("shr", y, bit) & 1).cast(bool)
        total, square = b.shallow(where(is_set, total * square, total)), b.shallow(square * square)
    return total if is_known else where((y < 0) & ~equal(abs(x), 1), 0, total)


@lowering("IsNaN", declines=unless_float)
def nan_test(b: Builder, x: Tensor) -> Tensor:
    return is_nan(x)


@lowering("IsInf", declines=unless_float)
def infinity_test(b: Builder, x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return (equal(x, -np.inf) & bool(detect_negative)) | (equal(x, np.inf) & bool(detect_positive))


@lowering("Where")
def select(b: Builder, condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return where(condition, x, y)


@lowering("Clip", declines=unless_number)
def clip(b: Builder, x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    x = x if low is None else maximum(x, low.reshape(()))
    return x if high is None else minimum(x, high.reshape(()))


@lowering("Cast", "CastLike")
def cast(b: Builder, x: Tensor, *_: Tensor, dtype: np.dtype, saturate: int = 1, round_mode: Any = "up") -> Tensor:
    return x.cast(dtype)
