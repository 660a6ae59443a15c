"""Arithmetic, comparisons and logic."""

import functools
from typing import Any

import numpy as np

from clika_core._ir.assumptions import Undecided
from clika_core._ir.loops.builder import Builder
from clika_core._ir.loops.tensor import Tensor, apply, equal, exp, is_nan, maximum, minimum, sqrt, tanh, where
from clika_core._ir.nodes import Node
from clika_core._plugins.operators import Operator
from clika_core.ops._catalog import several
from clika_core.ops._context import Context, Fact, Inferred, check, common_type, result
from clika_core.ops._declining import unless_float, unless_integer, unless_number
from clika_core.ops._upgrading import Rewrite, align_second_input

_BINARY = {"Sum": "add", "And": "and", "Or": "or", "Xor": "xor", "Equal": "eq", "Less": "lt", "LessOrEqual": "le"}
# Whole powers up to this are multiplied out.
SMALL_POWER = 4


def infer_unary(c: Context, x: Fact, **attributes: Any) -> Inferred:
    return result(x.dtype, x.shape, **attributes)


def lower_function(b: Builder, x: Tensor) -> Tensor:
    return apply(b.node.op_type.lower(), x)


def lower_invert(b: Builder, x: Tensor) -> Tensor:
    return ~x


def exp_minus_one(x: Tensor) -> Tensor:
    """For x <= 1, without cancellation near zero."""
    half = tanh(x * 0.5)
    return (half + half) / (1 - half)


def lower_expm1(b: Builder, x: Tensor) -> Tensor:
    return where(abs(x) < 1, exp_minus_one(x), exp(x) - 1)


def lower_reciprocal(b: Builder, x: Tensor) -> Tensor:
    return 1 / x


def lower_sign(b: Builder, x: Tensor) -> Tensor:
    return where(x > 0, 1, x if x.dtype.kind == "u" else where(x < 0, -1, x))


def upgrade_broadcast_from_axis(rewrite: Rewrite) -> None:
    axis = rewrite.attributes.pop("axis", None)
    if rewrite.attributes.pop("broadcast", 0) and axis is not None:
        align_second_input(rewrite, axis)


def infer_arithmetic(c: Context, *inputs: Fact, **attributes: Any) -> Inferred:
    return result(common_type(*inputs), c.broadcast(*(x.shape for x in inputs)), **attributes)


def lower_binary(b: Builder, *inputs: Tensor) -> Tensor:
    name = b.node.op_type.removeprefix("Bitwise")
    op = _BINARY.get(name, name.lower())
    return functools.reduce(lambda total, x: apply(op, b.shallow(total), x), inputs)


def infer_comparison(c: Context, a: Fact, b: Fact) -> Inferred:
    common_type(a, b)
    return result(bool, c.broadcast(a.shape, b.shape))


