"""Conversions between element types."""

from typing import Any

import ml_dtypes
import numpy as np

from clika_core.backend import Array, element_type, invalid
from clika_cpu.kernels.arguments import require_choice
from clika_cpu.kernels.numerics import is_float, is_integer, widened
from clika_cpu.kernels.registry import kernel

E8M0_BIAS, E8M0_NAN = 127, 255


@kernel("Cast")
def cast(x: Array, *, to: int, saturate: int = 1, round_mode: str = "up") -> Array:
    return convert(x, element_type(to), saturate, round_mode)


@kernel("CastLike")
def cast_like(x: Array, like: Array, *, saturate: int = 1, round_mode: str = "up") -> Array:
    return convert(x, like.dtype, saturate, round_mode)


@kernel("BitCast")
def bit_cast(x: Array, *, to: int) -> Array:
    dtype = element_type(to)
    if "O" in (x.dtype.kind, dtype.kind) or _bits(x.dtype) != _bits(dtype):
        raise invalid(f"the types must be numeric and of one width, found {x.dtype} and {dtype}")
    if dtype.kind == "b":
        return x.view(np.uint8) != 0  # numpy's logic goes wrong on a bool that holds neither 0 nor 1
    return x.view(dtype)


def convert(x: Array, dtype: np.dtype, saturate: int = 1, round_mode: str = "up") -> Array:
    """`x` as `dtype`, by the rules of Cast."""
    if x.dtype == dtype:
        return x
    x = _parsed(x, dtype) if x.dtype.kind == "O" else widened(x)
    if dtype.kind == "O":
        return _printed(x)
    if dtype == ml_dtypes.float8_e8m0fnu:
        return _power_of_two(x.astype(np.float64), saturate, round_mode).view(dtype)
    if is_float(dtype) and dtype.itemsize == 1 and saturate:
        largest = float(ml_dtypes.finfo(dtype).max)
        x = np.clip(x, -largest, largest)
    elif is_integer(dtype) and dtype.itemsize < 4 and is_float(x.dtype):
        x = x.astype(np.int64)  # so that a value out of range wraps, on every machine
    return np.asarray(x).astype(dtype, copy=False)


def _bits(dtype: np.dtype) -> int:
    if is_integer(dtype):
        return ml_dtypes.iinfo(dtype).bits
    return ml_dtypes.finfo(dtype).bits if is_float(dtype) else 8 * dtype.itemsize


def _power_of_two(x: Array, saturate: int, round_mode: str) -> Array:
    """The float8e8m0 codes of `x`."""
    require_choice("round_mode", round_mode, ("up", "down", "nearest"))
    size = np.abs(x)
    in_range = np.clip(size, 2.0**-E8M0_BIAS, 2.0**E8M0_BIAS)
    fraction, exponent = np.frexp(in_range)  # the fraction is in [0.5, 1)
    carry = {"up": fraction > 0.5, "down": False, "nearest": fraction >= 0.75}[round_mode]
    undefined = np.isnan(size) if saturate else size != in_range
    return np.where(undefined, E8M0_NAN, exponent - 1 + carry + E8M0_BIAS).astype(np.uint8)


def _low_bits(text: str) -> int:
    """Whole numbers are read as such, because float64 would round the long ones."""
    number = int(text) if text.strip().lstrip("+-").isdigit() else int(float(text))
    return number % 2**64


def _parsed(texts: Array, dtype: np.dtype) -> Array:
    try:
        if is_integer(dtype):
            return np.vectorize(_low_bits, otypes=[np.uint64])(texts)
        return texts.astype(np.float64)
    except (ValueError, OverflowError) as error:
        raise invalid(f"a string cannot be cast to {dtype}: {error}") from None


def _printed(x: Array) -> Array:
    """Eight significant digits, as ONNX Runtime prints them: models look such strings up in vocabularies."""

    def text(number: Any) -> str:
        if not isinstance(number, float):
            return str(int(number))
        return f"{number:.8g}".replace("nan", "NaN").replace("inf", "INF")

    return np.asarray(np.frompyfunc(text, 1, 1)(x), object)
