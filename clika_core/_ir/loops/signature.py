"""Tells which kernels can share their code: those that differ only in the memory that they work on."""

from __future__ import annotations

import re
from typing import Any

import attrs

from clika_core._ir.dims import Dim, Sym
from clika_core._ir.loops.expressions import Expr, walk
from clika_core._ir.loops.views import Buffer, Strides, View

_SYMBOL = re.compile(r"\b[A-Za-z_]\w*\b(?!\()")


class Signature:
    """Tells which kernels can share code: two kernels with equal `text` differ only in their memory and symbols.

    `description` is a kernel, or a tuple of kernels and other settings that the code depends on. The shared code takes
    a pointer for each of `pointers`, which are pairs of a buffer and an offset, then the value of each of `symbols`.
    """

    def __init__(self, description: object) -> None:
        self.pointers: dict[tuple[Buffer, Dim], int] = {}
        self._names: dict[str, int] = {}
        self._numbers: dict[Expr, int] = {}
        self._lines: list[str] = []
        self._lines.append(self._describe(description))
        self.text = "\n".join(self._lines)
        self.symbols = list(self._names)

    def position(self, view: View) -> int:
        """Of the pointer to the view's first element."""
        return self.pointers[view.buffer, view.strides.offset]

    def _numbered(self, symbol: re.Match[str]) -> str:
        """By its first use, so that the same loop over other symbols is the same code."""
        return f"{symbol[0][0]}{self._names.setdefault(symbol[0], len(self._names))}"

    def _describe(self, item: Any) -> str:
        if isinstance(item, Sym):
            return _SYMBOL.sub(self._numbered, item.text)
        if isinstance(item, tuple | list):
            return f"({','.join([str(part) if type(part) is int else self._describe(part) for part in item])})"
        if isinstance(item, View):
            position = self.pointers.setdefault((item.buffer, item.strides.offset), len(self.pointers))
            return f"{item.dtype.char}{item.dtype.itemsize}@{position}{self._describe(item.strides.axes)}"
        if isinstance(item, Strides):
            return self._describe((item.axes, item.offset))
        if isinstance(item, Expr):
            for node in (node for node in walk([item]) if node not in self._numbers):
                args = [self._numbers[arg] for arg in node.args]
                self._lines.append(f"{node.op} {node.dtype.char}{args} {self._describe(node.payload)}")
                self._numbers[node] = len(self._numbers)
            return f"%{self._numbers[item]}"
        if attrs.has(type(item)):
            fields = (getattr(item, field.name) for field in attrs.fields(type(item)) if field.repr)
            return type(item).__name__ + self._describe(list(fields))
        return repr(item)