def lower_greater(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    return x > y if b.node.op_type == "Greater" else x >= y


def lower_mean(b: Builder, *inputs: Tensor) -> Tensor:
    return functools.reduce(lambda total, x: b.shallow(total) + x, inputs) / len(inputs)


def _unknown_mod(node: Node) -> str | None:
    return unless_number(node) or (None if node.attributes.get("fmod", 0) in (0, 1) else "invalid fmod")


def lower_mod(b: Builder, x: Tensor, y: Tensor, *, fmod: int = 0) -> Tensor:
    rest = apply("rem", x, y)
    if fmod or x.dtype.kind == "u":
        return rest
    return where(~equal(rest, 0) & ((rest < 0) ^ (y < 0)), rest + y, rest)


def infer_power(c: Context, x: Fact, y: Fact) -> Inferred:
    return result(x.dtype, c.broadcast(x.shape, y.shape))


def _whole_power(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    """By squaring, which wraps as multiplying does. A negative exponent leaves nothing of any base but 1 and -1."""
    is_known = y.expr.op == "const" and y.expr.payload >= 0
    x, y, total = b.store(x), y if is_known else b.store(y), b.number(1, x.dtype)
    square = x
    for bit in range(y.expr.payload.bit_length() if is_known else 8 * y.dtype.itemsize):
        is_set = b.number(y.expr.payload >> bit & 1, bool) if is_known else (apply("shr", y, bit) & 1).cast(bool)
        total, square = b.shallow(where(is_set, total * square, total)), b.shallow(square * square)
    return total if is_known else where((y < 0) & ~equal(abs(x), 1), 0, total)


def lower_power(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    exponent = y.expr.payload if y.expr.op == "const" else np.nan
    if exponent in range(1, SMALL_POWER + 1):
        return functools.reduce(Tensor.__mul__, [x] * int(exponent))
    if x.dtype.kind in "iu" and y.dtype.kind in "iu":
        return _whole_power(b, x, y)
    if exponent == 0.5 and x.dtype.kind == "f":
        return where(equal(x, -np.inf), np.inf, sqrt(x))
    wide = x.dtype if y.dtype == x.dtype else np.dtype(np.float64)
    return apply("pow", x.cast(wide), y.cast(wide))


def _unknown_shift(node: Node) -> str | None:
    is_known = node.attributes.get("direction") in ("LEFT", "RIGHT")
    return unless_number(node) or unless_integer(node) or (None if is_known else "unknown direction")


def lower_bit_shift(b: Builder, x: Tensor, y: Tensor, *, direction: str) -> Tensor:
    """A count that is negative or past the width shifts every bit out."""
    last = 8 * x.dtype.itemsize - 1
    count = y & last
    emptied = apply("shr", x, last) if direction == "RIGHT" and x.dtype.kind == "i" else 0
    return where(equal(count, y), apply("shl" if direction == "LEFT" else "shr", x, count), emptied)


def upgrade_clip(rewrite: Rewrite) -> None:
    largest = float(np.finfo(np.float32).max) if rewrite.opset >= 6 else np.inf
    rewrite.set_input(1, rewrite.like_data(rewrite.attributes.pop("min", -largest)))
    rewrite.set_input(2, rewrite.like_data(rewrite.attributes.pop("max", largest)))


def infer_clip(c: Context, x: Fact, low: Fact | None = None, high: Fact | None = None) -> Inferred:
    if any(bound is not None and any(dim != 1 for dim in bound.shape) for bound in (low, high)):
        raise Undecided
    return result(common_type(x, low, high), x.shape)


def lower_clip(b: Builder, x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    x = x if low is None else maximum(x, low.reshape(()))
    return x if high is None else minimum(x, high.reshape(()))


def infer_predicate(c: Context, x: Fact, **attributes: Any) -> Inferred:
    return result(bool, x.shape, **attributes)


def lower_nan_test(b: Builder, x: Tensor) -> Tensor:
    return is_nan(x)


def lower_infinity_test(b: Builder, x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return (equal(x, -np.inf) & bool(detect_negative)) | (equal(x, np.inf) & bool(detect_positive))


def infer_where(c: Context, condition: Fact, a: Fact, b: Fact) -> Inferred:
    check(condition.dtype == bool, f"the condition must be bool, found {condition.dtype}")
    return result(common_type(a, b), c.broadcast(condition.shape, a.shape, b.shape))


def lower_where(b: Builder, condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return where(condition, x, y)


def raised(x: Tensor, exponent: float) -> Tensor:
    """For floats that are not negative. Square roots are much quicker than the general power."""
    return (
        sqrt(x) * sqrt(sqrt(x)) if exponent == 0.75 else lower_power(x.builder, x, x.builder.number(exponent, x.dtype))
    )


OPERATORS = [
    *several("Abs Neg", shape=infer_unary, lower=lower_function, declines=unless_number),
    *several(
        "Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Floor Log Log1p Round Sin Sinh Sqrt Tan Tanh",
        shape=infer_unary,
        lower=lower_function,
        declines=unless_float,
    ),
    *several("BitwiseNot Not", shape=infer_unary, lower=lower_invert, declines=unless_integer),
    Operator("Expm1", shape=infer_unary, lower=lower_expm1, declines=unless_float),
    Operator("Reciprocal", shape=infer_unary, lower=lower_reciprocal, declines=unless_float),
    Operator("Sign", shape=infer_unary, lower=lower_sign, declines=unless_number),
    *several(
        "Add Mul Sub Div",
        upgrades={7: upgrade_broadcast_from_axis},
        shape=infer_arithmetic,
        lower=lower_binary,
        declines=unless_number,
    ),
    *several(
        "And Or Xor",
        upgrades={7: upgrade_broadcast_from_axis},
        shape=infer_arithmetic,
        lower=lower_binary,
        declines=unless_integer,
    ),
    *several("BitwiseAnd BitwiseOr BitwiseXor", shape=infer_arithmetic, lower=lower_binary, declines=unless_integer),
    Operator("Equal", upgrades={7: upgrade_broadcast_from_axis}, shape=infer_comparison, lower=lower_binary),
    Operator(
        "Greater",
        upgrades={7: upgrade_broadcast_from_axis},
        shape=infer_comparison,
        lower=lower_greater,
        declines=unless_number,
    ),
    Operator("GreaterOrEqual", shape=infer_comparison, lower=lower_greater, declines=unless_number),
    Operator(
        "Less",
        upgrades={7: upgrade_broadcast_from_axis},
        shape=infer_comparison,
        lower=lower_binary,
        declines=unless_number,
    ),
    Operator("LessOrEqual", shape=infer_comparison, lower=lower_binary, declines=unless_number),
    *several("Max Min Sum", shape=infer_arithmetic, lower=lower_binary, declines=unless_number),
    Operator("Mean", shape=infer_arithmetic, lower=lower_mean, declines=unless_float),
    Operator("Mod", shape=infer_arithmetic, lower=lower_mod, declines=_unknown_mod),
    Operator(
        "Pow", upgrades={7: upgrade_broadcast_from_axis}, shape=infer_power, lower=lower_power, declines=unless_number
    ),
    Operator("BitShift", shape=infer_arithmetic, lower=lower_bit_shift, declines=_unknown_shift),
    Operator("Clip", upgrades={11: upgrade_clip}, shape=infer_clip, lower=lower_clip, declines=unless_number),
    Operator("IsNaN", shape=infer_predicate, lower=lower_nan_test, declines=unless_float),
    Operator("IsInf", shape=infer_predicate, lower=lower_infinity_test, declines=unless_float),
    Operator("Where", shape=infer_where, lower=lower_where),
]
