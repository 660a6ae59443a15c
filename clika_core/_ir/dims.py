"""Dimensions: integers, or polynomials over symbols, floor divisions, minima and maxima.

Every expression is kept in one canonical form, so equal forms mean equal values. The converse does not hold.
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, TypeAlias

LARGEST_SIZE = 1 << 48
_MAX_TERMS = 512
_MAX_TEXT = 1 << 16
_MAX_SIMPLE_TEXT = 600
_MAX_SIMPLE_BRACKETS = 64
_MAX_CASE_SPLITS = 6


class TooComplex(Exception):
    """An expression has grown past all use. Each product can square its length, so a few nodes are enough."""


class Atom(NamedTuple):
    """A factor of a term. `text` is Python source, and identifies the atom."""

    text: str
    kind: str  # "symbol", "floordiv", "min" or "max"
    operands: tuple[Dim, ...]
    low: float
    high: float


Term: TypeAlias = tuple[Atom, ...]


class Sym:
    """A size that is known only in a run: a polynomial over symbols, floor divisions, minima and maxima.

    `+ - * // %` give new sizes. `==` compares forms, never values, and `bool` raises TypeError: ask the `Context` in a
    shape rule, or `dims.at_most` elsewhere. `text` is Python source, and `low` and `high` bound the value.
    """

    __slots__ = ("high", "low", "terms", "text")

    def __init__(self, terms: dict[Term, int]) -> None:
        if len(terms) > _MAX_TERMS:
            raise TooComplex
        texts = {term: "*".join(atom.text for atom in term) for term in terms}
        self.terms = {term: terms[term] for term in sorted(terms, key=lambda term: (not term, texts[term]))}
        self.text = "+".join(
            texts[term] if scale == 1 and term else f"{scale}*{texts[term]}".rstrip("*")
            for term, scale in self.terms.items()
        ).replace("+-", "-")
        if len(self.text) > _MAX_TEXT or max(map(abs, terms.values())).bit_length() > 1000:
            raise TooComplex
        self.low: float = 0
        self.high: float = 0
        for term, scale in terms.items():
            low, high = float(scale), float(scale)
            for atom in term:
                corners = [a * b for a in (low, high) for b in (atom.low, atom.high)]
                low, high = min(corners), max(corners)
            self.low, self.high = self.low + low, self.high + high

    def __repr__(self) -> str:
        return self.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sym) and self.text == other.text

    def __bool__(self) -> bool:
        raise TypeError(f"{self} is known only at run time")

    def __add__(self, other: Dim) -> Dim:
        return _add(self, other)

    def __mul__(self, other: Dim) -> Dim:
        return _multiply(self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return _multiply(self, -1)

    def __sub__(self, other: Dim) -> Dim:
        return _add(self, -other)

    def __rsub__(self, other: Dim) -> Dim:
        return _add(-self, other)

    def __floordiv__(self, other: Dim) -> Dim:
        return _floordiv(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _floordiv(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __rmod__(self, other: Dim) -> Dim:
        return other - other // self * self

    @property
    def atom(self) -> Atom | None:
        """The atom, if that is all there is."""
        (term, scale), *others = self.terms.items()
        return term[0] if not others and scale == 1 and len(term) == 1 else None


Dim: TypeAlias = int | Sym
Shape: TypeAlias = tuple[Dim, ...]


def symbol(name: str, low: float = 0, high: float = LARGEST_SIZE) -> Sym:
    """A new unknown. Its name, an identifier that never comes from a model, must determine its bounds."""
    return Sym({(Atom(name, "symbol", (), low, high),): 1})


def bounds(dim: Dim) -> tuple[float, float]:
    """The least and the greatest value that a size can have."""
    return (dim.low, dim.high) if isinstance(dim, Sym) else (dim, dim)


@functools.lru_cache(1 << 12)
def is_simple(dim: Dim) -> bool:
    """Whether it is short and shallow enough to build on, with no number in it that could overflow."""
    return not isinstance(dim, Sym) or (
        len(dim.text) <= _MAX_SIMPLE_TEXT
        and dim.text.count("(") <= _MAX_SIMPLE_BRACKETS
        and not re.search(r"\d{15}", dim.text)
    )


def at_most(a: Dim, b: Dim, splits: int = _MAX_CASE_SPLITS) -> bool:
    """Whether a <= b can be proved."""
    gap = b - a
    if bounds(gap)[0] >= 0:
        return True
    if not isinstance(gap, Sym) or not splits:
        return False
    # Subtracting a minimum, or adding a maximum, gives at least what either operand would.
    for term, scale in gap.terms.items():
        if len(term) == 1 and term[0].kind == ("min" if scale < 0 else "max"):
            rest = gap - Sym({term: scale})
            return any(at_most(0, rest + scale * operand, splits - 1) for operand in term[0].operands)
    return False


def minimum(a: Dim, b: Dim) -> Dim:
    """The smaller of two sizes."""
    return a if at_most(a, b) else b if at_most(b, a) else _extreme(min, a, b)


def maximum(a: Dim, b: Dim) -> Dim:
    """The larger of two sizes."""
    return b if at_most(a, b) else a if at_most(b, a) else _extreme(max, a, b)


def ceildiv(a: Dim, b: Dim) -> Dim:
    """a / b rounded up, for a positive b."""
    return (a + b - 1) // b


def product(dims: Iterable[Dim]) -> Dim:
    """The product of sizes; 1 for none."""
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


def exact_quotient(a: Dim, b: Dim) -> Dim | None:
    """a / b, if b divides a whatever the symbols are."""
    if not isinstance(a, Sym) and not isinstance(b, Sym):
        return a // b if b and a % b == 0 else None
    if b == 0:
        return None
    quotient: Dim = 0
    lead, lead_scale = max(_terms(b).items(), key=_degree)
    while a != 0:
        term, scale = max(_terms(a).items(), key=_degree)
        rest = list(term)
        for atom in lead:
            if atom not in rest:
                return None
            rest.remove(atom)
        if scale % lead_scale:
            return None
        part = _make({tuple(rest): scale // lead_scale})
        quotient, a = quotient + part, a - part * b
    return quotient


def symbols_of(dim: Dim) -> set[str]:
    """The names of the symbols that a size depends on."""
    names = set()
    for term in _terms(dim):
        for atom in term:
            names |= {atom.text} if atom.kind == "symbol" else set().union(*map(symbols_of, atom.operands))
    return names


def substitute(dim: Dim, values: Mapping[str, Dim]) -> Dim:
    """Replace the atoms, or whole expressions, whose text is in `values`."""
    if not isinstance(dim, Sym):
        return dim
    if dim.text in values:
        return values[dim.text]
    total: Dim = 0
    for term, scale in dim.terms.items():
        total = total + scale * product(_substitute_atom(atom, values) for atom in term)
    return total


@functools.lru_cache(1 << 12)
def nominal(dim: Dim, size: int = 128) -> int:
    """A plausible value, for choices that affect speed only."""
    value = substitute(dim, dict.fromkeys(symbols_of(dim), size))
    assert isinstance(value, int)
    return value


def static(dim: Dim) -> int:
    """A dimension that the caller knows to be a number, such as one of a weight."""
    if isinstance(dim, Sym):
        raise TypeError(f"{dim} is known only at run time")
    return dim


def evaluator(dims: Iterable[Dim | str]) -> Callable[[Mapping[str, int]], tuple[int, ...]]:
    """Compile `dims`, or comparisons of them, to one function from the symbols' values to theirs."""
    code = compile("(" + "".join(f"{dim}," for dim in dims) + ")", "<dimensions>", "eval")
    return functools.partial(eval, code, {"__builtins__": {}, "min": min, "max": max})


