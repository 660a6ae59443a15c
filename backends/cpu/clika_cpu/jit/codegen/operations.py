"""The loop IR's elementwise operations and reductions, as instructions."""

import operator
from collections.abc import Callable

import numpy as np

from clika_cpu.jit.codegen import functions
from clika_cpu.jit.codegen.values import Value


def apply(op: str, *args: Value) -> Value:
    return _OPERATIONS[op](*args) if op in _OPERATIONS else functions.apply(op, *args)


def neutral(op: str, dtype: np.dtype) -> float:
    """The value that leaves others as they are under a reduction's operation."""
    if op in ("add", "mul"):
        return int(op == "mul")
    least, most = (-np.inf, np.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return least if op == "max" else most


def across(op: str, x: Value) -> Value:
    """Reduce a vector's lanes to one."""
    while x.lanes > 1:
        half = x.lanes // 2
        x = apply(op, x.pick(range(half)), x.pick(range(half, x.lanes)))
    return x


def _extreme(a: Value, b: Value, pick: Callable[[Value, Value], Value]) -> Value:
    return a.f.select(b.differs(b), b, pick(a, b)) if a.dtype.kind == "f" else pick(a, b)


def _divide(a: Value, b: Value) -> Value:
    """Integer division by 0 gives 0, and the one that overflows wraps; the instruction would trap on both."""
    f = a.f
    if a.dtype.kind == "f":
        return a / b
    if a.dtype.kind == "u":
        return f.select(b.equals(0), 0, a / f.max(b, 1))
    is_special = b.equals(0) | b.equals(-1)
    return f.select(is_special, a * b, a / f.select(is_special, 1, b))


def _remainder(a: Value, b: Value) -> Value:
    if a.dtype.kind == "f":
        return functions.apply("fmod", a, b)
    return a.f.select(b.equals(0), 0, a - _divide(a, b) * b)


def _magnitude(x: Value) -> Value:
    return x.f.intrinsic("fabs", x) if x.dtype.kind == "f" else x if x.dtype.kind == "u" else x.f.max(x, -x)


_OPERATIONS: dict[str, Callable[..., Value]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "lt", "le", "xor")},
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "shl": operator.lshift,
    "shr": operator.rshift,
    "eq": Value.equals,
    "div": _divide,
    "rem": _remainder,
    "abs": _magnitude,
    "min": lambda a, b: _extreme(a, b, a.f.min),
    "max": lambda a, b: _extreme(a, b, a.f.max),
    "select": lambda condition, a, b: a.f.select(condition, a, b),
    "sqrt": lambda x: x.f.intrinsic("sqrt", x),
    "floor": lambda x: x.f.intrinsic("floor", x),
    "ceil": lambda x: x.f.intrinsic("ceil", x),
    "round": lambda x: x.f.intrinsic("roundeven", x),
}


def transposed(rows: list[Value]) -> list[Value]:
    """A square of vectors, with rows and lanes exchanged: each round swaps one bit of the two indices."""
    count, span = len(rows), 1
    while span < count:
        lower = [lane + (count - span if lane & span else 0) for lane in range(count)]
        upper = [position + span for position in lower]
        pairs = [(rows[i & ~span], rows[i | span], upper if i & span else lower) for i in range(count)]
        rows, span = [first.pick(positions, second) for first, second, positions in pairs], span * 2
    return rows
