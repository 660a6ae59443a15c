"""Mathematical functions on vectors: the common float32 ones inline, the rest through the C library.

scripts/fit_approximations.py gives the coefficients.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from clika_cpu.jit.codegen.values import BOOL, F32, F64, I32, I64, Value

_EXP = (1.0, 0.4999937675, 0.1666693504, 0.04187514295, 0.008333320649)
_ERF = (
    (1.128379148, 0.1896649416, 0.05266785607, 0.003738272932, 0.0002850618139, 2.066502882e-06),
    (1.0, 0.5014189599, 0.1138182004, 0.01491412768, 0.001157360917, 3.827031124e-05),
)
_ERFC = (
    *(1.128389579, 0.6364578535, 0.1035874662, -0.0210107624),
    *(0.002079715205, 0.0001618818985, -6.581575764e-05, 4.978654282e-06),
)
_TANH = (
    (1.0, 0.1338102469, 0.003495586993, 2.060906437e-05, 1.335463853e-08),
    (1.0, 0.4671434029, 0.02587697787, 0.0003285632989, 7.776548481e-07),
)
_SIN = (1.0, -0.1666665669, 0.008333025197, -0.0001980742175, 2.601908378e-06)
# ln 2 in two parts, the first so short that its multiples are exact.
_LN2 = 0.693359375, math.log(2) - 0.693359375
# Adding one leaves a float32 or a float64 no fraction, with the whole number in its low bits.
_ROUNDER, _WIDE_ROUNDER = 1.5 * 2**23, 1.5 * 2**52


def apply(name: str, *operands: Value) -> Value:
    inline = _INLINE.get(name) if operands[0].dtype == F32 else None
    return inline(*operands) if inline else _from_c_library(name, operands)


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.f.constant(coefficients[-1], x.dtype, x.lanes)
    for coefficient in reversed(coefficients[:-1]):
        total = x.f.fma(total, x, coefficient)
    return total


def _reduced_exp(x: Value) -> tuple[Value, Value]:
    """exp(x) as a mantissa near 1, and `_ROUNDER` plus its power of two."""
    f = x.f
    shifted = f.fma(x, math.log2(math.e), _ROUNDER)
    whole = shifted - _ROUNDER
    rest = f.fma(whole, -_LN2[1], f.fma(whole, -_LN2[0], x))
    return f.fma(polynomial(rest, _EXP), rest, 1.0), shifted


def exp(x: Value) -> Value:
    f = x.f
    mantissa, shifted = _reduced_exp(f.min(f.max(x, -104.0), 89.0))
    if f.target.is_avx512 and x.lanes == 16:
        name, whole = "llvm.x86.avx512.mask.scalef.ps.512", shifted - _ROUNDER
        return f.call(name, x, mantissa, whole, mantissa, "i16 -1", "i32 4", pure=True)
    # In two steps, which reach both the subnormal numbers and infinity.
    power = shifted.bits_as(I32) - f.constant(_ROUNDER, F32).bits_as(I32)
    half = power >> 1
    return mantissa * ((half + 127) << 23).bits_as(F32) * ((power - half + 127) << 23).bits_as(F32)


def exp_of_negative(x: Value) -> Value:
    """For x <= 0. Results too small for a normal float are 0, since subnormal operands slow some CPUs down."""
    mantissa, shifted = _reduced_exp(x)
    return x.f.select(x < -87.0, 0.0, mantissa * ((shifted.bits_as(I32) + 127) << 23).bits_as(F32))


def _saturating(x: Value, limit: float, fraction: tuple[Sequence[float], Sequence[float]]) -> Value:
    """An odd function that is 1, to rounding, from `limit` on."""
    f, square = x.f, x * x
    inside = x * polynomial(square, fraction[0]) / polynomial(square, fraction[1])
    return f.select(square > limit * limit, f.intrinsic("copysign", 1.0, x), inside)


def erf_plus_one(x: Value) -> Value:
    """The heart of GELU. Taken as a whole it stays accurate where the sum would cancel."""
    size = x.f.intrinsic("fabs", x)
    tail = exp_of_negative(size * polynomial(size, [-coefficient for coefficient in _ERFC]))
    return x.f.select(x < 0.0, tail, 2.0 - tail)


def _reduced_log(x: Value, dtype: np.dtype, terms: int) -> tuple[Value, Value]:
    """For a positive x, its power of two and the logarithm of the rest, which is near 1."""
    f = x.f
    is_subnormal = x < 2.0**-126
    root_half = f.constant(math.sqrt(0.5), F32).bits_as(I32)
    bits = f.select(is_subnormal, x * 2.0**23, x).bits_as(I32) - root_half
    power = (bits >> 23).cast(F32) - f.select(is_subnormal, f.constant(23, F32), 0.0)
    mantissa = ((bits & 0x7FFFFF) + root_half).bits_as(F32).cast(dtype)
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    return power.cast(dtype), ratio * polynomial(ratio * ratio, [2 / n for n in range(1, 2 * terms, 2)])


def log(x: Value) -> Value:
    f, (power, series) = x.f, _reduced_log(x, F32, 5)
    finite = f.fma(power, _LN2[0], f.fma(power, _LN2[1], series))
    edge = f.select(x.equals(0.0), -math.inf, f.select(x < 0.0, math.nan, x))
    return f.select((x > 0.0) & (x < math.inf), finite, edge)


def log1p(x: Value) -> Value:
    """The second factor undoes the rounding of 1 + x."""
    rounded = x + 1.0
    return x.f.select(rounded.equals(1.0) | x.equals(math.inf), x, log(rounded) * (x / (rounded - 1.0)))


def _pow(x: Value, y: Value) -> Value:
    """In float64, so that a power that float32 can hold comes out exactly."""
    f, (x, y) = x.f, x.f.matched(x, y)
    power, series = _reduced_log(x, F64, 8)
    exponent = f.min(f.max(f.fma(series, math.log2(math.e), power) * y.cast(F64), -200.0), 200.0)
    shifted = exponent + _WIDE_ROUNDER
    taylor = [math.log(2) ** n / math.factorial(n) for n in range(10)]
    mantissa = polynomial(exponent - (shifted - _WIDE_ROUNDER), taylor)
    positive = (mantissa * ((shifted.bits_as(I64) + 1023) << 52).bits_as(F64)).cast(F32)
    is_zero = x.bits_as(I32).equals(0) & (y > 0.0)
    is_usual = (x > 0.0) & (x < math.inf) & (y * y < math.inf)
    return _with_library_for(~(is_usual | is_zero), f.select(is_zero, 0.0, positive), "pow", x, y)


def _periodic(name: str, x: Value, phase: float) -> Value:
    """Very large angles cannot be reduced in float64."""
    return _with_library_for(x * x > 2.0**60, _sine(x, phase), name, x)


def _with_library_for(is_rare: Value, usual: Value, name: str, *operands: Value) -> Value:
    """The C library is called only for a vector that has a rare lane."""
    f, lanes, result = usual.f, usual.lanes, usual.f.variable(usual)
    with f.when(
        f.call(f"llvm.vector.reduce.or.v{lanes}i1", f.constant(False, BOOL), is_rare) if lanes > 1 else is_rare
    ):
        result.set(f.select(is_rare, _from_c_library(name, operands), usual))
    return result.get()


def _sine(x: Value, phase: float) -> Value:
    """sin(x + phase * pi)."""
    f, wide = x.f, x.cast(F64)
    turns = f.intrinsic("roundeven", f.fma(wide, 1 / math.pi, phase))
    angle = f.fma(turns - phase, -math.sin(math.pi), f.fma(turns - phase, -math.pi, wide)).cast(F32)
    sign = ((turns + _WIDE_ROUNDER).bits_as(I64) << 31).cast(I32)
    return ((angle * polynomial(angle * angle, _SIN)).bits_as(I32) ^ sign).bits_as(F32)


def _from_c_library(name: str, operands: Sequence[Value]) -> Value:
    f = operands[0].f
    values = f.matched(*operands)
    dtype, lanes = values[0].dtype, values[0].lanes
    spilled = [f.local(dtype, lanes) for _ in values]
    for array, value in zip(spilled, values, strict=True):
        array.store(value)
    for lane in f.loop(0, lanes):
        arguments = [array[lane] for array in spilled]
        spilled[0][lane] = f.call_c(name + "f" * (dtype == F32), arguments[0], *arguments)
    return spilled[0].load(lanes)


_INLINE: dict[str, Callable[..., Value]] = {
    "exp": exp,
    "log": log,
    "log1p": log1p,
    "pow": _pow,
    "erf": lambda x: _saturating(x, 3.9, _ERF),
    "tanh": lambda x: _saturating(x, 9.0, _TANH),
    "sin": lambda x: _periodic("sin", x, 0.0),
    "cos": lambda x: _periodic("cos", x, 0.5),
}
