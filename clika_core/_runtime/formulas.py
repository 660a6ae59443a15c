"""Turns a plan's formulas into functions."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from clika_core._ir.plan import Formula

_SYMBOL = re.compile(r"\b[se]\d+\b")
#: A plan may come from a file, and nothing but arithmetic may come with it.
_ARITHMETIC = re.compile(r"(?:[se]\d++|min\(|max\(|\d++|\*(?!\*)|//|[=!>]=|[-+(),])*+")
_FUNCTIONS = {"__builtins__": {}, "min": min, "max": max}

Evaluator = Callable[[Mapping[str, int]], tuple[int, ...]]


def listing(formulas: Iterable[Formula]) -> str:
    """Python source for the tuple of their values."""
    text = "".join(f"{formula}," for formula in formulas)
    if not _ARITHMETIC.fullmatch(text):
        raise ValueError(f"{text[:80]!r} is not arithmetic on sizes")
    return f"({text})"


def symbols_in(source: str) -> set[str]:
    return set(_SYMBOL.findall(source))


def evaluator(formulas: Iterable[Formula]) -> Evaluator:
    """One function from the symbols' values to the formulas'."""
    return functools.partial(eval, compile(listing(formulas), "<sizes>", "eval"), dict(_FUNCTIONS))


def function(parameters: str, lines: Iterable[str], names: Mapping[str, Any]) -> Callable[..., Any]:
    """A function with this body, which can see `names` and no built-in but `min` and `max`."""
    scope = {**_FUNCTIONS, **names}
    exec(compile("\n ".join([f"def function({parameters}):", *lines]), "<sizes>", "exec"), scope)
    return scope.pop("function")  # Left there, it would be in a cycle with its globals.
