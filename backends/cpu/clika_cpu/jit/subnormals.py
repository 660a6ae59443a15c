"""Keeps the subnormal weights and biases of dead channels out of products, as they make Intel's cores 50 times slower.

The floating-point mode is never changed. Such weights are lifted by a power of two, which is exact. Only a result that
is subnormal itself may become zero.
"""

from __future__ import annotations

from collections.abc import Sequence

import attrs
import numpy as np

from clika_core.backend import Array
from clika_core.loops import Expr, Store, View, accumulator, const, expr, load, rewrite, walk
from clika_cpu.jit.codegen.values import BOOL, F32

SAMPLES = 1021
#: Subnormal numbers beside one of this size are what weight decay left, and not a matter of units.
ORDINARY = 1e-6
#: Makes every weight normal, with room for small inputs. The few sums that it makes overflow are taken again.
LIFT = 2.0**48
SMALLEST_NORMAL = float(np.finfo(np.float32).tiny)
#: The largest factor that an activation function is expected to have.
MILD_FACTOR = 16
#: A tiny change of an argument is a tiny change of the result.
_SMOOTH = frozenset({"add", "sub", "neg", "abs", "min", "max", "erf", "tanh", "exp", "log1p"})


def has_dead_weights(weights: Array) -> bool:
    """Whether a sample of a flat array has subnormal numbers among ordinary ones."""
    if weights.dtype != F32:
        return False
    sizes = np.abs(weights[:: weights.size // SAMPLES | 1])
    with np.errstate(invalid="ignore"):
        return bool(((sizes > 0) & (sizes < SMALLEST_NORMAL)).any() and (sizes > ORDINARY).any())


def lift(weights: Array) -> bool:
    """Multiply a flat array by `LIFT` in place, if it has dead weights and none would overflow. Whether it did."""
    if not has_dead_weights(weights) or not np.abs(weights).max() < np.finfo(np.float32).max / LIFT:
        return False
    weights *= LIFT
    return True


def without_dead_biases(stores: Sequence[Store]) -> tuple[Store, ...]:
    """With zeros for the subnormal biases, which would pass through the activation and into the next layer."""

    def clean(part: Expr) -> Expr:
        if part.op != "add" or accumulator(F32) not in part.args:
            return part
        return expr("add", F32, *map(_cleaned, part.args))

    return tuple(Store(store.target, rewrite(store.value, clean)) for store in stores)


def _cleaned(term: Expr) -> Expr:
    view = term.view
    if view is None or (array := view.buffer.constant) is None or not has_dead_weights(array):
        return term
    buffer = attrs.evolve(view.buffer, constant=np.where(abs(array) < SMALLEST_NORMAL, np.float32(0), array))
    return load(View(buffer, view.strides))


def tells_subnormal_from_zero(stores: Sequence[Store]) -> bool:
    """Whether an epilogue might, as a logarithm, a comparison or a large factor does. Activation functions do not."""
    dependent = {accumulator(F32)}
    for part in walk(store.value for store in stores):
        if dependent.intersection(part.args):
            dependent.add(part)
            if not _is_mild(part, dependent):
                return True
    return any(store.value in dependent and store.value.dtype == BOOL for store in stores)


def _is_mild(part: Expr, dependent: set[Expr]) -> bool:
    first, last = part.args[0], part.args[-1]
    if part.op == "mul":
        return all(arg in dependent or (arg.op == "const" and abs(arg.payload) <= MILD_FACTOR) for arg in part.args)
    if part.op == "div" and last.op == "const":
        return bool(abs(last.payload) >= 1 / MILD_FACTOR)
    if part.op == "div":
        is_sigmoid = last.op == "add" and const(1, F32) in last.args
        return is_sigmoid and first is const(1, F32)
    if part.op == "select":
        is_leaky_relu = first.op == "lt" and first.args == (last, const(0, F32))
        return is_leaky_relu and part.args[1] in dependent
    # A comparison is judged by what reads it.
    return part.op in _SMOOTH or part.op == "lt"
