"""Operators that compute each element from the elements at the same place."""

from typing import Any

from clika_core._ir.assumptions import Undecided
from clika_core.ops._context import Context, Fact, Inferred, check, common_type, element_type, result, rule


@rule("Abs", "Neg", "Sign", "Ceil", "Floor", "Round", "Sqrt", "Reciprocal", "Exp", "Log", "Erf", "Not", "BitwiseNot")
@rule("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh", "Identity")
@rule("Relu", "LeakyRelu", "ThresholdedRelu", "Elu", "Selu", "Celu", "Gelu", "Sigmoid", "HardSigmoid", "HardSwish")
@rule("Swish", "Mish", "Softplus", "Softsign", "Shrink", "Log1p", "Expm1")
def unary(c: Context, x: Fact, **attributes: Any) -> Inferred:
    return result(x.dtype, x.shape, **attributes)


@rule("IsNaN", "IsInf")
def predicate(c: Context, x: Fact, **attributes: Any) -> Inferred:
    return result(bool, x.shape, **attributes)


@rule("Add", "Sub", "Mul", "Div", "Mod", "Min", "Max", "Sum", "Mean", "And", "Or", "Xor")
@rule("BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitShift")
def arithmetic(c: Context, *inputs: Fact, **attributes: Any) -> Inferred:
    return result(common_type(*inputs), c.broadcast(*(x.shape for x in inputs)), **attributes)


@rule("Pow")
def power(c: Context, x: Fact, y: Fact) -> Inferred:
    return result(x.dtype, c.broadcast(x.shape, y.shape))


@rule("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")
def comparison(c: Context, a: Fact, b: Fact) -> Inferred:
    common_type(a, b)
    return result(bool, c.broadcast(a.shape, b.shape))


@rule("Where")
def where(c: Context, condition: Fact, a: Fact, b: Fact) -> Inferred:
    check(condition.dtype == bool, f"the condition must be bool, found {condition.dtype}")
    return result(common_type(a, b), c.broadcast(condition.shape, a.shape, b.shape))


@rule("Clip")
def clip(c: Context, x: Fact, low: Fact | None = None, high: Fact | None = None) -> Inferred:
    if any(bound is not None and any(dim != 1 for dim in bound.shape) for bound in (low, high)):
        raise Undecided
    return result(common_type(x, low, high), x.shape)


@rule("PRelu")
def prelu(c: Context, x: Fact, slope: Fact) -> Inferred:
    c.broadcast_to(slope, x.shape)
    return result(common_type(x, slope), x.shape)


@rule("GeGLU", "SwiGLU")
def gated(c: Context, gate: Fact, value: Fact, **attributes: Any) -> Inferred:
    c.require_shape(value, gate.shape)
    return result(common_type(gate, value), gate.shape, **attributes)


@rule("Cast")
def cast(c: Context, x: Fact, *, to: int, **rounding: Any) -> Inferred:
    return result(element_type(to), x.shape, dtype=element_type(to), **rounding)


@rule("CastLike")
def cast_like(c: Context, x: Fact, like: Fact, **rounding: Any) -> Inferred:
    return result(like.dtype, x.shape, dtype=like.dtype, **rounding)


@rule("Dropout")
def dropout(c: Context, x: Fact, ratio: Fact | None = None, training: Fact | None = None, *, seed: int = 0) -> Inferred:
    if training is not None and c.fix(c.scalar(training)):
        raise Undecided
    return Inferred([(x.dtype, x.shape), (element_type(9), x.shape)])


@rule("RandomNormalLike", "RandomUniformLike", "Bernoulli")
def random_like(c: Context, x: Fact, *, dtype: int | None = None, **distribution: Any) -> Inferred:
    return result(x.dtype if dtype is None else element_type(dtype), x.shape)