def _terms(dim: Dim) -> dict[Term, int]:
    return dim.terms if isinstance(dim, Sym) else {(): int(dim)} if dim else {}


def _degree(item: tuple[Term, int]) -> tuple[int, list[str]]:
    return len(item[0]), sorted((atom.text for atom in item[0]), reverse=True)


def _make(terms: dict[Term, int]) -> Dim:
    terms = {term: scale for term, scale in terms.items() if scale}
    return Sym(terms) if any(terms) else terms.get((), 0)


@functools.lru_cache(1 << 14)
def _add(a: Dim, b: Dim) -> Dim:
    terms = dict(_terms(a))
    for term, scale in _terms(b).items():
        terms[term] = terms.get(term, 0) + scale
    return _make(terms)


@functools.lru_cache(1 << 14)
def _multiply(a: Dim, b: Dim) -> Dim:
    if len(_terms(a)) * len(_terms(b)) > 8 * _MAX_TERMS:
        raise TooComplex
    terms: dict[Term, int] = {}
    for left, left_scale in _terms(a).items():
        for right, right_scale in _terms(b).items():
            term = tuple(sorted(left + right, key=lambda atom: atom.text))
            terms[term] = terms.get(term, 0) + left_scale * right_scale
    return _make(terms)


@functools.lru_cache(1 << 14)
def _floordiv(a: Dim, b: Dim) -> Dim:
    """Floor division by a divisor that is not negative; zero divides like one, so that nothing can trap."""
    if (quotient := exact_quotient(a, b)) is not None:
        return quotient
    if isinstance(b, Sym):
        low, high = bounds(a)
        divisor = maximum(b, 1)
        return Sym({(Atom(f"(({a})//({divisor}))", "floordiv", (a, divisor), min(low, 0), max(high, 0)),): 1})
    if b <= 0:
        return _floordiv(-a, -b) if b else a
    whole = _make({term: scale // b for term, scale in _terms(a).items() if not term or scale % b == 0})
    rest = a - whole * b
    if not isinstance(rest, Sym):
        return whole + rest // b
    if (common := math.gcd(b, *(scale for term, scale in rest.terms.items() if term))) > 1:
        return whole + _make({term: scale // common for term, scale in rest.terms.items()}) // (b // common)
    offset = rest.terms.get((), 0)
    inner = rest - offset
    if isinstance(inner, Sym) and (atom := inner.atom) and atom.kind == "floordiv":
        dividend, first = atom.operands
        if isinstance(first, int):
            return whole + (dividend + offset * first) // (first * b)
    return whole + Sym({(Atom(f"(({rest})//{b})", "floordiv", (rest, b), rest.low // b, rest.high // b),): 1})


def _extreme(pick: Callable[..., float], a: Dim, b: Dim) -> Sym:
    first, second = sorted((a, b), key=str)
    low, high = map(pick, bounds(a), bounds(b))
    return Sym({(Atom(f"{pick.__name__}({first},{second})", pick.__name__, (first, second), low, high),): 1})


def _substitute_atom(atom: Atom, values: Mapping[str, Dim]) -> Dim:
    if atom.text in values:
        return values[atom.text]
    if atom.kind == "symbol":
        return Sym({(atom,): 1})
    a, b = (substitute(operand, values) for operand in atom.operands)
    return _floordiv(a, b) if atom.kind == "floordiv" else (minimum if atom.kind == "min" else maximum)(a, b)
