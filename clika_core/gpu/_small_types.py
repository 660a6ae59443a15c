"""Conversions of the types of a byte or less that C lacks: float8 and its like, and integers of 2 or 4 bits.

An element takes a whole byte, as in numpy. Only casts touch these types.
"""

from __future__ import annotations

import ml_dtypes
import numpy as np

_FLOAT_NAMES = "8_e4m3fn", "8_e4m3fnuz", "8_e5m2", "8_e5m2fnuz", "6_e2m3fn", "6_e3m2fn", "4_e2m1fn"
SMALL_FLOATS = frozenset(np.dtype(getattr(ml_dtypes, f"float{name}")) for name in _FLOAT_NAMES)
SMALL_INTEGERS = frozenset(np.dtype(getattr(ml_dtypes, name)) for name in ("int2", "uint2", "int4", "uint4"))
SMALL_TYPES = SMALL_FLOATS | SMALL_INTEGERS

FUNCTIONS = """\
FUNCTION float power_of_two(int n) { return float_of_bits((u32)(n + 127) << 23); }
FUNCTION float from_small_float(int x, int bits, int least, int sign, int largest, int infinity, int nan) {
    int size = x & (sign - 1), exponent = size >> bits, steps = exponent ? exponent - 1 : 0;
    float y = (float)(size - (steps << bits)) * power_of_two(least + steps - bits);
    if (size > largest) y = float_of_bits(size == infinity ? 0x7f800000u : 0x7fc00000u);
    return x == nan ? float_of_bits(0x7fc00000u) : x & sign ? -y : y;
}
/* `special` has the codes for NaN, for minus zero, and for too large a number of either sign, from its low byte up. */
FUNCTION u8 to_small_float(float x, int bits, int least, int sign, int largest, u32 special) {
    int is_negative = (int)(bits_of_float(x) >> 31), exponent = (int)(bits_of_float(x) >> 23 & 255u) - 127;
    if (x != x) return (u8)special;
    exponent = exponent < least ? least : exponent;
    int size = exponent > 32 ? 256 : (int)rint(fabs(x) * power_of_two(bits - exponent)) + ((exponent - least) << bits);
    if (size > largest) return (u8)(special >> (is_negative ? 24 : 16));
    return (u8)(!is_negative ? size : size ? size | sign : (int)(special >> 8));
}
"""


def code_of(number: float, dtype: np.dtype) -> int:
    return int(np.array(number).astype(dtype).view(np.uint8))


def widened(x: str, dtype: np.dtype) -> tuple[str, np.dtype]:
    """The text of `x` in a type that C has, and that type."""
    if dtype in SMALL_INTEGERS:
        limits = ml_dtypes.iinfo(dtype)
        return f"((((int){x} - ({limits.min})) & {2**limits.bits - 1}) + ({limits.min}))", np.dtype(np.int32)
    infinity, nan = code_of(np.inf, dtype), code_of(np.nan, dtype)
    special = (
        infinity if np.isinf(np.array(np.inf).astype(dtype)) else -1,
        nan if np.isnan(np.array(np.nan).astype(dtype)) else -1,
    )
    return f"from_small_float({x}, {_layout(dtype)}, {special[0]}, {special[1]})", np.dtype(np.float32)


def narrowed(x: str, dtype: np.dtype) -> str:
    """`x` is a float32 for a float type, and else an integer."""
    if dtype in SMALL_INTEGERS:
        return f"(u8)({x} & {2 ** ml_dtypes.iinfo(dtype).bits - 1})"
    special = bytes(code_of(number, dtype) for number in (np.nan, -0.0, np.inf, -np.inf))
    return f"to_small_float({x}, {_layout(dtype)}, {int.from_bytes(special, 'little')}u)"


def _layout(dtype: np.dtype) -> str:
    """The bits of the mantissa, the exponent of the least normal number, the sign's bit, and the largest code."""
    facts = ml_dtypes.finfo(dtype)
    return f"{facts.nmant}, {facts.minexp}, {1 << facts.bits - 1}, {code_of(float(facts.max), dtype)}"
