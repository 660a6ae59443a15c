"""Reads off an attention's score which keys a query can see, so that the others cost nothing."""

from __future__ import annotations

import functools
import math

import attrs
import numpy as np

from clika_core.loops import Expr, accumulator, const, expr, walk
from clika_cpu.jit.codegen import operations
from clika_cpu.jit.codegen.step_function import Point, StepFunction
from clika_cpu.jit.codegen.values import BOOL, F32, I32, I64, Index, Value

KEY_AXIS = 2
#: Exporters hide a key by adding minus infinity, or the lowest float. Beside a key that is not hidden, both weigh 0.
HIDING = -1e30
_NEVER = const(False, BOOL)


@attrs.frozen
class Visibility:
    """A key is out of sight unless it is from all the `firsts` up to all the `lasts`, which depend on the query.

    `score` holds for the other keys. Where it has a mask in memory, `hidden` tells the keys which that hides.
    """

    score: Expr
    firsts: tuple[Expr, ...]
    lasts: tuple[Expr, ...]
    hidden: Expr | None

    @classmethod
    def of(cls, score: Expr) -> Visibility:
        firsts, lasts, others = [], [], []
        while score.op == "select" and score.args[2] is const(-math.inf, F32):
            for condition in _conjuncts(score.args[0]):
                is_comparison = condition.op == "le" and not has_products(condition)
                if is_comparison and _is_key(condition.args[0]) and not _varies_with_key(condition.args[1]):
                    lasts.append(expr("sub", I64, condition.args[1], condition.args[0]))
                elif is_comparison and _is_key(condition.args[1]) and not _varies_with_key(condition.args[0]):
                    firsts.append(expr("sub", I64, *condition.args))
                else:
                    others.append(condition)
            score = score.args[1]
        if others:
            visible = functools.reduce(functools.partial(expr, "and", BOOL), others)
            score = expr("select", F32, visible, score, const(-math.inf, F32))
        hidden = _hidden(score)
        return cls(score, tuple(firsts), tuple(lasts), hidden if _varies_with_key(hidden) else None)

    def span(self, k: StepFunction, batch: Index, query: Index, keys: Index) -> tuple[Value, Value]:
        """Where the keys that can matter to a query begin and end."""
        at_first_key = Point(k, [batch, query, 0], KEY_AXIS, 1)
        begin, end = k.value(0), k.value(keys)
        for first in self.firsts:
            begin = k.max(begin, at_first_key.value(first))
        for last in self.lasts:
            end = k.min(end - 1, at_first_key.value(last)) + 1
        end = k.max(end, 0)
        begin = k.min(begin, end)
        return (begin, end) if self.hidden is None else self._without_hidden_ends(k, batch, query, begin, end)

    def _without_hidden_ends(
        self, k: StepFunction, batch: Index, query: Index, begin: Value, end: Value
    ) -> tuple[Value, Value]:
        """If all the keys are hidden, all stay: the lowest float then weighs them alike."""
        lanes = k.target.lanes

        def shows_a_key(start: Value) -> Value:
            assert self.hidden is not None
            inside = within(k, start, begin, end)
            shown = inside & ~Point(k, [batch, query, start], KEY_AXIS, lanes, inside).value(self.hidden)
            return operations.across("or", shown.cast(I32)).differs(0)

        low, high = k.variable(begin // lanes * lanes), k.variable((end + (lanes - 1)) // lanes * lanes)
        with k.repeat() as leave_if:
            leave_if(low.get() >= end)
            leave_if(shows_a_key(low.get()))
            low.set(low.get() + lanes)
        shows_none = low.get() >= end
        with k.repeat() as leave_if:
            leave_if(shows_none)
            leave_if(shows_a_key(high.get() - lanes))
            high.set(high.get() - lanes)
        return k.select(shows_none, begin, k.max(low.get(), begin)), k.min(high.get(), end)


def within(k: StepFunction, start: Index, begin: Value, end: Value) -> Value:
    """Which keys of the vector at `start` lie from `begin` to before `end`."""
    lanes = k.target.lanes
    low, high = (k.min(k.max(edge - start, 0), lanes).cast(I32) for edge in (begin, end))
    steps = k.vector(range(lanes), I32)
    return (steps >= low) & (steps < high)


def _conjuncts(condition: Expr) -> list[Expr]:
    return [part for arg in condition.args for part in _conjuncts(arg)] if condition.op == "and" else [condition]


def _is_key(part: Expr) -> bool:
    """Whether it is the key's position plus something that is the same for all keys."""
    if part.strides is None or part.strides.stride(KEY_AXIS) != 1:
        return False
    # With fixed shapes, the positions have been folded into a constant.
    table = None if part.view is None or part.dtype != I64 else part.view.buffer.constant
    return part.op == "index" or (table is not None and bool((np.diff(table) == 1).all()))


def _varies_with_key(value: Expr) -> bool:
    return any(part.strides is not None and part.strides.varies(KEY_AXIS) for part in walk([value]))


def has_products(value: Expr) -> bool:
    return accumulator(F32) in walk([value])


def _hidden(score: Expr) -> Expr:
    if not has_products(score):
        return expr("le", BOOL, score, const(HIDING, F32))
    if score.op == "select" and not has_products(score.args[0]):
        return expr("select", BOOL, score.args[0], *map(_hidden, score.args[1:]))
    return expr("or", BOOL, *map(_hidden, score.args)) if score.op == "add" else _NEVER
