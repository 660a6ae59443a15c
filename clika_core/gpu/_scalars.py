"""Prints the loop IR's scalar operations as C. A half-precision value is its 16 bits."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from clika_core.gpu._small_types import SMALL_FLOATS, SMALL_TYPES, code_of, narrowed, widened

_INFIX = {"lt": "<", "le": "<=", "eq": "==", "and": "&", "or": "|", "xor": "^", "shr": ">>"}
_ARITHMETIC = {"add": "+", "sub": "-", "mul": "*", "div": "/", "shl": "<<"}
_RENAMED = {"abs": "fabs", "round": "rint", "rem": "fmod"}
FLOAT32 = np.dtype(np.float32)


def is_half(dtype: np.dtype) -> bool:
    return dtype.itemsize == 2 and dtype.kind not in "iu"


def c_type(dtype: np.dtype) -> str:
    if dtype.kind in "iu":
        return f"{dtype.kind}{8 * dtype.itemsize}"
    return {1: "u8", 2: "u16", 4: "float", 8: "f64"}[dtype.itemsize]


def literal(value: Any, dtype: np.dtype) -> str:
    if dtype in SMALL_TYPES:
        return f"(u8){code_of(value, dtype)}"
    if is_half(dtype):
        return f"(u16){np.array(value, dtype).view(np.uint16)}"
    if dtype.kind != "f":
        value = int(value)
        # C has no literal for the least integer, nor a signed one past the greatest.
        return f"({c_type(dtype)}){value if abs(value) < 1 << 31 else f'{value % (1 << 64)}u'}"
    if not math.isfinite(value):
        return f"({c_type(dtype)})float_of_bits({np.float32(value).view(np.uint32)}u)"
    return f"({float(value)!r}{'f' if dtype == FLOAT32 else ''})"


def identity(op: str, dtype: np.dtype) -> str:
    """Where a reduction by "add", "mul", "max" or "min" starts."""
    if op in ("add", "mul") or dtype.kind == "b":
        return literal(op in ("mul", "min"), dtype)
    low, high = (-math.inf, math.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return literal(low if op == "max" else high, dtype)


def cast(x: str, source: np.dtype, dtype: np.dtype) -> str:
    if source == dtype:
        return x
    if source in SMALL_TYPES:
        return cast(*widened(x, source), dtype)
    if is_half(source):
        return cast(f"from_{source.name}({x})", FLOAT32, dtype)
    if is_half(dtype) or dtype in SMALL_FLOATS:
        single = f"round_to_odd({x})" if source == np.float64 else f"(float){x}"
        return f"to_{dtype.name}({single})" if is_half(dtype) else narrowed(single, dtype)
    if dtype in SMALL_TYPES:
        return narrowed(cast(x, source, np.dtype(np.int64)), dtype)
    if dtype.kind == "b":
        return f"({x} != 0)"
    if source.kind == "f" and dtype.kind in "iu":
        # Through 64 bits, so that a value out of range wraps alike on every device.
        return f"({x} < 0 ? (u64)(i64){x} : (u64){x})" if dtype == np.uint64 else f"({c_type(dtype)})(i64){x}"
    return f"({c_type(dtype)}){x}"


def operation(op: str, dtype: np.dtype, args: Sequence[str]) -> str:
    """`args` are names or in brackets, and `dtype` is the result's."""
    a, b = args[0], args[-1]
    if op == "select":
        return f"{a} ? {args[1]} : {b}"
    if op in _INFIX:
        return f"{a} {_INFIX[op]} {b}"
    if op in ("min", "max"):
        wins = f"{a} {'<' if op == 'min' else '>'} {b}"
        return f"(({wins}) | ({a} != {a})) ? {a} : {b}" if dtype.kind == "f" else f"{wins} ? {a} : {b}"
    if dtype.kind != "f":
        return _on_integers(op, dtype, a, b)
    if op in _ARITHMETIC:
        return f"{a} {_ARITHMETIC[op]} {b}"
    return f"-{a}" if op == "neg" else f"{_RENAMED.get(op, op)}({', '.join(args)})"


def sum_type(dtype: np.dtype) -> np.dtype:
    """In which products of this type are added up."""
    return np.dtype(np.int32) if dtype.kind in "iu" else dtype


def multiply_add(dtype: np.dtype, a: str, b: str, total: str) -> str:
    """The one place where a product may be added without being rounded."""
    return f"MULTIPLY_ADD({a}, {b}, {total})" if dtype.kind == "f" else f"(i32)((u32)({a} * {b}) + (u32){total})"


def _on_integers(op: str, dtype: np.dtype, a: str, b: str) -> str:
    """Unsigned arithmetic wraps, where signed overflow would be undefined."""
    own, unsigned = c_type(dtype), "u64" if dtype.itemsize == 8 else "u32"
    negated = f"({own})(0 - ({unsigned}){a})"
    if op == "not":
        return f"!{a}" if dtype.kind == "b" else f"~{a}"
    if op == "neg":
        return negated
    if op == "abs":
        return f"{a} < 0 ? {negated} : {a}" if dtype.kind == "i" else a
    if op in ("div", "rem"):
        by_minus_one = f"{b} == -1 ? {negated if op == 'div' else 0} : " if dtype.kind == "i" else ""
        return f"{b} == 0 ? 0 : {by_minus_one}{a} {'/' if op == 'div' else '%'} {b}"
    return f"({own})(({unsigned}){a} {_ARITHMETIC[op]} ({unsigned}){b})"
