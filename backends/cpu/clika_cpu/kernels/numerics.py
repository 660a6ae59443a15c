"""Element types, and the rule that narrow floats compute in float32 and round once."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec

import ml_dtypes
import numpy as np

from clika_core.backend import Array

Arguments = ParamSpec("Arguments")


# These go by name because numpy gives most types of ml_dtypes the kind "V".
@functools.cache
def is_float(dtype: np.dtype) -> bool:
    return "float" in dtype.name


@functools.cache
def is_integer(dtype: np.dtype) -> bool:
    return "int" in dtype.name


def is_half(dtype: np.dtype) -> bool:
    return dtype.itemsize == 2 and is_float(dtype)


def widened(x: Array) -> Array:
    """The same values in a type that numpy computes well in: float32 for narrow floats, int8 below a byte."""
    if is_float(x.dtype):
        return x.astype(np.float32) if x.itemsize < 4 else x
    return x.astype(np.int8) if x.dtype.kind == "V" else x


def rounds_once(function: Callable[Arguments, Array]) -> Callable[Arguments, Array]:
    """Widen a kernel's inputs, and give its result the type of the first."""

    @functools.wraps(function)
    def wrapper(*inputs: Any, **attributes: Any) -> Array:
        wide: Any = [x if x is None else widened(x) for x in inputs]
        return np.asarray(function(*wide, **attributes)).astype(inputs[0].dtype, copy=False)

    return wrapper


def rounds_once_but_for_weights(function: Callable[Arguments, Array]) -> Callable[Arguments, Array]:
    """As `rounds_once`, for a kernel that hands its second input to `matmul`, which widens it piece by piece."""

    @functools.wraps(function)
    def wrapper(*inputs: Any, **attributes: Any) -> Array:
        wide: Any = [x if x is None or position == 1 else widened(x) for position, x in enumerate(inputs)]
        return np.asarray(function(*wide, **attributes)).astype(inputs[0].dtype, copy=False)

    return wrapper


def extremes(dtype: np.dtype) -> tuple[Any, Any]:
    """The least and the greatest value of a type, which are the identities of max and min."""
    if is_integer(dtype):
        limits = ml_dtypes.iinfo(dtype)
        return limits.min, limits.max
    return (-np.inf, np.inf) if is_float(dtype) else (False, True)


def blank(dtype: np.dtype) -> Array:
    """What fills a tensor when the model names nothing: zero, False or the empty string."""
    return np.array("", object) if dtype.kind == "O" else np.zeros((), dtype)


def total(x: Array, axes: tuple[int, ...]) -> Array:
    """The sum, with the axes kept. numpy adds naively along all axes but the last, so floats add up in float64."""
    return np.add.reduce(x, axes, np.float64 if is_float(x.dtype) else None, keepdims=True)


def truncated_quotient(a: Array, b: Array) -> Array:
    """Integer division toward zero; by zero it gives zero."""
    return (a - np.fmod(a, b)) // b
