"""Scalar expressions over strided views. Equal expressions are the same object."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from clika_core._ir.loops.views import Strides, View

BOOL, INT64 = np.dtype(bool), np.dtype(np.int64)
REDUCTIONS = {"reduce_sum": "add", "reduce_prod": "mul", "reduce_max": "max", "reduce_min": "min"}


class Expr:
    """One scalar operation: its name `op`, its `dtype`, its `args` and a `payload`. docs/loop-ir.md lists the
    operations.

    Make one with `expr`, and never change it. Equal expressions are one object, so they compare and hash by identity.
    """

    __slots__ = ("__weakref__", "args", "depth", "dtype", "op", "payload")

    def __init__(self, op: str, dtype: np.dtype, args: tuple[Expr, ...], payload: Any) -> None:
        self.op, self.dtype, self.args, self.payload = op, dtype, args, payload
        self.depth: int = 1 + max((arg.depth for arg in args), default=0)

    def __repr__(self) -> str:
        return f"{self.op}({', '.join(map(repr, self.args)) or self.payload})"

    @property
    def strides(self) -> Strides | None:
        """How a load or an index depends on the coordinates."""
        return self.payload.strides if self.op == "load" else self.payload if self.op == "index" else None

    @property
    def view(self) -> View | None:
        """The view, if the expression is nothing but a read of it."""
        return self.payload if self.op == "load" and not self.args else None


_interned: weakref.WeakValueDictionary[Any, Expr] = weakref.WeakValueDictionary()


def expr(op: str, dtype: np.dtype, *args: Expr, payload: Any = None) -> Expr:
    """The one `Expr` with these parts. The payload must be hashable. Nothing is checked or simplified."""
    # A constant goes by its text, which tells -0.0 from 0.0 and makes NaN equal to itself.
    key = op, dtype, args, repr(payload) if op == "const" else payload
    found = _interned.get(key)
    return found if found is not None else _interned.setdefault(key, Expr(op, dtype, args, payload))


def const(value: Any, dtype: np.dtype) -> Expr:
    """A number, converted to `dtype` as numpy's `astype` does."""
    return expr("const", dtype, payload=np.asarray(value).astype(dtype).item())


def load(view: View, *extra_offset: Expr) -> Expr:
    """The element of `view` at the current point. An int64 `extra_offset`, in elements, is added to its position."""
    return expr("load", view.dtype, *extra_offset, payload=view)


def accumulator(dtype: np.dtype) -> Expr:
    """In a kernel's stores, the result of its matrix product or window."""
    return expr("accumulator", dtype)


def walk(roots: Iterable[Expr]) -> list[Expr]:
    """Every distinct expression under `roots`, the roots included, each after its arguments."""
    seen: dict[Expr, None] = {}
    for root in roots:
        _visit(root, seen)
    return list(seen)


def _visit(node: Expr, seen: dict[Expr, None]) -> None:
    if node not in seen:
        for arg in node.args:
            _visit(arg, seen)
        seen[node] = None


def rewrite(root: Expr, replace: Callable[[Expr], Expr]) -> Expr:
    """A copy of `root`, rebuilt from the leaves up.

    `replace` gets each distinct expression once, with its arguments already replaced, and returns what stands for it.
    """
    done: dict[Expr, Expr] = {}
    for node in walk([root]):
        args = tuple(done[arg] for arg in node.args)
        done[node] = replace(node if args == node.args else expr(node.op, node.dtype, *args, payload=node.payload))
    return done[root]


class NotAView(Exception):
    """The change of coordinates cannot be expressed in strides."""


def restride(root: Expr, change: Callable[[Strides], Strides | None]) -> Expr:
    """The expression under other coordinates: `change` maps the strides of each load and index.

    If `change` returns None for any of them, `NotAView` is raised.
    """

    def replace(node: Expr) -> Expr:
        if node.strides is None:
            return node
        if (strides := change(node.strides)) is None:
            raise NotAView
        return expr(
            node.op, node.dtype, *node.args, payload=node.payload.through(strides) if node.op == "load" else strides
        )

    return rewrite(root, replace)
