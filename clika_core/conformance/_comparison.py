"""The strict comparison of a result with the expected one."""

from __future__ import annotations

from typing import Any

import attrs
import ml_dtypes
import numpy as np

from clika_core._types import Array


class Mismatch(Exception):
    """The device did something other than what the case expects."""


@attrs.frozen
class Tolerance:
    """For floats only: shapes, types, integers, booleans and strings must be equal."""

    relative: float = 0
    absolute: float = 0


EXACT = Tolerance()
# ONNX's cases state tolerances finer than bfloat16 can hold, so its own runner allows that type two steps.
_BFLOAT16_RELATIVE = 2**-6


def require(condition: object, problem: str) -> None:
    if not condition:
        raise Mismatch(problem)


def compare(what: str, found: Any, expected: Any, tolerance: Tolerance = EXACT) -> None:
    """Raise a Mismatch unless two tensors, sequences, maps or empty optionals agree."""
    require(type(found) is type(expected), f"{what}: expected {type(expected).__name__}, found {type(found).__name__}")
    if isinstance(expected, list):
        require(len(found) == len(expected), f"{what}: expected {len(expected)} items, found {len(found)}")
        for index, pair in enumerate(zip(found, expected, strict=True)):
            compare(f"{what}, item {index}", *pair, tolerance=tolerance)
    elif isinstance(expected, dict):
        require(found.keys() == expected.keys(), f"{what}: expected the keys {[*expected]}, found {[*found]}")
        for key, value in expected.items():
            _compare_tensors(f"{what}, key {key!r}", np.asarray(found[key], value.dtype), value, tolerance)
    elif expected is not None:
        _compare_tensors(what, found, expected, tolerance)


def compare_types(what: str, found: Array, expected: Array) -> None:
    found_type, expected_type = (f"{array.dtype}{list(array.shape)}" for array in (found, expected))
    require(found_type == expected_type, f"{what}: expected {expected_type}, found {found_type}")


def _compare_tensors(what: str, found: Array, expected: Array, tolerance: Tolerance) -> None:
    compare_types(what, found, expected)
    if np.array_equal(found, expected):
        return
    differs = ~np.asarray(_agrees(found, expected, tolerance))
    if differs.any():
        first = tuple(np.argwhere(differs)[0].tolist())
        raise Mismatch(
            f"{what}: {differs.sum()} of {differs.size} elements differ; "
            f"at {list(first)} expected {expected[first]!s}, found {found[first]!s}"
        )


def _agrees(found: Array, expected: Array, tolerance: Tolerance) -> Any:
    if "float" not in expected.dtype.name and expected.dtype.kind != "c":
        return found == expected
    relative = tolerance.relative
    if expected.dtype == ml_dtypes.bfloat16 and tolerance != EXACT:
        relative = max(relative, _BFLOAT16_RELATIVE)
    wide = np.complex128 if expected.dtype.kind == "c" else np.float64
    with np.errstate(invalid="ignore"):
        return np.isclose(found.astype(wide), expected.astype(wide), relative, tolerance.absolute, equal_nan=True)
